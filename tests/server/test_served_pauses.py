"""Pauses, snapshots and forks, through the SDK."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import SandboxException, SandboxQuery, SandboxState
from e2b.exceptions import RateLimitException
from e2b_code_interpreter import Sandbox
from support.host import eventually, pids_running, unique_sleep
from support.served import TEMPLATES, serving

from stockade.server import saving


def prepared(sandbox):
    sandbox.run_code("import os; x = 41; os.chdir('/tmp')")
    sandbox.run_code("y=7", language="bash")
    sandbox.files.write("note", "kept")
    return sandbox


def assert_prepared(sandbox):
    assert sandbox.run_code("[x + 1, os.getcwd()]").results[0].json == [42, "/tmp"]
    assert sandbox.run_code("echo $y", language="bash").logs.stdout == ["7\n"]
    assert sandbox.files.read("note") == "kept"


def test_a_pause_puts_it_on_disk_and_connect_goes_on_with_it(served, create, records):
    sandbox = prepared(create(envs={"COLOUR": "green"}))
    other = sandbox.create_code_context(cwd="/workspace")
    sandbox.run_code("z = 3", context=other)
    assert sandbox.pause() and not sandbox.pause()
    assert [each.body["reason"] for each in records(sandbox, "closed")] == ["saved"]
    assert (sandbox.is_running(), sandbox.get_info().state) == (False, SandboxState.PAUSED)
    listed = Sandbox.list(SandboxQuery(state=[SandboxState.PAUSED]), **served.sdk).next_items()
    assert sandbox.sandbox_id in [each.sandbox_id for each in listed]
    for call in (lambda: sandbox.commands.run("true"), lambda: sandbox.set_timeout(9), sandbox.fork):
        with pytest.raises(SandboxException, match=r"paused\. Sandbox\.connect"):
            call()
    sandbox.connect(timeout=77)
    assert_prepared(sandbox)
    assert (run := sandbox.run_code("z, __import__('os').environ['COLOUR']", context=other)).text == "(3, 'green')"
    assert (run.execution_count, run.logs.stderr) == (2, [])
    info = sandbox.get_info()
    assert 77 <= (info.end_at - info.started_at).total_seconds() < 100


def test_its_processes_are_frozen_and_go_on(sandbox):
    process = sandbox.commands.run("read line; echo got $line", background=True, stdin=True)
    sandbox.pause()
    sandbox.connect()
    process.send_stdin("it\n")
    assert process.wait().stdout == "got it\n"


@pytest.mark.parametrize("when", ["pause", "resume"])
def test_only_its_files_are_kept_if_it_asks(sandbox, when):
    prepared(sandbox).commands.run(" ".join(sleep := unique_sleep()), background=True)
    sandbox.pause(mode="filesystem" if when == "pause" else "full")
    sandbox.connect(on_resume="reboot" if when == "resume" else "restore")
    assert (sandbox.files.read("note"), sandbox.run_code("x").error.name) == ("kept", "NameError")
    assert sandbox.run_code("echo -$y", language="bash").logs.stdout == ["-\n"]
    assert not pids_running(sleep)


def test_it_pauses_at_its_timeout_and_a_request_wakes_it(create):
    sandbox = prepared(create(lifecycle={"on_timeout": "pause", "auto_resume": True}))
    sandbox.set_timeout(1)
    assert eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    assert not sandbox.is_running()
    assert_prepared(sandbox)
    assert sandbox.get_info().state == SandboxState.RUNNING


def test_a_paused_one_goes_when_its_retention_is_over_or_it_is_killed(served, create, api, records):
    old, killed = create(), create()
    assert old.pause() and killed.pause() and killed.kill()
    assert api.put(f"/sandboxes/{old.sandbox_id}/paused-retention", json={"pausedRetentionSeconds": 1}).is_success
    assert eventually(lambda: "longer than its retention" in api.get(f"/sandboxes/{old.sandbox_id}").text)
    for each in (old, killed):
        assert eventually(lambda each=each: not list(served.home.glob(f"server/sandboxes/{each.sandbox_id}*")))
        assert [found.body["reason"] for found in records(each, "closed")] == ["saved", "closed"]


def test_calls_that_race_a_pause_are_saved_or_refused(sandbox):
    def write(worker):
        done = []
        try:
            for count in range(1000):
                name = f"{worker}-{count}"
                sandbox.commands.run(f"touch {name}") if worker % 2 else sandbox.files.write(name, "")
                done.append(name)
        except SandboxException:
            return done

    with ThreadPoolExecutor(4) as pool:
        writers = pool.map(write, range(4))
        assert eventually(lambda: len(sandbox.files.list(".")) > 20)
        sandbox.pause(mode="filesystem")
        acknowledged = {name for each in writers for name in each}
    assert acknowledged <= {each.name for each in sandbox.connect().files.list(".")}


def test_forks_start_alike_and_then_differ(create):
    parent = prepared(create(memory_mb=256, metadata={"job": "a"}))
    first, second = parent.fork(count=2, timeout=50)
    first.run_code("x = 0")
    first.files.write("note", "changed")
    parent.kill()
    assert_prepared(second)
    assert (second.get_info().memory_mb, second.get_info().metadata) == (256, {"job": "a"})
    assert len({each._envd_access_token for each in (parent, first, second)}) == 3
    assert first.kill() and second.kill()


def test_a_snapshot_stands_for_a_template_until_it_is_deleted(served, create):
    parent = prepared(create("small"))
    parent.files.write("note", "older")
    parent.create_snapshot("ready")
    parent.files.write("note", "kept")
    snapshot = parent.create_snapshot("ready")
    assert [each.snapshot_id for each in parent.list_snapshots().next_items()] == ["ready:default"]
    assert_prepared(child := create("ready"))
    with pytest.raises(SandboxException, match="narrow the template 'small'"):
        create(snapshot.snapshot_id, memory_mb=512)
    with pytest.raises(SandboxException, match="name of a template"):
        parent.create_snapshot("base")
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id, **served.sdk) for _ in range(2)] == [True, False]
    assert child.run_code("x").text == "41"


def test_a_restore_says_what_it_lacks(sandbox):
    sandbox.commands.run("sleep 500", background=True)
    (child,) = sandbox.fork()
    assert "restored without the process" in "".join(child.run_code("1").logs.stderr)
    assert child.run_code("1").logs.stderr == []
    child.kill()


def test_what_is_stored_counts_against_the_key(backend, tmp_path):
    config = TEMPLATES + '[key_quota]\nsandboxes = 2\nstored = 2\ndisk = "3m"'
    with serving(tmp_path, config, "--drain=0") as served:
        first, second = Sandbox.create(**served.sdk), Sandbox.create(**served.sdk)
        assert isinstance(first.fork()[0], RateLimitException)
        second.commands.run("head -c 4M /dev/urandom >big")
        for call in (second.pause, second.create_snapshot):
            with pytest.raises(RateLimitException, match="3 MiB of disk"):
                call()
        second.commands.run("rm big")
        assert first.pause() and second.create_snapshot()
        with pytest.raises(RateLimitException, match="2 stored things"):
            second.pause()
        third = Sandbox.create(timeout=1, **served.sdk)
        third.set_timeout(100)
        with pytest.raises(RateLimitException, match="2 sandboxes"):
            first.connect()
        third.set_timeout(1)
        assert eventually(lambda: not third.is_running())
        assert first.connect().kill() and second.kill()

        # A pause at a timeout is never refused, so the resume before it is.
        small, large = (Sandbox.create(lifecycle={"on_timeout": "pause"}, **served.sdk) for _ in range(2))
        small.pause()
        large.files.write("big", b"x" * (4 << 20))
        large.set_timeout(0)
        assert eventually(lambda: large.get_info().state == SandboxState.PAUSED)
        with pytest.raises(RateLimitException, match="3 MiB of disk"):
            small.connect()
        assert large.connect().is_running() and small.connect().is_running()


def test_a_kill_does_not_wait_for_a_slow_pause(served, sandbox):
    sleep = unique_sleep()
    sandbox.run_code(f"import subprocess\nclass Slow:\n    __reduce__ = lambda _: subprocess.run({sleep})\ns = Slow()")
    with ThreadPoolExecutor() as pool:
        pausing = pool.submit(sandbox.pause)
        assert eventually(lambda: pids_running(sleep))
        assert sandbox.kill() and "not found" in str(pausing.exception())
    assert eventually(lambda: not pids_running(sleep))


async def test_slow_saves_hold_up_only_their_own_key(monkeypatch):
    monkeypatch.setattr(saving, "_LONGEST_TURN", 0.01)
    saves, begun = saving.Saves(), asyncio.Queue()

    async def save(key):
        async with saves.turn(key):
            begun.put_nowait(key)
            await asyncio.Event().wait()

    tasks = [asyncio.create_task(save(key)) for key in "aaaaaab"]
    assert "".join([await begun.get() for _ in range(5)]) == "aaaab"
    for task in tasks:
        task.cancel()


def test_its_boot_id_is_its_own_and_changes_only_where_memory_is_not_kept(sandbox):
    path = "/proc/sys/kernel/random/boot_id"
    first = sandbox.files.read(path)
    assert uuid.UUID(first.strip()) and first != Path(path).read_text()
    sandbox.pause()
    assert sandbox.connect().files.read(path) == first
    sandbox.pause(mode="filesystem")
    assert sandbox.connect().files.read(path) != first
