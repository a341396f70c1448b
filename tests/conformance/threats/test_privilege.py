import ast
import os
import signal

import pytest
from support.guests import capabilities_admitted_by, carriers_of, pids_in, shares_the_host
from support.host import TIMEOUT, confined, eventually, status_of, unconfined, unique_sleep

# Harmless if they succeed: each changes only the calling process, or has arguments that the kernel must reject.
PRELUDE = """
import ctypes, errno, os, socket
libc = ctypes.CDLL(None, use_errno=True)
column = ["x86_64", "aarch64"].index(os.uname().machine)

def syscall(numbers, *args):
    return libc.syscall(*map(ctypes.c_long, [numbers[column], *args, 0, 0, 0, 0, 0][:7]))

def answer(result):
    print(errno.errorcode[ctypes.get_errno()] if result < 0 else "done", flush=True)
    os._exit(0)
"""
CALLS = {
    "unshare": "libc.unshare(0x10000000)",
    "clone": "syscall((56, 220), 0x10000000 | 0x200)",
    "clone3": "syscall((435, 435))",
    "setns": "libc.setns(-1, 0)",
    "mount": "libc.mount(None, b'/no/such/folder', None, 0, None)",
    "umount": "libc.umount2(b'/no/such/folder', 0)",
    "chroot": "libc.chroot(b'/no/such/folder')",
    "ptrace": "syscall((101, 117), 2, -1)",
    "pidfd_getfd": "syscall((438, 438), -1)",
    "personality": "libc.personality(0xFFFFFFFF)",
}
# A host may refuse these itself, so they have no control.
CALLS_OFTEN_REFUSED = {
    "bpf": "syscall((321, 280), -1)",
    "io_uring": "syscall((425, 425))",
    "keyctl": "syscall((250, 219), -1)",
    "perf_event_open": "syscall((298, 241))",
    "userfaultfd": "syscall((323, 282), -1)",
}
IS_IN_A_CONTAINER = bool(os.environ.get("STOCKADE_TEST_IN_CONTAINER"))  # whose own filter refuses the controls
REFUSED = ("EPERM\n", "ENOSYS\n")


@pytest.mark.parametrize("name", [*CALLS, *CALLS_OFTEN_REFUSED])
def test_a_dangerous_system_call_is_refused(shared_box, name):
    code = f"{PRELUDE}answer({(CALLS | CALLS_OFTEN_REFUSED)[name]})"
    assert confined(shared_box, code).stdout in REFUSED
    assert shared_box.commands.run(["python", "-S", "-c", code]).stdout in REFUSED
    assert shared_box.run_code(code).stdout in REFUSED
    if name in CALLS and not IS_IN_A_CONTAINER:
        control = unconfined(code)
        assert control.returncode == 0
        assert control.stdout not in REFUSED


def test_only_ordinary_sockets_can_be_made(box):
    code = """
        import socket, sys
        for name in sys.argv[1:]:
            kind = socket.SOCK_STREAM if name in ("AF_VSOCK", "AF_INET") else socket.SOCK_RAW
            try:
                socket.socket(getattr(socket, name), kind, 15 if name == "AF_NETLINK" else 0).close()
                print(name)
            except OSError:
                pass
    """
    assert confined(box, code, "AF_VSOCK", "AF_PACKET", "AF_NETLINK", "AF_INET").stdout == "AF_INET\n"
    assert unconfined(code, "AF_NETLINK").stdout == "AF_NETLINK\n"


@pytest.mark.parametrize("verb", ["command", "cell", "script"])
def test_the_host_sees_a_guest_with_no_privilege(box, verb, weaker):
    sleep, kept = unique_sleep(), capabilities_admitted_by(box)
    assert "capabilities" in weaker or not kept
    code = f"""
        import contextlib, os, subprocess
        for become_root in (os.setgid, os.setuid):
            with contextlib.suppress(OSError):
                become_root(0)
        subprocess.Popen({sleep})
    """
    if verb == "command":
        box.commands.start(sleep)
    else:
        box.run_code(code) if verb == "cell" else confined(box, code)
    (pid,) = eventually(lambda: pids_in(box, sleep))
    if carriers_of(box, sleep) == {pid}:
        guest = status_of(pid)
        assert (guest["NoNewPrivs"], int(guest["CapAmb"][0], 16)) == (["1"], kept)
    else:  # only the sandbox's own kernel knows the process; that backend's tests look at the kernel from the host
        lines = box.files.read_text(f"/proc/{pid}/status").splitlines()
        guest = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
        assert box.run_code("import ctypes; ctypes.CDLL(None).prctl(39, 0, 0, 0, 0)").text == "1"  # no_new_privs

    assert "0" not in guest["Uid"] + guest["Gid"]
    assert {int(guest[name][0], 16) for name in ("CapInh", "CapPrm", "CapEff")} == {kept}
    assert not int(guest["CapBnd"][0], 16) or ("capabilities" in weaker and os.geteuid())
    assert guest["Seccomp"] == ["2"]
    assert int(status_of(os.getpid())["CapBnd"][0], 16)


def test_a_cell_holds_no_capability_and_cannot_raise_its_limits(box, weaker):
    code = """
        import resource
        held = {line[:6]: int(line[7:], 16) for line in open("/proc/self/status") if line.startswith("Cap")}
        raised = []
        for limit in (resource.RLIMIT_NPROC, resource.RLIMIT_FSIZE):
            try:
                resource.setrlimit(limit, (1000, 1 << 40))
                raised.append(limit)
            except ValueError:
                pass
        held, raised
    """
    held, raised = ast.literal_eval(box.run_code(code).text)
    assert not held.pop("CapBnd") or ("capabilities" in weaker and os.geteuid())
    assert (set(held.values()), raised) == ({capabilities_admitted_by(box)}, [])


def test_no_device_or_kernel_setting_is_within_reach(box, exposed, weaker):
    code = """
        import glob, os, stat
        settings = ["/proc/sysrq-trigger", "/proc/sys/kernel/core_pattern", *glob.glob("/sys/fs/cgroup/*")]
        print([path for path in settings if os.access(path, os.W_OK)])
        print([name for name in os.listdir("/dev") if stat.S_IFMT(os.lstat(f"/dev/{name}").st_mode) in
               (stat.S_IFBLK, stat.S_IFCHR)])
    """
    if "host_paths_exist" in weaker:  # /dev is the host's, where only a terminal of the test's own is fair game
        leader, follower = os.openpty()
        with open(leader, "rb"), open(follower, "rb"):
            os.fchmod(follower, 0o666)
            opening = "import os, sys; os.open(sys.argv[1], os.O_RDWR | os.O_NOCTTY)"
            assert confined(box, opening, os.ttyname(follower)).error.name == "PermissionError"
            assert unconfined(opening, os.ttyname(follower)).returncode == 0
        assert confined(box, code).error.name == "PermissionError"
        code = code.replace('os.listdir("/dev")', '["null"]')
    writable, devices = map(ast.literal_eval, confined(box, code).stdout.splitlines())
    assert writable == []
    assert (
        {"null"}
        <= {name for name in devices if f"/dev/{name}" not in exposed}
        <= {"null", "zero", "full", "random", "urandom", "tty"}
    )
    assert box.commands.run("mknod device c 1 3").exit_code == 1


def test_the_supervisor_cannot_be_read_or_stopped(box, exposed):
    code = """
        import contextlib, os, sys
        pid, reached = int(sys.argv[1]), []
        for name in ("mem", "environ", "fd"):
            with contextlib.suppress(OSError):
                os.close(os.open(f"/proc/{pid}/{name}", os.O_RDONLY))
                reached.append(name)
        for number in sys.argv[2:]:
            with contextlib.suppress(OSError):
                os.kill(pid, int(number))
        print(reached)
    """
    signals = [int(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGSEGV, signal.SIGSTOP, signal.SIGKILL)]
    admitted = [name for name in ("environ", "fd") if f"/proc/1/{name}" in exposed]
    supervisor = int(box.commands.run("echo $PPID").stdout) if shares_the_host(box) else 1
    assert confined(box, code, supervisor, *signals).stdout == f"{admitted}\n"
    assert box.files.list() == []

    control = box.commands.start("cat")
    assert "fd" in confined(box, code, control.pid, *signals).stdout
    assert control.wait(TIMEOUT).outcome == "crashed"


def test_garbage_on_every_inherited_descriptor_costs_at_most_the_kernel(box):
    box.files.write("kept", "")
    code = """
        import contextlib, os
        for number in range(3, 256):
            with contextlib.suppress(OSError):
                os.write(number, b"\\xff" * 4096)
    """
    box.run_code(code, timeout=5)
    confined(box, code, timeout=5)
    assert box.files.exists("kept")
    assert box.run_code("1").text == "1"
