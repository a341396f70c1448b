"""Shows Stockade's modules, and no others, the standard library of the system named in IMITATE: darwin or win32."""

import builtins
import enum
import errno
import os
import resource
import signal
import sys
import types

PLATFORM = os.environ["IMITATE"]

# Modules, or the attributes of one.
NOT_ON_MACOS = {
    "pyseccomp": None,
    "os": "O_PATH O_TMPFILE O_DIRECT O_NOATIME copy_file_range eventfd fdatasync getxattr listxattr memfd_create "
    "pidfd_open pipe2 posix_fadvise posix_fallocate removexattr sched_getaffinity sched_setaffinity setns setresgid "
    "setresuid setxattr splice unshare",
    "select": "epoll",
    "signal": "SIGPWR SIGRTMIN SIGSTKFLT pidfd_send_signal sigtimedwait sigwaitinfo",
    "socket": "AF_NETLINK AF_VSOCK MSG_CMSG_CLOEXEC SOCK_CLOEXEC SOCK_NONBLOCK SO_PASSCRED SO_PEERCRED TCP_KEEPIDLE",
    "resource": "prlimit",
}
NOT_ON_WINDOWS_EITHER = {
    **dict.fromkeys(("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty")),
    "os": "O_ACCMODE O_CLOEXEC O_DIRECTORY O_NOCTTY O_NOFOLLOW O_NONBLOCK chown fchmod fchown fork getegid geteuid "
    "getgid getloadavg getpgrp getuid killpg lchown mkfifo pread pwrite register_at_fork sendfile set_blocking setsid "
    "statvfs sysconf tcgetpgrp uname wait",
    "select": "poll",
    "signal": "SIGALRM SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGTSTP SIGWINCH alarm pthread_sigmask",
    "socket": "CMSG_SPACE MSG_DONTWAIT MSG_NOSIGNAL SCM_RIGHTS recv_fds send_fds",  # AF_UNIX stays, to reach the engine
    "sys": "abiflags",
}
MOST_FILES_ON_MACOS = 24576


def _setrlimit(kind, limits):
    if limits[0] > MOST_FILES_ON_MACOS:
        raise ValueError("current limit exceeds maximum limit")
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (min(limits[0], hard), hard))


def _locking(descriptor, mode, size):
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if mode else fcntl.LOCK_UN)
    except BlockingIOError:
        raise PermissionError(errno.EACCES, "Permission denied") from None


def _create_file(path, access, sharing, security, how, flags, template):
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL if how == 1 else os.O_RDONLY, 0o600)


if PLATFORM == "darwin":
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    signal.Signals = enum.IntEnum("Signals", {"SIGINT": 2, "SIGBUS": 10, "SIGTERM": 15, "SIGUSR1": 30})
    signal.SIGUSR1 = signal.Signals.SIGUSR1
    TABLES, STAND_INS = [NOT_ON_MACOS], {}
    CHANGED = {
        "resource": {
            "getrlimit": lambda kind: (resource.getrlimit(kind)[0], resource.RLIM_INFINITY),
            "setrlimit": _setrlimit,
        }
    }
else:
    TABLES, CHANGED = [NOT_ON_MACOS, NOT_ON_WINDOWS_EITHER], {"os": {"O_NOINHERIT": 0, "supports_dir_fd": set()}}
    STAND_INS = {
        "msvcrt": types.SimpleNamespace(
            locking=_locking, open_osfhandle=lambda handle, flags: handle, LK_UNLCK=0, LK_LOCK=1, LK_NBLCK=2
        ),
        "_winapi": types.SimpleNamespace(
            CreateFile=_create_file, OpenProcess=lambda *_: 0, CloseHandle=lambda _: None, SYNCHRONIZE=0
        ),
    }
CHANGED["sys"] = {"platform": PLATFORM}


class View:
    def __init__(self, module, absent):
        vars(self).update(CHANGED.get(module.__name__, {}), _module=module, _absent=absent)

    def __getattr__(self, name):
        if name in self._absent:
            raise AttributeError(f"module {self._module.__name__!r} has no attribute {name!r} on {PLATFORM}")
        return getattr(self._module, name)

    def __setattr__(self, name, value):
        setattr(self._module, name, value)


def _is_ours(namespace):
    return (namespace or {}).get("__name__", "").partition(".")[0] == "stockade"


def _import(name, globals=None, locals=None, fromlist=(), level=0, real=builtins.__import__):
    if level or not _is_ours(globals) or fromlist == []:  # C code imports with an empty list
        return real(name, globals, locals, fromlist, level)
    if name in STAND_INS:
        return STAND_INS[name]
    absent = [table[name] for table in TABLES if name in table]
    if None in absent:
        raise ModuleNotFoundError(f"No module named {name!r} on {PLATFORM}", name=name)
    module = real(name, globals, locals, fromlist, level)
    return View(module, " ".join(absent).split()) if absent or name in CHANGED else module


def _hide_proc(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__", "").startswith("pathlib"):
            frame = frame.f_back
        if _is_ours(frame.f_globals):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", arguments[0])


builtins.__import__ = _import
sys.addaudithook(_hide_proc)
