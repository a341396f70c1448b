"""Calls that meet a snapshot, a pause or a rollback, and those three cut short at each of their steps."""

import asyncio
import gc
import os
import signal
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cells import value
from support.host import eventually, run_client
from support.projects import kinds, repository, sh
from tools.conftest import call, stdio

from stockade import (
    AuditLog,
    BackendUnavailable,
    NativeBackend,
    Sandbox,
    SandboxClosed,
    SnapshotError,
    errors,
    home,
    runtime,
)
from stockade.gate import gate
from stockade.linux import syscalls_unsafe
from stockade.sandbox import lifecycle
from stockade.sandbox import snapshot as snapshots
from stockade.sandbox.project.copies import Copies
from stockade.sandbox.state import carrying, parts, stored


def after(monkeypatch, owner, name, then):
    """Awaits `then()` after the next call of a coroutine method."""
    real = getattr(owner, name)

    async def replacement(*args, **keys):
        monkeypatch.setattr(owner, name, real)
        result = await real(*args, **keys)
        await then()
        return result

    monkeypatch.setattr(owner, name, replacement)


def test_calls_of_every_kind_pass_through_pauses(box):
    value(box, "count = 0")
    done = threading.Event()

    def repeat(work):
        times, rest = 0, 0
        while not done.wait(rest):
            began = time.monotonic()
            work()
            times, rest = times + 1, min(2, 2 * (time.monotonic() - began))  # a pause needs a moment with no call
        return times

    works = [
        lambda: value(box, "count += 1"),
        lambda: box.files.write("a", "text"),
        lambda: sh(box, "touch b; rm -r b"),
        lambda: box.commands.start(["true"]).wait(),
        lambda: box.snapshot().close(),
        box.usage,
    ]
    with ThreadPoolExecutor(len(works)) as pool:
        running = [pool.submit(repeat, each) for each in works]
        try:
            for _ in range(15):
                box.pause()
                box.resume()
        finally:
            done.set()
        times = [each.result() for each in running]
    assert value(box, "count") == str(times[0])


def test_a_call_that_is_being_screened_as_it_pauses_goes_on(make_box, monkeypatch):
    box, real = make_box(review="block"), gate.screen

    async def screen(action, policy, aliases, locate):
        if not action.is_own:
            await box._core.pause()
            await locate("a", False)
        return await real(action, policy, aliases, locate)

    monkeypatch.setattr(gate, "screen", screen)
    assert value(box, "1 + 1") == "2"


def test_a_snapshot_never_has_parts_of_two_instances(make_box, monkeypatch):
    box, rolling = make_box(), []
    empty = box.snapshot()
    value(box, "x = 1; open('a', 'w').close()")

    async def roll_back():
        rolling.append(runtime.current().spawn(snapshots.rollback(box._core, empty)))
        await asyncio.wait(rolling, timeout=1)

    after(monkeypatch, carrying.Carrier, "_save_image", roll_back)
    child = make_box(snapshot=box.snapshot())
    assert (value(child, "x"), child.files.exists("a")) == ("1", True)
    assert eventually(rolling[0].done) and not box.files.exists("a")


def test_a_snapshot_is_not_upset_by_a_new_kernel(box):
    with ThreadPoolExecutor(3) as pool:
        pool.submit(
            box.run_code, "import os, time\nopen('began', 'w')\nwhile not os.path.exists('go'): time.sleep(.01)"
        )
        assert eventually(lambda: box.files.exists("began"))
        taking = pool.submit(box.snapshot)
        assert eventually(box._core._new_kernels.locked)
        cell = pool.submit(box.run_code, "import time; time.sleep(1)", kernel=1)
        box.commands.run("sleep 0.2; touch go")
        assert (taking.result().exact, cell.result().outcome) == (True, "ok")


@pytest.mark.parametrize("verb", ["pause", "rollback"])
def test_a_lifetime_that_ends_at_the_last_moment_stands(box, monkeypatch, verb):
    snapshot = box.snapshot()

    async def expire():
        box._core._close(errors.CloseReason.LIFETIME)

    after(monkeypatch, lifecycle.Lifecycle, "_set_aside" if verb == "pause" else "_prepare", expire)
    with pytest.raises(SandboxClosed, match="lifetime"):
        box.pause() if verb == "pause" else box.rollback(snapshot)
    assert box.info().close_reason == "lifetime"


def test_a_close_as_a_project_goes_to_disk_ends_it(make_box, tmp_path, monkeypatch):
    box = make_box(project=repository(tmp_path / "p"))

    async def close():
        runtime.current().spawn(box._core.close())
        await asyncio.Event().wait()

    after(monkeypatch, Copies, "rest", close)
    with pytest.raises(SandboxClosed):
        box.pause()
    assert eventually(box._core.guest.destroyed.done)


def test_a_close_as_it_is_written_to_disk_leaves_no_file(box, monkeypatch, saved):
    real, written = stored.set_aside, threading.Event()

    def set_aside(state):
        box.close()
        try:
            return real(state)
        finally:
            written.set()

    monkeypatch.setattr(stored, "set_aside", set_aside)
    with pytest.raises(SandboxClosed):
        box.pause()
    assert written.wait(30) and eventually(lambda: not list(saved.iterdir()))


async def cut_short(work, steps, cut):
    """Calls `cut` with the task, after that many short waits. False if it had ended by then."""
    task = runtime.current().spawn(work)
    for _ in range(steps):
        await asyncio.wait([task], timeout=0.0005)
    if was_running := not task.done():
        cut(task)
    await asyncio.wait([task])
    return was_running


@pytest.mark.parametrize("verb", ["exact", "portable", "pause", "rollback"])
def test_ctrl_c_at_any_moment_loses_nothing(box, verb):
    value(box, "data = [str(n) for n in range(50_000)]; open('a', 'w').write('text')")
    core, snapshot, steps = box._core, box.snapshot(), 0
    work = {
        "exact": lambda: snapshots.take(core),
        "portable": lambda: snapshots.take(core, portable=True),
        "pause": core.pause,
        "rollback": lambda: snapshots.rollback(core, snapshot),
    }[verb]
    while runtime.run_blocking(cut_short(work(), steps, asyncio.Task.cancel)):
        assert box.snapshot().exact
        assert value(box, "len(data), open('a').read()") == "(50000, 'text')"
        steps += 1 + steps // 3
    assert steps


@pytest.mark.parametrize("verb", ["snapshot", "pause", "rollback", "resume"])
def test_a_close_at_any_moment_leaves_nothing(backend, saved, verb):
    def close_after(steps):
        with Sandbox(backend=backend) as box:
            value(box, "x = 1")
            core, snapshot = box._core, box.snapshot()
            if verb == "resume":
                box.pause()
            work = {
                "snapshot": lambda: snapshots.take(core),
                "pause": core.pause,
                "rollback": lambda: snapshots.rollback(core, snapshot),
                "resume": core.resume,
            }[verb]
            was_running = runtime.run_blocking(cut_short(work(), steps, lambda _: core._runtime.spawn(core.close())))
        assert (box.status, core.guest.destroyed.done()) == ("closed", True)
        assert len(list(AuditLog().records(sandbox=box.sandbox_id, kinds=["closed"]))) == 1
        return was_running

    before, steps = parts._holders(), 0
    while close_after(steps):
        steps += 1 + steps // 2
    assert eventually(lambda: (gc.collect(), set(parts._holders()) <= set(before))[1])
    assert list(saved.iterdir()) == []


def test_a_rollback_that_fails_after_an_accident_can_be_tried_again(make_box, tmp_path, monkeypatch):
    box = make_box(project=repository(tmp_path / "p"))
    clean = box.snapshot()
    sh(box, "echo 2 > app.py")
    syscalls_unsafe.pidfd_send_signal(box._core.instance._supervisor, signal.SIGKILL)
    assert eventually(box._core.guest.destroyed.done)
    stores = os.listdir(f"{home.state_folder()}/changes")

    async def refuse(_):
        raise BackendUnavailable("not now")

    with monkeypatch.context() as patch:
        patch.setattr(lifecycle.Lifecycle, "_take_guest", refuse)
        with pytest.raises(BackendUnavailable, match="not now"):
            box.rollback(clean)
    assert (os.listdir(f"{home.state_folder()}/changes"), kinds(box.changes())) == (stores, {"app.py": "modified"})
    box.rollback(clean)
    assert not box.changes()


def test_a_resume_that_fails_leaves_it_paused(box, monkeypatch):
    value(box, "x = 1")
    box.pause()

    async def fail():
        raise SnapshotError("not now")

    after(monkeypatch, carrying.Carrier, "put", fail)
    with pytest.raises(SnapshotError, match="not now"):
        box.resume()
    assert (box.status, value(box, "x")) == ("paused", "1")


def test_an_mcp_server_and_a_port_work_after_a_pause_and_a_rollback(make_box):
    import urllib.request

    box = make_box(mcp_config={"mcpServers": {"u": stdio("unruly_server")}})
    box.files.write("index.html", "hello")
    snapshot, port = box.snapshot(), box.expose(8000)
    for change in (box.pause, lambda: box.rollback(snapshot), box.pause, box.resume):
        assert call(box, "u", "count").success
        change()
    box.commands.start("python -m http.server 8000")
    assert eventually(lambda: box.commands.run("curl -sf localhost:8000").exit_code == 0)
    assert urllib.request.build_opener(urllib.request.ProxyHandler({})).open(port.url).read() == b"hello"


def test_the_watchdog_does_not_wake_what_is_frozen(make_box, monkeypatch):
    monkeypatch.setenv("STOCKADE_CGROUP", "none")
    box = make_box(backend=NativeBackend(spares=0), cpus=0.2)
    box.commands.start("while :; do :; done")
    watchdog = box._core.instance._watchdog

    def states():
        # By path: a listing through the descriptor would share its position with the watchdog's own.
        pids = (each for each in os.listdir(f"/proc/self/fd/{watchdog._proc}") if each.isdigit() and each != "1")
        return {watchdog._read(f"{pid}/stat").rpartition(b") ")[2][:1] for pid in pids} - {b""}

    for _ in range(3):
        assert eventually(lambda: watchdog._paused)
        box.pause()
        assert eventually(lambda: states() == {b"T"})
        assert not eventually(lambda: states() != {b"T"}, timeout=0.6)
        box.resume()
        assert eventually(lambda: b"R" in states())


def test_pausing_for_idleness_is_no_call(make_box):
    box = make_box(idle_pause=0.05)
    last_call = box._core._gate.last_call
    assert eventually(lambda: box.status == "paused" and not box._core._changing)
    assert box._core._gate.last_call == last_call


def test_a_wait_that_begins_just_as_it_is_found_idle_keeps_it_running(make_box):
    core = make_box(idle_pause=600)._core

    async def wait_at_that_moment():
        core._gate.last_call -= 600
        core._idling.cancel()
        core._mind_idleness()
        async with core.in_use():
            await asyncio.sleep(0)
            return core._changing, core.status

    assert runtime.run_blocking(wait_at_that_moment()) == (None, "running")


def test_on_disk_it_takes_little_of_the_callers_memory_and_ends_when_collected(backend):
    def paused():
        box = Sandbox(backend=backend)
        value(box, "print('x' * 500_000); data = bytearray(b'x') * 5_000_000")
        box.pause()
        return box

    paused().close()
    tracemalloc.start()
    try:
        boxes = [paused() for _ in range(5)]
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 5 * 100_000
    finally:
        tracemalloc.stop()
    cores = [each._core for each in boxes]
    del boxes
    gc.collect()
    assert eventually(lambda: all(each.closed and not each._on_disk for each in cores))


def test_on_disk_it_ends_with_its_owner_and_a_forked_child_leaves_it_alone(backend):
    client = """
        box = Sandbox(backend=sys.argv[1])
        box.run_code("x = 1")
        snapshot = box.snapshot()
        box.pause()
        import warnings; warnings.simplefilter("ignore")
        if not os.fork():
            for call in (box.snapshot, box.resume, box.pause, lambda: box.rollback(snapshot)):
                try:
                    call()
                except StockadeError as error:
                    print("after a fork" in str(error))
            print(Sandbox(snapshot=snapshot).run_code("x").text)
            sys.exit()
        os.wait()
        print(box.run_code("x").text, box.sandbox_id)
        box.pause()
    """
    *seen, sandbox_id = run_client(client, backend).split()
    assert seen == ["True"] * 4 + ["1", "1"]
    assert len(list(AuditLog().records(sandbox=sandbox_id, kinds=["closed"]))) == 1
