"""Every raw system call that Stockade makes. Only modules named `_unsafe` use ctypes."""

import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Iterator

CLONE_NEWNS = 0x0002_0000
CLONE_NEWCGROUP = 0x0200_0000
CLONE_NEWUTS = 0x0400_0000
CLONE_NEWIPC = 0x0800_0000
CLONE_NEWUSER = 0x1000_0000
CLONE_NEWPID = 0x2000_0000
CLONE_NEWNET = 0x4000_0000

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x4_0000

# mount_setattr numbers its first four attributes as mount does its flags.
MOUNT_ATTR_IDMAP = 0x10_0000

CAP_SETPCAP = 8
CAP_NET_ADMIN = 12
CAP_SYS_CHROOT = 18
CAP_SYS_ADMIN = 21

_AT_FDCWD = -100
_AT_EMPTY_PATH = 0x1000
_AT_RECURSIVE = 0x8000

# Calls added since Linux 5.1 have the same number on every architecture that we support.
_PIDFD_SEND_SIGNAL = 424
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_PIDFD_OPEN = 434
_CLOSE_RANGE = 436
_MOUNT_SETATTR = 442
_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_ADD_RULE = 445
_LANDLOCK_RESTRICT_SELF = 446
_SECCOMP, _TGKILL = (277, 131) if os.uname().machine == "aarch64" else (317, 234)

_libc = ctypes.CDLL(None, use_errno=True)
_word = ctypes.c_ulong

# Looked up once, so that forked children do not each pay for it.
_prctl = _libc.prctl
_prctl.argtypes = (ctypes.c_int, _word, _word, _word, _word)
_mount = _libc.mount
_mount.argtypes = (ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p, _word, ctypes.c_char_p)
_madvise = _libc.madvise
_madvise.argtypes = (_word, _word, ctypes.c_int)
_syscall, _unshare, _setns = _libc.syscall, _libc.unshare, _libc.setns
_capset, _fflush = _libc.capset, _libc.fflush
_CAPABILITY_HEADER = ctypes.create_string_buffer(struct.pack("Ii", 0x2008_0522, 0))
_CAPABILITY_SETS = struct.Struct("6I")
_INOTIFY_EVENT = struct.Struct("iIII")
_SIOCSIFFLAGS = 0x8914
_UP_AND_RUNNING = struct.pack("16sH22x", b"lo", 0x41)


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("program", ctypes.c_char_p))


def _checked(result: int, call: str, path: str | None = None) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{call}: {os.strerror(number)}", path)
    return result


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return int(_syscall(ctypes.c_long(number), *words))


# The standard library makes the next five calls only in a Python built against a recent libc, which conda's is not.
def memfd_create(name: str, may_seal: bool = False) -> int:
    return _checked(_libc.memfd_create(name.encode(), 1 | 2 * may_seal), "memfd_create")  # closed on exec


def seal(memfd: int) -> None:
    fcntl.fcntl(memfd, 1033, 0xF)  # against every change


def pidfd_open(pid: int) -> int:
    return _checked(_call(_PIDFD_OPEN, pid, 0), "pidfd_open")


def pidfd_send_signal(process: int, number: int) -> None:
    _checked(_call(_PIDFD_SEND_SIGNAL, process, number, None, 0), "pidfd_send_signal")


def close_range(start: int, stop: int) -> None:
    if _syscall(_CLOSE_RANGE, start, stop - 1, 0) < 0:
        os.closerange(start, stop)


def unshare(flags: int) -> None:
    _checked(_unshare(flags), "unshare")


def setns(namespace: int, kind: int) -> None:
    _checked(_setns(namespace, kind), "setns")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = _mount(os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode())
    _checked(result, "mount", target)


def clone_tree(path: str) -> int:
    """A detached copy of the mounts at and below `path`."""
    flags = 1 | os.O_CLOEXEC | _AT_RECURSIVE
    return _checked(_call(_OPEN_TREE, _AT_FDCWD, os.fsencode(path), flags), "open_tree", path)


def restrict_tree(tree: int, attributes: int, id_map: int = 0, *, recursive: bool = True) -> None:
    """Adds attributes to mounts, and stops later mounts on the host from showing up in them."""
    request = struct.pack("QQQQ", attributes, 0, MS_PRIVATE, id_map)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    _checked(_call(_MOUNT_SETATTR, tree, b"", flags, request, len(request)), "mount_setattr")


def attach_tree(tree: int, target: str) -> None:
    _checked(_call(_MOVE_MOUNT, tree, b"", _AT_FDCWD, os.fsencode(target), 4), "move_mount", target)


def pivot_into(root: str) -> None:
    """Makes `root` the root and detaches the old one."""
    os.chdir(root)
    _checked(_libc.pivot_root(b".", b"."), "pivot_root")
    _checked(_libc.umount2(b".", 2), "umount")
    os.chdir("/")


def die_with_parent() -> None:
    _checked(_prctl(1, 9, 0, 0, 0), "PR_SET_PDEATHSIG")


def die_with(parent: int) -> None:
    """The same, and it ends us now if that parent has gone already."""
    die_with_parent()
    if os.getppid() != parent:
        os._exit(1)


def set_dumpable(dumpable: bool) -> None:
    _checked(_prctl(4, dumpable, 0, 0, 0), "PR_SET_DUMPABLE")


def keep_capabilities_across_setuid() -> None:
    _checked(_prctl(8, 1, 0, 0, 0), "PR_SET_KEEPCAPS")


def keep_capabilities_as_another_user() -> None:
    """Also in access(), which would otherwise answer as if we had none."""
    _checked(_prctl(28, 1 << 2, 0, 0, 0), "PR_SET_SECUREBITS")


def adopt_orphans() -> None:
    _checked(_prctl(36, 1, 0, 0, 0), "PR_SET_CHILD_SUBREAPER")


def signal_thread(process: int, thread: int, number: int) -> None:
    _checked(_call(_TGKILL, process, thread, number), "tgkill")


def set_times(path: str, times: bytes | None) -> None:
    """os.utime cannot leave one of the two as it is."""
    _checked(_libc.utimensat(_AT_FDCWD, os.fsencode(path), times, 0), "utimensat")


def forbid_new_privileges() -> None:
    _checked(_prctl(38, 1, 0, 0, 0), "PR_SET_NO_NEW_PRIVS")


def limit_capabilities(*kept: int, across_exec: bool = False) -> None:
    mask = sum(1 << capability for capability in kept)
    _checked(_capset(_CAPABILITY_HEADER, _CAPABILITY_SETS.pack(mask, mask, mask * across_exec, 0, 0, 0)), "capset")
    if across_exec:
        for capability in kept:
            _checked(_prctl(47, 2, capability, 0, 0), "PR_CAP_AMBIENT_RAISE")


def empty_bounding_set() -> None:
    capability = 0
    while _prctl(24, capability, 0, 0, 0) == 0:
        capability += 1
    # The loop ends well only by running past the kernel's last capability.
    if ctypes.get_errno() != 22:
        _checked(-1, "PR_CAPBSET_DROP")


def load_seccomp(program: bytes) -> None:
    header = _Filter(len(program) // 8, program)
    _checked(_prctl(22, 2, ctypes.addressof(header), 0, 0), "PR_SET_SECCOMP")


def load_seccomp_with_listener(program: bytes) -> int:
    """Once we have heard of a call, only a fatal signal interrupts it, so that none is carried out twice."""
    header = _Filter(len(program) // 8, program)
    return _checked(_call(_SECCOMP, 1, 1 << 3 | 1 << 5, ctypes.addressof(header)), "seccomp")


def landlock_version() -> int:
    """0 where the kernel has no Landlock."""
    return max(0, _call(_LANDLOCK_CREATE_RULESET, None, 0, 1))


def landlock_ruleset(on_files: int, on_ports: int, scopes: int) -> int:
    return _checked(_call(_LANDLOCK_CREATE_RULESET, struct.pack("3Q", on_files, on_ports, scopes), 24, 0), "landlock")


def landlock_allow(ruleset: int, beneath: int, access: int) -> None:
    _checked(_call(_LANDLOCK_ADD_RULE, ruleset, 1, struct.pack("=Qi", access, beneath), 0), "landlock")


def landlock_enforce(ruleset: int) -> None:
    _checked(_call(_LANDLOCK_RESTRICT_SELF, ruleset, 0), "landlock")


def advise(address: int, length: int, advice: int) -> None:
    """A hint, so a failure does not matter."""
    _madvise(address, length, advice)


def eventfd(count: int, is_semaphore: bool) -> int:
    descriptor = _checked(_libc.eventfd(0, int(is_semaphore)), "eventfd")
    os.write(descriptor, struct.pack("Q", count))
    return descriptor


def epoll_open() -> int:
    return _checked(_libc.epoll_create1(0), "epoll_create1")


def epoll_watch(epoll: int, descriptor: int, events: int, data: int) -> None:
    """On x86-64. select.epoll cannot set the word that comes back with an event."""
    _checked(_libc.epoll_ctl(epoll, 1, descriptor, struct.pack("=IQ", events, data)), "epoll_ctl")


def inotify_open() -> int:
    return _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "inotify_init1")


def inotify_watch(inotify: int, path: str, events: int) -> int:
    return _checked(_libc.inotify_add_watch(inotify, os.fsencode(path), events), "inotify_add_watch", path)


def inotify_events(data: bytes) -> Iterator[tuple[int, int, int, str]]:
    """The watch, mask, cookie and name of each event in what was read."""
    offset = 0
    while offset < len(data):
        watch, mask, cookie, length = _INOTIFY_EVENT.unpack_from(data, offset)
        offset += _INOTIFY_EVENT.size + length
        yield watch, mask, cookie, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))


def buffer_c_stdout_by_line() -> None:
    _libc.setvbuf(ctypes.c_void_p.in_dll(_libc, "stdout"), None, 1, ctypes.c_size_t(0))


def flush_c_streams() -> None:
    _fflush(None)


def bring_up_loopback() -> None:
    """A new network namespace starts with it down."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, _UP_AND_RUNNING)
