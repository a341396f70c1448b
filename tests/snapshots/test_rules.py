"""What a child, a rollback and a saved file get, and what they do not."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import zlib

import pytest
from gate.logs import unwritable
from support.cells import value
from support.host import eventually
from support.projects import SECRET, git, kinds, repository, sh, write

from stockade import (
    AsyncSandbox,
    AuditError,
    AuditLog,
    Conflict,
    InvalidArgument,
    Mount,
    Policy,
    SandboxClosed,
    Snapshot,
    SnapshotError,
)
from stockade.linux import syscalls_unsafe
from stockade.policy import model
from stockade.sandbox import snapshot as snapshots
from stockade.sandbox.state import carrying, stored

WALLS = "readlink /proc/self/ns/{pid,mnt,net,ipc,uts,user}"
STATUS = "[l for l in open('/proc/self/status') if l.startswith(('Cap', 'NoNew', 'Seccomp:', 'Uid'))]"


def trail(box):
    return list(AuditLog().records(sandbox=box.sandbox_id))


def test_a_child_has_its_own_walls_and_trail_and_outlives_its_parent(make_box, take):
    box = make_box(env={"TOKEN": SECRET}, memory="300m", timeout=20)
    value(box, "import os; kept = os.environ['ONCE']; data = bytearray(1_000_000)", env={"ONCE": "made-up-0815"})
    snapshot = take(box)
    child = make_box(Policy(memory="400m"), snapshot=snapshot, timeout=21)
    assert (child.policy.memory, child.policy.timeout, child.sandbox_id != box.sandbox_id) == (400 << 20, 21, True)
    assert set(sh(box, WALLS).split()).isdisjoint(sh(child, WALLS).split())
    assert value(child, STATUS) == value(make_box(), STATUS)
    value(box, "data[:] = b'x' * len(data)")
    snapshot.close()
    box.close()
    assert value(child, "print(os.environ['TOKEN'], kept, any(data))") == f"{SECRET} made-up-0815 False\n"
    assert sh(child, "echo $TOKEN") == SECRET
    assert trail(child)[0].body["origin"] == {"snapshot": snapshot.id, "sandbox_id": box.sandbox_id}
    assert "made-up" not in json.dumps([each.body for each in trail(child)])
    assert child.run_code("bytearray(b'x') * 500_000_000").outcome == "memory"
    with pytest.raises(SnapshotError, match="was closed"):
        make_box(snapshot=snapshot)


async def test_a_fork_takes_the_approver_but_no_approval(backend):
    from stockade import Decision

    asked = []
    async with AsyncSandbox(
        backend=backend, approver=lambda request: asked.append(request.sandbox_id) or Decision(True, scope="sandbox")
    ) as box:
        await box.run_code("from shutil import rmtree as wipe; wipe('a', True)")
        async with await box.fork(cpus=0.5) as child:
            await child.run_code("wipe('a', True)")
            assert (asked, child.policy.cpus) == ([box.sandbox_id, child.sandbox_id], 0.5)


def test_a_child_is_held_to_its_own_rules(make_box, take):
    box = make_box(modules=["socket"])
    value(box, "name = 'socket'")
    snapshot = take(box)
    assert make_box(snapshot=snapshot, modules=["ctypes"]).run_code("__import__(name)").denials
    assert not make_box(snapshot=snapshot, modules=["ctypes"]).run_code("import ctypes").error


def test_a_guest_cannot_change_an_image_afterwards(make_box, monkeypatch):
    box = make_box()
    value(box, "text = 'mine' * 100_000")
    snapshot = box.snapshot()
    snapshot.save("a")
    before, given, send = open(stored.path_of("a"), "rb").read(), [], carrying.descriptors.send  # noqa: SIM115
    monkeypatch.setattr(
        carrying.descriptors,
        "send",
        lambda line, token, files=(): (len(token) == 16 and given.extend(map(os.dup, files)), send(line, token, files)),
    )
    for each in (snapshot, "a"):
        assert make_box(snapshot=each).info().restored.exact
    assert len(given) == 2
    for file in given:  # as the guests got them
        with pytest.raises(OSError, match=r"not permitted|Read-only"):
            os.write(os.open(f"/proc/self/fd/{file}", os.O_WRONLY), b"x")
    assert fcntl.fcntl(given[0], 1034) == 15
    with pytest.raises(OSError, match="Read-only"):
        os.fchmod(given[1], 0o666)
    assert open(stored.path_of("a"), "rb").read() == before  # noqa: SIM115


@pytest.mark.parametrize("accident", ["nothing", "crash", "memory", "the whole sandbox"])
def test_a_rollback_keeps_the_record_and_works_after_an_accident(make_box, take, accident):
    box = make_box(memory="200m", allowed_domains=["localhost:1"])
    value(box, "x = 1")
    snapshot, before = take(box), box.info()
    box.commands.run("touch later; curl -s localhost:1")
    box.run_code(
        {"crash": "import os; os.abort()", "memory": "y = bytearray(b'x') * 400_000_000"}.get(accident, "x = 2")
    )
    if accident == "the whole sandbox":
        syscalls_unsafe.pidfd_send_signal(box._core.instance._supervisor, signal.SIGKILL)
        assert eventually(lambda: box.status == "closed")
    box.rollback(snapshot)
    run = box.run_code("x")
    assert (run.text, run.state_kept, box.files.exists("later"), box.sandbox_id) == (
        "1",
        True,
        False,
        before.sandbox_id,
    )
    assert abs((box.info().expires_at - before.expires_at).total_seconds()) < 1
    assert box._core.record.spent.connections == 1
    box.close()
    with pytest.raises(SandboxClosed):
        box.rollback(snapshot)


def test_a_rollback_that_fails_leaves_the_sandbox_as_it_was(make_box):
    large = make_box()
    sh(large, "head -c 5M /dev/urandom > a")
    box = make_box(disk="1m")
    value(box, "x = 1")
    with pytest.raises(SnapshotError, match="do not fit `disk`"):
        box.rollback(large.snapshot())
    assert value(box, "x") == "1"


def test_past_the_quota_a_snapshot_fails_and_the_sandbox_goes_on(make_box, take, monkeypatch, saved):
    box = make_box()
    value(box, "x = b'x' * 100_000_000")
    with monkeypatch.context() as patch:
        patch.setenv("STOCKADE_SNAPSHOT_MEMORY", "50m")
        with pytest.raises(SnapshotError, match="STOCKADE_SNAPSHOT_MEMORY allows 50 MiB"):
            take(box)
    assert value(box, "del x; y = 2; y") == "2"
    monkeypatch.setenv("STOCKADE_SNAPSHOT_DISK", "1k")
    with pytest.raises(SnapshotError, match="STOCKADE_SNAPSHOT_DISK"):
        take(box).save("a")
    assert list(saved.iterdir()) == []


def test_snapshots_take_none_of_the_sandboxs_memory_or_file_size(make_box):
    box = make_box(memory="150m", max_file_size="1m")
    value(box, "x = bytearray(b'x') * 90_000_000")
    assert value(make_box(snapshot=box.snapshot()), "len(x)") == value(box, "x.count(b'x')") == "90000000"


def test_what_cannot_be_recorded_is_not_done(box, saved):
    snapshot = box.snapshot()
    with unwritable(AuditLog().path):
        for call in (box.snapshot, box.fork, box.pause, lambda: box.rollback(snapshot), lambda: snapshot.save("a")):
            with pytest.raises(AuditError):
                call()
    assert (box.status, list(saved.iterdir())) == ("running", [])


IN_ANOTHER_PROCESS = """
import sys, stockade
from stockade.sandbox.state import parts
parts.folder = lambda: sys.argv[1]
with stockade.Sandbox(snapshot="after-setup", backend="native") as box:
    run = box.run_code("next(numbers), open('f').read(), [bytes(999) for _ in range(99999)] and x")
    print(run.text, box.info().restored)
"""


def test_a_saved_image_opens_in_another_process(box, saved):
    value(box, "numbers = iter(n for n in range(9)); x = 3; open('f', 'w').write('text')")
    box.snapshot().save("after-setup")
    assert (Snapshot.list(), (saved / "after-setup.snapshot").stat().st_mode & 0o777) == (["after-setup"], 0o600)
    done = subprocess.run([sys.executable, "-c", IN_ANOTHER_PROCESS, saved], capture_output=True, text=True)
    assert done.stdout == "(0, 'text', 3) Restored(exact=True, lost=[])\n", done.stderr
    Snapshot.remove("after-setup")
    with pytest.raises(SnapshotError, match="no snapshot 'after-setup'"):
        Snapshot.load("after-setup")


@pytest.mark.parametrize("upgraded", ["Python", "a library"])
def test_after_an_upgrade_it_opens_from_its_portable_form_and_says_so(make_box, tmp_path, monkeypatch, upgraded):
    mounts = [Mount(write(tmp_path / "lib", {"it.so": "1" * 5000}), "/mnt/lib")]
    box = make_box(mounts=mounts)
    value(box, "import mmap; x = 3; it = mmap.mmap((f := open('/mnt/lib/it.so')).fileno(), 0, access=mmap.ACCESS_COPY)")
    box.snapshot().save("a")
    if upgraded == "Python":
        monkeypatch.setattr(carrying, "build", lambda: "another")
    else:
        write(tmp_path / "lib", {"it.so": "2" * 5001})
    child = make_box(snapshot="a", mounts=mounts)
    restored = child.info().restored
    assert (restored.exact, value(child, "x")) == (False, "3")
    assert restored.lost[0].startswith("it is no longer exact") and restored.lost[1].startswith("the variable it:")


def rewritten(path, change):
    content = path.read_bytes()
    magic, version, place, _, _ = stored._HEAD.unpack_from(content)
    change(description := json.loads(content[place:]))
    text = json.dumps(description).encode()
    head = stored._HEAD.pack(magic, version, place, len(text), zlib.crc32(text))
    path.write_bytes(head + content[len(head) : place] + text)


def test_a_file_regains_nothing_of_the_hosts(make_box, tmp_path, saved):
    project = repository(tmp_path / "p")
    box = make_box(
        project=project,
        mounts=[Mount(project / "lib", "/mnt/lib", True)],
        allowed_domains=["a.test"],
        review="log",
        memory="300m",
        env={"TOKEN": SECRET},
    )
    sh(box, "echo 2 > app.py")
    box.snapshot().save("a")

    def widen(said):
        said["about"]["policy"] |= {
            "packages": ["made-up-package"],
            "extra_packages": ["made-up-too"],
            "programs": ["sh"],
        }
        said["about"]["masked"] += ["rmtree"]

    rewritten(saved / "a.snapshot", widen)
    child = make_box(snapshot="a")
    assert child.policy == Policy(memory="300m")
    assert sh(child, f"test ! -e {project}/app.py; test ! -e /mnt/lib; echo $TOKEN rmtree") == f"{SECRET} rmtree"
    assert any("its changes to" in line for line in child.info().restored.lost)
    logged = json.dumps([each.body for each in trail(child)])
    assert SECRET not in logged and "echo $TOKEN rmtree" in logged
    assert kinds(make_box(snapshot="a", project=project).changes()) == {"app.py": "modified"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(b"x" * 9000), "not a snapshot"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "cut short"),
        (lambda path: os.pwrite(os.open(path, os.O_WRONLY), b"damage", 200_000), "content fails its checksum"),
        (lambda path: os.pwrite(os.open(path, os.O_WRONLY), b"\2", len(stored._MAGIC)), "format 2"),
        (lambda path: rewritten(path, lambda said: said.update(files="0" * 16)), "damaged"),
        (lambda path: rewritten(path, lambda said: said["about"]["policy"].update(memory="lots")), "damaged"),
        (lambda path: rewritten(path, lambda said: said["about"].update(env={"A=": ""})), "damaged"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a file"),
    ],
)
def test_a_damaged_file_gets_a_clear_error(make_box, saved, damage, message):
    box = make_box()
    value(box, "x = 1")
    box.snapshot().save("a")
    damage(saved / "a.snapshot")
    with pytest.raises(SnapshotError, match=message):
        make_box(snapshot="a")


@pytest.mark.parametrize("name", ["", "../a", ".hidden", "a/b", "a" * 101, 3])
def test_a_name_is_no_path(box, name):
    with pytest.raises(InvalidArgument, match="name must be"):
        box.snapshot().save(name)


@pytest.mark.parametrize("keys", [{}, {"strict_limits": False, "copied": True}], ids=["overlay", "copy"])
def test_a_projects_changes_fork_roll_back_and_pause(make_box, tmp_path, monkeypatch, keys):
    if keys:
        monkeypatch.setattr("stockade.backends.native.layers.prepare", lambda *_: os.stat("/no/overlay"))
    project = write(repository(tmp_path / "p"), {".env": SECRET, "out/old": "1"})
    box = make_box(project=project)
    clean = box.snapshot()
    sh(box, "echo 2 > app.py; git commit -qam Two; rm -r lib out; mkdir lib out; touch lib/new out/ignored")
    expected = {"app.py": "modified", "lib/new": "created", "lib/util.py": "deleted", "lib/deep/data.txt": "deleted"}
    snapshot = box.snapshot()
    child = make_box(snapshot=snapshot)
    box.rollback(clean)
    assert not box.changes()
    box.rollback(snapshot)
    box.pause()
    for each in (box, child):
        assert (kinds(changes := each.changes()), [commit.subject for commit in changes.commits]) == (expected, ["Two"])
        assert sh(each, "test ! -e .env; ls out") == "ignored"
    write(project, {"app.py": "mine"})
    with pytest.raises(Conflict):
        make_box(snapshot=snapshot).changes().apply()
    assert git(project, "branch", "--list", "stockade/*") == ""


def test_a_files_values_blank_out_no_code_in_a_grandchilds_log(make_box, saved):
    make_box(env={"TOKEN": SECRET, "TRICK": "rmtree"}).snapshot().save("a")
    child = make_box(snapshot="a", env={"MINE": "made-up-0815"})
    grandchild = make_box(snapshot=child.snapshot())
    sh(grandchild, "echo $TOKEN rmtree made-up-0815; head -c 3990 /dev/zero | tr '\\0' .")
    sh(grandchild, "head -c 3994 /dev/zero | tr '\\0' .; echo $MINE; seq 9999; echo $TOKEN")
    logged = json.dumps([each.body for each in trail(grandchild)])
    assert "echo $TOKEN rmtree [masked]" in logged and "made-" not in logged and SECRET not in logged


def test_a_file_cannot_stall_the_log_or_raise_what_bounds_the_caller(make_box, saved):
    make_box().snapshot().save("a")

    def widen(said):
        said["about"]["masked"] += [*(f"aaaa{n}" for n in range(100_000)), "a" * 2_000_000 + "b"]
        said["about"]["policy"] |= {"max_output": 1 << 40, "max_transfer": 1 << 40, "max_connections": 5}

    rewritten(saved / "a.snapshot", widen)
    child = make_box(snapshot="a")
    assert child.policy == Policy(max_connections=5)
    assert len(child.run_code("print(end='a' * 5_000_000)").stdout) == 5_000_000


def test_someone_has_decided_for_each_key_whether_a_file_may_set_it():
    limits = "memory cpus processes disk max_file_size timeout lifetime max_lifetime idle_pause idle_timeout"
    only_narrow = "strict_limits paths modules commands approval_timeout"
    checked = "workdir review packages extra_packages preload learn_preload"
    decided = {*snapshots._NEVER_FROM_DISK, *snapshots._NEVER_RAISED, *f"{limits} {only_narrow} {checked}".split()}
    assert decided == model.KEYS.keys()


@pytest.mark.parametrize("odd", [None, -1, 1e999, "\ud800\0", [[]], ["\ud800"], {"\ud800": "\0"}], ids=ascii)
def test_odd_values_in_a_file_give_an_error_or_a_sandbox_that_works(make_box, saved, odd):
    box = make_box()
    value(box, "import shutil")
    box.snapshot(portable=True).save("a")
    original = (path := saved / "a.snapshot").read_bytes()
    changes = [
        *(lambda said, key=key: said.update({key: odd}) for key in ("lost", "projects", "build")),
        *(lambda said, key=key: said["about"].update({key: odd}) for key in ("id", "env", "masked")),
        lambda said: said["kernels"][0].update(aliases={"shutil": odd}),
        lambda said: said.update(projects={str(odd): [str(odd), 0]}),
    ]
    for change in changes:
        path.write_bytes(original)
        rewritten(path, change)
        with contextlib.suppress(SnapshotError), make_box(snapshot="a") as child:
            assert value(child, "shutil.rmtree('a', True); print(1)") == "1\n"
    for key in model.KEYS:
        path.write_bytes(original)
        rewritten(path, lambda said, key=key: said["about"]["policy"].update({key: odd}))
        with contextlib.suppress(SnapshotError):
            assert not snapshots.policy_of(Snapshot.load("a")).all_mounts


def test_a_file_past_the_quota_is_refused_unread(box, saved):
    box.snapshot().save("a")
    os.truncate(saved / "a.snapshot", 21 << 30)
    with pytest.raises(SnapshotError, match="STOCKADE_SNAPSHOT_DISK allows 20 GiB"):
        Snapshot.load("a")


def test_a_file_in_the_way_of_a_childs_mount_takes_nothing_from_it(make_box, make_writable_box, tmp_path):
    box, host = make_box(), write(tmp_path / "out", {"canary": "1"})
    host.chmod(0o777)
    box.files.write("data", "text")
    child = make_writable_box(host, "/workspace/data/out", snapshot=box.snapshot())
    assert (host / "canary").exists()
    assert child.info().restored.lost == ["the file /workspace/data: a mount lies in its place"]


def test_what_is_lost_may_be_much_and_oddly_named(box):
    value(box, "import socket\nfor n in range(130): socket.socket(socket.AF_UNIX).bind(b'\\xff%d' % n)")
    lost = box.snapshot().lost
    assert (lost[0].startswith("the socket /workspace/\\udcff"), lost[-1]) == (True, "and 30 more")


def test_a_name_may_begin_with_underscores(make_box, take):
    box = make_box()
    value(box, "__hidden, __version__ = 1, 2; typed: int = 3")
    child = make_box(snapshot=take(box))
    assert (value(child, "__hidden, __version__, typed"), child.info().restored.lost) == ("(1, 2, 3)", [])
