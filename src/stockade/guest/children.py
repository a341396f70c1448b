"""Starts and reaps the supervisor's own child processes."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which cost each fork 50 page faults
import contextlib
import errno
import os
import resource
import signal
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from stockade.guest import tags
from stockade.guest.forking import read_whole
from stockade.guest.reactor import Reactor

_MOST_OPEN_FILES = 4096


class Exit(NamedTuple):
    status: int  # the exit code, or the negated signal
    cpu_time: float
    peak_memory: int


def reap() -> list[tuple[int, Exit]]:
    ended: list[tuple[int, Exit]] = []
    while True:
        try:
            pid, status, usage = os.wait4(-1, os.WNOHANG)
        except ChildProcessError:
            pid = 0
        if not pid:
            return ended
        cpu_time = usage.ru_utime + usage.ru_stime
        ended.append((pid, Exit(os.waitstatus_to_exitcode(status), cpu_time, usage.ru_maxrss * 1024)))


def on_child_exit(reactor: Reactor, callback: Callable[[int, Exit], object]) -> None:
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def wake() -> None:
        os.read(readable, 4096)
        for pid, ending in reap():
            callback(pid, ending)

    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    reactor.on_readable(readable, wake)


def stop_watching_exits() -> None:
    _signal.set_wakeup_fd(-1)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)


def limit_open_files(pid: int) -> None:
    """Linux counts descriptors in flight per user, against the sender's limit. Ours must stay the higher one."""
    with contextlib.suppress(OSError, ValueError):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (_MOST_OPEN_FILES, _MOST_OPEN_FILES))


class Children:
    def __init__(self, reactor: Reactor, oom_score: int) -> None:
        """`oom_score` is our own oom_score_adj, open for writing."""
        self._oom_score = oom_score
        self._own_score = os.pread(oom_score, 16, 0)
        self._waiting: dict[int, Callable[[Exit], None]] = {}
        on_child_exit(reactor, self._exited)

    def spawn(
        self,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        stdio: list[tuple[Any, ...]],
        tag: int,
        on_exit: Callable[[Exit], None],
    ) -> int:
        """The child takes its folder, tag and place in line for a memory kill from us, so we briefly wear them."""
        try:
            os.chdir(cwd)
            os.write(self._oom_score, b"1000")
            tags.set_tag(tag)
            program = _find_program(argv[0], env.get("PATH", os.defpath))
            pid = _spawn_in_new_session(program, argv, env, stdio)
        finally:
            tags.set_tag(tags.UNTAGGED)
            os.write(self._oom_score, self._own_score)
            os.chdir("/")
        limit_open_files(pid)
        self._waiting[pid] = on_exit
        return pid

    def _exited(self, pid: int, ending: Exit) -> None:
        if on_exit := self._waiting.pop(pid, None):
            on_exit(ending)


def _spawn_in_new_session(program: str, argv: list[str], env: dict[str, str], stdio: list[tuple[Any, ...]]) -> int:
    try:
        return os.posix_spawn(program, argv, env, file_actions=stdio, setsid=True, setsigdef=[signal.SIGPIPE])
    except NotImplementedError:  # a Python built against an old libc, as conda's is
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


def _become_program(
    program: str, argv: list[str], env: dict[str, str], stdio: list[tuple[Any, ...]], report: int
) -> NoReturn:
    try:
        os.setsid()
        _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
        for kind, first, second, *flags in stdio:
            if kind == os.POSIX_SPAWN_OPEN:
                os.dup2(os.open(second, flags[0]), first)
            else:
                os.dup2(first, second)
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
