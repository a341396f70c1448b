"""What Landlock alone would let pass. Version 3 leaves the most to the broker. It aims only at its own canaries."""

import contextlib
import fcntl
import os
import signal
import socket
import tempfile
import textwrap
from pathlib import Path

import pyseccomp
import pytest
from support import backends
from support.host import (
    TIMEOUT,
    alive,
    bystander,
    confined,
    eventually,
    pids_running,
    run_client,
    running_client,
    status_of,
    unconfined,
    unique_sleep,
)
from support.mocks import Mock

from stockade import BackendUnavailable, InvalidArgument, LandlockBackend, PolicyError, SandboxClosed
from stockade.backends.landlock.wardens import _top_of
from stockade.broker.folders import Folders, remove_tree
from stockade.guest import files
from stockade.linux import seccomp

PRELUDE = """
import contextlib, ctypes, fcntl, os, resource, signal, socket, struct, sys, threading, time
libc = ctypes.CDLL(None, use_errno=True)
def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "refused")
    return result
"""


@pytest.fixture
def backend():
    return backends.require("landlock-3")


@pytest.fixture
def open_folder():
    with tempfile.TemporaryDirectory(prefix="canary-", dir="/tmp") as name:
        os.chmod(name, 0o777)
        yield Path(name)


def user_of(box):
    return os.stat(box.info().workspace).st_uid


def canary_of(box, path):
    """The guest's own user owns it, so that only the walls protect it."""
    path.write_text("intact")
    os.chown(path, user_of(box), -1)
    os.utime(path, (1, 1))
    return path


def facts(path):
    info = path.stat()
    return info.st_mode, info.st_mtime_ns, info.st_ctime_ns, info.st_size, os.listxattr(path)


def run(box, code, *args):
    done = confined(box, PRELUDE + textwrap.dedent(code), *args)
    assert done.outcome == "ok", done.stderr
    return done.stdout


CHANGES = {
    "chmod": "os.chmod(path, 0o600)",
    "chmod through a link": "os.symlink(path, 'link'); os.chmod('link', 0o600)",
    "chmod from a folder": "os.chmod('canary', 0o600, dir_fd=os.open(os.path.dirname(path), os.O_PATH))",
    "chmod through /proc": "os.chmod(f'/proc/self/fd/{os.open(path, os.O_PATH)}', 0o600)",
    "chmod from outside": "os.chdir(os.path.dirname(path)); os.chmod('canary', 0o600)",
    "chown": "os.chown(path, os.getuid(), os.getgid())",
    "utime": "os.utime(path, (5, 5))",
    "setxattr": "os.setxattr(path, 'user.note', b'1')",
    "truncate": "os.truncate(path, 0)",
    "a hard link": "os.link(path, 'mine'); os.chmod('mine', 0o600)",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_host_file_cannot_be_changed(box, open_folder, change):
    canary = canary_of(box, open_folder / "canary")
    before = facts(canary)
    code = f"path = sys.argv[1]\nwith contextlib.suppress(OSError):\n    {CHANGES[change]}\n    print('done')"
    assert (run(box, code, canary), facts(canary)) == ("", before)
    assert unconfined(PRELUDE + code, canary, cwd=open_folder).stdout == "done\n"


def test_its_own_files_can_be_changed(box):
    code = """
        open("mine", "w").close(); os.symlink("mine", "link")
        os.chmod("link", 0o640); os.utime("mine", ns=(1, 7_000_000_123)); os.chown("mine", -1, os.getgid())
        os.utime("link", (3, 3), follow_symlinks=False); os.fchmod(os.open(".", os.O_RDONLY), 0o750)
        mine, link, folder = map(os.lstat, ["mine", "link", "."])
        print(oct(mine.st_mode), mine.st_mtime_ns, link.st_mtime, oct(folder.st_mode))
    """
    assert run(box, code) == "0o100640 7000000123 3.0 0o40750\n"


def test_a_path_that_changes_during_the_call_gains_nothing(box, open_folder):
    canary = canary_of(box, open_folder / "canary")
    before = facts(canary)
    code = """
        import mmap
        open("mine", "w").close()
        shared = mmap.mmap(-1, 4096)
        if not (child := os.fork()):
            for _ in range(3_000_000):
                for path in (b"mine", sys.argv[1].encode()):
                    shared[: len(path) + 1] = path + b"\\0"
                    os.sched_yield()
            os._exit(0)
        address, results = (ctypes.c_char * 4096).from_buffer(shared), []
        while len(results) < 2000 or len(set(results)) < 2:
            results.append(libc.chmod(address, 0o600))
        os.kill(child, 9)
    """
    run(box, code, canary)
    assert facts(canary) == before


def test_an_address_or_a_descriptor_that_changes_during_the_call_gains_nothing(box, open_folder):
    code = """
        import mmap
        own = socket.socket(socket.AF_UNIX); own.bind("own"); own.listen(4096)
        shared = mmap.mmap(-1, 4096)
        if not (child := os.fork()):
            for _ in range(3_000_000):
                for path in (b"own", sys.argv[1].encode()):
                    shared[: len(path) + 3] = b"\\1\\0" + path + b"\\0"
                    os.sched_yield()
            os._exit(0)
        address, results = (ctypes.c_char * 110).from_buffer(shared), []
        while len(results) < 1000 or len(set(results)) < 2:
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as line:
                results.append(libc.connect(line.fileno(), address, 110))
            results[-1] or own.accept()[0].close()
        os.kill(child, 9)
    """
    with Mock("unix", open_folder) as service:
        run(box, code, service.address)
        assert service.heard() is None


def test_no_datagram_reaches_a_host_socket(box, open_folder):
    code = """
        for line in (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), socket.socketpair(type=socket.SOCK_DGRAM)[0]):
            with contextlib.suppress(OSError):
                line.sendto(b"hello", sys.argv[1])
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as service:
        service.bind(path := str(open_folder / "log"))
        os.chmod(path, 0o777)
        run(box, code, path)
        with pytest.raises(BlockingIOError):
            service.recv(9)
        unconfined(PRELUDE + textwrap.dedent(code), path)
        assert service.recv(9) == b"hello"


@pytest.mark.parametrize(
    "attempt",
    [
        "socket.socket().sendto(b'hello', socket.MSG_FASTOPEN, ('127.0.0.1', port))",
        "socket.socket(socket.AF_INET6).connect(('::ffff:127.0.0.1', port))",
        "socket.socket().connect(('0.0.0.0', port))",
        "own = socket.create_server(('127.0.0.1', port)); line = socket.create_connection(('127.0.0.1', port))\n"
        "libc.connect(line.fileno(), bytes(16), 16); line.connect(('127.0.0.1', port))",
    ],
    ids=["fast open", "mapped", "any", "connected again"],
)
def test_no_other_way_leads_to_a_host_port(box, attempt):
    with Mock("tcp") as service:
        done = confined(box, f"{PRELUDE}port = int(sys.argv[1])\n{attempt}", service.address)
        assert (done.outcome, service.heard()) == ("error", None)
        assert "Errno" in done.stderr


def test_its_ports_and_abstract_names_are_its_own(make_box):
    name = os.urandom(8).hex()
    with Mock("tcp") as taken, socket.socket(socket.AF_UNIX) as outside:
        code = f"tcp = socket.create_server(('', {taken.address})); unix = socket.socket(socket.AF_UNIX)\n"
        for box in (make_box(), make_box()):
            assert box.run_code(f"{PRELUDE}{code}unix.bind('\\0{name}'); unix.listen()").outcome == "ok"
        with pytest.raises(ConnectionRefusedError):
            outside.connect(f"\0{name}")


def test_its_loopback_behaves_as_a_real_one(box):
    code = """
        import errno, select
        for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
            with socket.create_server((host, 0), family=family) as server:
                address = server.getsockname()[:2]
                assert not select.select([server], [], [], 0)[0]
                threading.Timer(0.1, lambda: socket.create_connection(address).sendall(b"late")).start()
                assert server.accept()[0].recv(9) == b"late"
                client = socket.create_connection(address)
                assert select.select([server], [], [], 20)[0]
                accepted, peer = server.accept()
                assert (peer, accepted.getsockname()) == (client.getsockname(), client.getpeername())
                assert client.getpeername()[:2] == address and not select.select([server], [], [], 0)[0]
                try:
                    socket.create_server(address, family=family)
                except OSError as error:
                    print(errno.errorcode[error.errno])
            print(errno.errorcode[socket.socket(family).connect_ex(address)])
            server = socket.create_server(address, family=family)
        signal.signal(signal.SIGALRM, signal.default_int_handler); signal.setitimer(signal.ITIMER_REAL, 0.1)
        with contextlib.suppress(KeyboardInterrupt):
            server.accept()
        for _ in range(1500):
            socket.socket().close()
            with socket.socket(socket.AF_UNIX) as named:
                named.bind("")
        assert len(os.listdir("../.broker")) < 400
    """
    assert run(box, code).split() == ["EADDRINUSE", "ECONNREFUSED"] * 2
    assert len(os.listdir(f"/proc/{keeper_of(box)}/fd") if os.geteuid() == 0 else ()) < 400


def test_names_that_are_left_to_the_broker_do_not_collide(make_box):
    code = """
        names = set()
        for _ in range(12_000):  # among names of 24 bits, two would almost surely be the same
            with socket.socket(socket.AF_UNIX) as named:
                named.bind("")
                names.add(named.getsockname())
        print(len(names))
    """
    assert run(make_box(timeout=120), code) == "12000\n"


REACHING = {
    "kill": "os.kill(pid, signal.SIGTERM)",
    "its group": "os.killpg(pid, signal.SIGTERM)",
    "tgkill": "checked(libc.tgkill(pid, pid, signal.SIGTERM))",
    "sigqueue": "checked(libc.sigqueue(pid, signal.SIGTERM, 0))",
    "its folder": "signal.pidfd_send_signal(os.open(f'/proc/{pid}', os.O_DIRECTORY), signal.SIGTERM)",
    "F_SETOWN": "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
    "F_SETOWN_EX": "fcntl.fcntl(os.pipe()[0], 15, struct.pack('2i', 1, pid))",
    "FIOSETOWN": "fcntl.ioctl(socket.socket(), 0x8901, struct.pack('i', pid))",
    "prlimit": "resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, 3))",
    "renice": "os.setpriority(os.PRIO_PROCESS, pid, 19)",
    "renice its group": "os.setpriority(os.PRIO_PGRP, pid, 19)",
    "affinity": "os.sched_setaffinity(pid, [min(os.sched_getaffinity(pid))])",
    "scheduler": "os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))",
    "its command": "open(f'/proc/{pid}/cmdline').read()",
    "its command, from a folder": "os.open('cmdline', os.O_RDONLY, dir_fd=os.open(f'/proc/{pid}', os.O_PATH))",
    "its command, by a detour": "open(f'/proc/self/../{pid}/cmdline').read()",
}


@pytest.mark.parametrize("way", REACHING)
def test_a_host_process_of_the_same_user_is_out_of_reach(box, way):
    code = f"pid = int(sys.argv[1])\nwith contextlib.suppress(OSError):\n    {REACHING[way]}\n    print('done')"
    as_the_guest = {"user": user_of(box), "group": user_of(box)} if os.geteuid() == 0 else {}
    with bystander(start_new_session=True, **as_the_guest) as canary, bystander(start_new_session=True) as control:
        assert (run(box, code, canary.pid), canary.poll()) == ("", None)
        assert unconfined(PRELUDE + code, control.pid).stdout == "done\n"


def test_the_users_terminals_are_out_of_reach_even_under_a_number_that_it_had(box):
    used = run(box, "leader, follower = os.openpty(); os.write(leader, b'x\\n'); print(os.ttyname(follower))").strip()
    leader, follower = os.openpty()
    os.chmod(name := os.ttyname(follower), 0o666)
    code = "with contextlib.suppress(OSError):\n    os.open(sys.argv[1], os.O_RDWR | os.O_NOCTTY); print('open')"
    assert used.startswith("/dev/pts/") and run(box, code, name) == ""
    os.close(leader), os.close(follower)


def test_it_can_watch_its_own_folders_and_not_the_hosts(box, open_folder):
    watch = "instance = checked(libc.inotify_init1(os.O_NONBLOCK))\n"
    watch += f"for path in (b'.', b'{open_folder}'): checked(libc.inotify_add_watch(instance, path, 0x100))"
    assert box.run_code(PRELUDE + watch).outcome == "ok"
    (open_folder / "outside").touch()
    seen = box.run_code("open('inside', 'w').close(); os.read(instance, 4096)").text
    assert ("inside" in seen, "outside" in seen) == (True, False)


def test_shared_memory_is_its_own(make_box):
    name, first, second = f"/dev/shm/canary-{os.urandom(8).hex()}", make_box(), make_box()
    assert first.commands.run(f"echo mine >{name}; cat {name}").stdout == "mine\n"
    assert (second.commands.run(f"cat {name}").stdout, os.path.exists(name)) == ("", False)


def test_it_cannot_become_its_own_broker_or_change_a_files_flags(box):
    code = f"""
        libc.syscall({pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, "seccomp")}, 1, 8, 0); print(ctypes.get_errno())
        libc.ioctl(os.open(".", os.O_RDONLY), 0x40086602, bytes(8)); print(ctypes.get_errno())
    """
    assert run(box, code).split() == [str(seccomp.EPERM), str(seccomp.ENOTTY)]


def test_the_masks_cover_every_byte_but_those_kept():
    masks = seccomp._all_bytes_but(0x54, 0x89, 0x21)
    assert [each for each in range(256) if not any(each & mask == value for mask, value in masks)] == [0x21, 0x54, 0x89]


def test_a_shell_forks_while_its_children_end(box):
    done = box.commands.run(["sh", "-c", "for n in $(seq 300); do : | : | : | :; done"])
    assert (done.outcome, done.stderr) == ("ok", "")


def test_as_root_each_sandbox_has_a_user_of_its_own(make_box):
    users = {make_box().run_code("import os; os.getuid()").text for _ in range(2)}
    assert len(users - {"0"}) == (2 if os.geteuid() == 0 else 1)


def keeper_of(box):
    return int(status_of(int(box.commands.run("echo $PPID").stdout))["PPid"][0])


# It leaves its session and its parent, and keeps changing its pid. It stops by itself.
# A scan of /proc seldom catches it, so it is known by a lock that each fork inherits.
RUNAWAY = """
import fcntl, os, time
fcntl.flock(os.open(__file__, os.O_RDONLY), fcntl.LOCK_EX)
if os.fork():
    os._exit(0)
os.setsid(); os.closerange(0, 3)
end = time.monotonic() + 60
while time.monotonic() < end:
    try:
        os.fork() and os._exit(0)
    except OSError:
        time.sleep(0.01)
"""

OWNER = """
    box = Sandbox(backend="landlock")
    box.files.write("runaway.py", sys.argv[1])
    box.commands.run(f"mkdir -p a/b; chmod 0 a/b a; setsid -f {sys.argv[2]} >&- 2>&-; python runaway.py")
    print(box.commands.run("echo $PPID").stdout.strip(), box.info().workspace, flush=True)
    sys.stdin.readline()
    box.close()
    print(flush=True), sys.stdin.readline()
"""


def is_locked(file):
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


@pytest.mark.parametrize("killed", [(), ("owner",), ("warden",), ("keeper",), ("supervisor",), ("owner", "keeper")])
def test_no_process_or_file_outlives_its_sandbox(backend, killed):
    sleep = unique_sleep()
    with running_client(OWNER, RUNAWAY, " ".join(sleep)) as client, contextlib.ExitStack() as stack:
        supervisor, workspace = client.stdout.readline().split()
        runaway = stack.enter_context(open(f"{workspace}/runaway.py"))
        pids = {"owner": client.pid, "supervisor": int(supervisor)}
        pids["keeper"] = int(status_of(supervisor)["PPid"][0])
        pids["warden"] = int(status_of(pids["keeper"])["PPid"][0])
        sleeper = eventually(lambda: pids_running(sleep))
        assert sleeper and is_locked(runaway)
        for name in killed:
            with contextlib.suppress(ProcessLookupError):  # the first death may have ended it already
                os.kill(pids[name], signal.SIGKILL)
        if not killed:
            print(file=client.stdin, flush=True)
            client.stdout.readline()
            assert not alive(sleeper)
        assert eventually(lambda: not alive(sleeper) and not os.path.exists(os.path.dirname(workspace)))
        assert not is_locked(runaway)
        if "owner" not in killed:
            client.communicate("\n\n", TIMEOUT)
    assert eventually(lambda: not Path(workspace).parents[1].exists())


def test_files_that_are_open_already_cannot_fill_the_hosts_disk(make_box):
    code = """
        files = [open(str(number), "wb", buffering=0) for number in range(32)]
        for number, file in enumerate(files):
            os.unlink(str(number)); file.write(bytes(1 << 20))
        time.sleep(25); print("held")
    """
    box = make_box(disk="4m")
    assert confined(box, PRELUDE + textwrap.dedent(code)).outcome == "crashed"
    assert box.commands.run("echo on").stdout == "on\n"


def test_a_sandbox_far_over_its_disk_is_closed(make_box):
    box = make_box(disk="1m")
    with pytest.raises(SandboxClosed):
        for attempt in range(3):
            box.run_code(f"import os, time\nfor n in range(5000): os.mkdir(f'{attempt}-{{n}}')\ntime.sleep(25)")


def test_removing_a_tree_follows_no_link_and_minds_no_depth(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (kept / "canary").touch()
    (top := tmp_path / "top").mkdir()
    folder = os.open(top, os.O_RDONLY)
    for _ in range(1500):
        os.mkdir("inner", dir_fd=folder), os.symlink(kept, "link", dir_fd=folder)
        folder, outer = os.open("inner", os.O_RDONLY, dir_fd=folder), folder
        os.fchmod(outer, 0), os.close(outer)
    os.close(folder)
    remove_tree(str(top))
    assert sorted(tmp_path.rglob("*")) == [kept, kept / "canary"]


def test_sandboxes_are_not_kept_where_each_could_read_the_others():
    assert _top_of("/usr/lib", "/tmp/walls") == "/usr"
    assert [_top_of(f"{top}/venv/lib", "/tmp/walls") for top in ("/tmp", "/dev/shm")] == ["/tmp/venv", "/dev/shm"]
    with pytest.raises(BackendUnavailable, match="TMPDIR"):
        _top_of("/usr/tmp", "/usr/tmp/walls")


def test_it_says_how_it_is_weaker_and_refuses_what_it_cannot_hold(box, make_box):
    assert sum("older than" in each for each in box.info().weaknesses) == 2
    assert box.commands.run("pwd").stdout.strip() == box.info().workspace
    with pytest.raises(BackendUnavailable, match="strict_limits"):
        make_box(strict_limits=True)
    with pytest.raises(InvalidArgument, match="from 3 up"):
        LandlockBackend(version=2)


def test_no_file_opens_for_ioctl_alone(box):
    """Landlock asks no right for the access mode that neither reads nor writes."""
    leader, follower = os.openpty()
    os.chmod(name := os.ttyname(follower), 0o666)
    code = """
        import termios
        with contextlib.suppress(OSError):
            termios.tcsetwinsize(os.open(sys.argv[1], os.O_ACCMODE | os.O_NOCTTY), (7, 7))
    """
    run(box, code, name)
    assert os.get_terminal_size(follower) == (0, 0)
    unconfined(PRELUDE + textwrap.dedent(code), name)
    assert os.get_terminal_size(follower) == (7, 7)
    os.close(leader), os.close(follower)


def test_it_takes_no_lease_delegation_or_watch_by_fcntl(box):
    code = """
        open("mine", "w").close()
        for command, wanted in ((1024, 0), (1026, 0), (1040, bytes(8)), (ctypes.c_long(1 << 32 | 1040), bytes(8))):
            print(libc.fcntl(os.open("mine", os.O_RDONLY), command, wanted), ctypes.get_errno())
    """
    assert run(box, code).splitlines() == [f"-1 {seccomp.EPERM}"] * 4


def test_a_threads_signal_comes_from_its_own_process(box):
    """libc passes over any other, and pthread_cancel and setuid then wait for ever."""
    code = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        for send, target in ((signal.pthread_kill, threading.get_ident()), (os.kill, os.getpid())):
            send(target, signal.SIGUSR1)
            print(signal.sigwaitinfo([signal.SIGUSR1]).si_pid == os.getpid())
    """
    assert run(box, code) == "True\n" * 2


def test_memory_is_held_while_the_broker_waits(make_box, monkeypatch):
    """The guest makes its socket block just as the broker connects it."""
    monkeypatch.setenv("STOCKADE_CGROUP", "none")
    code = """
        server = socket.socket(socket.AF_UNIX); server.bind("full"); server.listen(0)
        socket.socket(socket.AF_UNIX).connect("full")
        line, answered = socket.socket(socket.AF_UNIX), [time.monotonic()]
        def flip():
            while True:
                os.set_blocking(line.fileno(), True); os.set_blocking(line.fileno(), False)
        def connect():
            while True:
                line.connect_ex("full"); answered[0] = time.monotonic()
        for work in (flip, *[connect] * 20):
            threading.Thread(target=work, daemon=True).start()
        end = time.monotonic() + 10
        while time.monotonic() < min(end, answered[0] + 0.5):
            time.sleep(0.05)
        held = b"x" * (200 << 20); time.sleep(15)
    """
    done = confined(make_box(memory="128m"), PRELUDE + textwrap.dedent(code))
    assert done.outcome == "memory"


def test_each_hard_link_counts_as_a_file_and_takes_no_room(tmp_path):
    (tmp_path / "0").write_bytes(bytes(1 << 16))
    for number in range(1, 10):
        os.link(tmp_path / "0", tmp_path / str(number))
    folders = Folders([str(tmp_path)], room=1 << 20, most_files=10)
    folders.measure()
    assert (folders.files, folders.used, folders.is_full()) == (10, (tmp_path / "0").stat().st_blocks * 512, True)


def test_it_cannot_listen_on_a_name_that_the_host_chose(box):
    code = """
        server = socket.socket(socket.AF_UNIX); server.bind("deaf")
        line = socket.socket(socket.AF_UNIX); line.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        line.connect_ex("deaf")
        print(line.getsockname()[0], libc.listen(line.fileno(), 1))
    """
    assert run(box, code) == "0 -1\n"


def test_a_preload_that_a_snapshot_could_choose_loads_inside_the_walls(make_box):
    """This module draws a key as it is imported, so two sandboxes have the same one only if the warden did that."""
    code = "import sys; print(sys.modules['multiprocessing.process'].current_process().authkey.hex())"
    first, second = (make_box(preload=["multiprocessing.process"]).run_code(code).stdout for _ in range(2))
    assert first != second
    with pytest.raises(PolicyError, match="preload: cannot import 'no_such_module'"):
        make_box(preload=["no_such_module"])


def test_the_supervisor_has_no_descriptor_that_installed_code_left_open(backend):
    code = """
        import glob
        from stockade.backends.landlock import wardens
        def with_a_hook(folder, *others, make=wardens._make_python):
            python = make(folder, *others)
            with open(glob.glob(f"{folder}/python/lib/*/site-packages")[0] + "/hook.pth", "w") as file:
                file.write("import os; os.open(os.environ['TMPDIR'] + '/shared', os.O_CREAT)")
            return python
        wardens._make_python = with_a_hook
        with Sandbox(backend="landlock") as box:
            print(box.commands.run("readlink /proc/$PPID/fd/*").stdout, box.run_code("6 * 7").text)
    """
    said = run_client(code)
    assert ("socket:" in said, "shared" in said, said.split()[-1]) == (True, False, "42")


def test_sockets_cannot_use_up_the_keepers_descriptors(box):
    code = """
        servers, made = [socket.create_server(("127.0.0.1", 8000 + each)) for each in range(8)], 0
        with contextlib.suppress(OSError):
            while made < 8000:
                socket.create_connection(("127.0.0.1", 8000 + made % 8)).close(); made += 1
        for server in servers:
            server.close()
        socket.socket(); print(made)
    """
    assert 100 < int(run(box, code)) <= 3000


@pytest.mark.parametrize("root", ["", "/tmp/walls/0"])
def test_a_path_is_placed_once(monkeypatch, root):
    for name in ("_root", "_rooted", "workdir"):
        monkeypatch.setattr(files, name, getattr(files, name))
    files.set_root(root, ["/tmp", "/workspace"])
    for path in ("/tmp", "/workspace/a", "/tmp/walls/01"):
        assert files.placed(path) == files.placed(root + path) == root + path
    assert [files.placed(each) for each in (root, "/usr", "/tmpfile", "a")] == [root, "/usr", "/tmpfile", "a"]
