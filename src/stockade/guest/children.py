"""Starts the supervisor's child processes, and finds all those that one execution started.

They are found by a tag, which is the soft RLIMIT_LOCKS. Linux has not enforced that limit since 2.4, yet every
descendant inherits it, through setsid, a double fork or a cleared environment.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which cost each fork 50 page faults
import contextlib
import errno
import fcntl
import os
import resource
import signal
import termios
from collections.abc import Callable
from typing import NoReturn

from stockade.linux.descriptors import read_whole
from stockade.linux.processes import Exit, limit_open_files, on_child_exit
from stockade.linux.reactor import Reactor

_RLIMIT_LOCKS = 10
UNTAGGED = 0


def _choose_limit() -> int:
    """gVisor lets nobody set RLIMIT_LOCKS. RLIMIT_RSS is not enforced either, but a few programs read it."""
    try:
        resource.setrlimit(_RLIMIT_LOCKS, resource.getrlimit(_RLIMIT_LOCKS))
    except ValueError:
        return resource.RLIMIT_RSS
    return _RLIMIT_LOCKS


_TAG = _choose_limit()


def set_tag(tag: int) -> None:
    resource.setrlimit(_TAG, (tag, resource.getrlimit(_TAG)[1]))


def kill_tagged(tags: range, spare: int = 0) -> None:
    """Kills until a pass finds nobody new, so that a process that forks meanwhile does not get away."""
    seen = {1, spare}
    while True:
        found = [pid for pid in _all_pids() if pid not in seen and _kill_if_tagged(pid, tags)]
        if not found:
            return
        seen.update(found)


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def tag_of(pid: int) -> int:
    try:
        return resource.prlimit(pid, _TAG)[0]
    except OSError:
        return UNTAGGED


def _kill_if_tagged(pid: int, tags: range) -> bool:
    with contextlib.suppress(OSError):
        if tag_of(pid) in tags:
            os.kill(pid, signal.SIGKILL)
            return True
    return False


class Children:
    def __init__(self, reactor: Reactor, oom_score: int, on_other_exit: Callable[[int, Exit], None]) -> None:
        """`oom_score` is our own oom_score_adj, open for writing."""
        self._oom_score, self._on_other_exit = oom_score, on_other_exit
        self._own_score = os.pread(oom_score, 16, 0)
        self._waiting: dict[int, Callable[[Exit], None]] = {}
        on_child_exit(reactor, self._exited)

    def spawn(
        self,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        stdio: list[int],
        tag: int,
        on_exit: Callable[[Exit], None],
    ) -> int:
        """The child inherits its folder, tag and oom_score_adj, so we set ours for the moment of the spawn."""
        try:
            os.chdir(cwd)
            os.write(self._oom_score, b"1000")
            set_tag(tag)
            program = _find_program(argv[0], env.get("PATH", os.defpath))
            pid = _spawn_in_new_session(program, argv, env, stdio)
        finally:
            set_tag(UNTAGGED)
            os.write(self._oom_score, self._own_score)
            os.chdir("/")
        limit_open_files(pid)
        self._waiting[pid] = on_exit
        return pid

    def _exited(self, pid: int, ending: Exit) -> None:
        if on_exit := self._waiting.pop(pid, None):
            on_exit(ending)
        else:
            self._on_other_exit(pid, ending)


def _spawn_in_new_session(program: str, argv: list[str], env: dict[str, str], stdio: list[int]) -> int:
    if not os.isatty(stdio[0]):  # posix_spawn cannot make it the controlling terminal
        actions = [(os.POSIX_SPAWN_DUP2, each, to) for to, each in enumerate(stdio)]
        with contextlib.suppress(NotImplementedError):  # a Python built against an old libc, as conda's is
            return os.posix_spawn(program, argv, env, file_actions=actions, setsid=True, setsigdef=[signal.SIGPIPE])
    failure, report = os.pipe()
    try:
        if not (pid := os.fork()):
            _become_program(program, argv, env, stdio, report)
    except OSError:
        os.close(failure)
        raise
    finally:
        os.close(report)
    if number := read_whole(failure):
        raise OSError(int(number), os.strerror(int(number)))
    return pid


def _become_program(program: str, argv: list[str], env: dict[str, str], stdio: list[int], report: int) -> NoReturn:
    try:
        os.setsid()
        _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
        for number, each in enumerate(stdio):
            os.dup2(each, number)
        if os.isatty(0):
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        os.execve(program, argv, env)
    except OSError as error:
        os.write(report, b"%d" % (error.errno or errno.EIO))
    finally:
        os._exit(127)


def _find_program(name: str, search_path: str) -> str:
    if "/" in name:
        return name
    for folder in search_path.split(":"):
        candidate = os.path.join(folder, name)
        if os.access(candidate, os.X_OK) and not os.path.isdir(candidate):
            return candidate
    raise FileNotFoundError(errno.ENOENT, "command not found")
