"""Forks processes, limits them and hears how they ended."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which cost each fork 50 page faults
import contextlib
import os
import resource
import select
import signal
import traceback
from collections.abc import Callable, Iterable
from typing import NamedTuple

from stockade.linux import syscalls_unsafe
from stockade.linux.reactor import Reactor

_MOST_OPEN_FILES = 4096


class Exit(NamedTuple):
    status: int  # the exit code, or the negated signal
    cpu_time: float
    peak_memory: int


def fork(work: Callable[[], object], keep: Iterable[int]) -> int:
    """Runs `work` in a child that has only the descriptors in `keep`. The child never returns."""
    pid = os.fork()
    if pid:
        return pid
    try:
        close_others(keep)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def close_others(kept: Iterable[int]) -> None:
    """Closes every descriptor above 2 that is not in `kept`."""
    start = 3
    for descriptor in sorted(kept):
        if descriptor > start:
            syscalls_unsafe.close_range(start, descriptor)
        start = max(start, descriptor + 1)
    syscalls_unsafe.close_range(start, 0x7FFF_FFFF)


def lower_limit(limit: int, value: int) -> None:
    """A limit that is lower already stays."""
    hard = resource.getrlimit(limit)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(limit, (value, value))


def _reap() -> list[tuple[int, Exit]]:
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
        for pid, ending in _reap():
            callback(pid, ending)

    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    _signal.siginterrupt(_signal.SIGCHLD, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    reactor.on_readable(readable, wake)


def stop_watching_exits() -> None:
    _signal.set_wakeup_fd(-1)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)


def limit_open_files(pid: int) -> None:
    """Linux counts descriptors in flight per user, against the sender's limit. Ours must stay the higher one."""
    with contextlib.suppress(OSError, ValueError):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (_MOST_OPEN_FILES, _MOST_OPEN_FILES))


def die_with_process(handle: int) -> None:
    """Like die_with(), for a parent that is outside our PID namespace. Takes over `handle`, its pidfd."""
    syscalls_unsafe.die_with_parent()
    poller = select.poll()
    poller.register(handle, select.POLLIN)
    if poller.poll(0):
        os._exit(1)
    os.close(handle)
