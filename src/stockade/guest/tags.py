"""Finds all the processes that one execution started, without a cgroup of their own.

The tag is the soft RLIMIT_LOCKS. Linux has not enforced that limit since 2.4, yet every descendant inherits it,
through setsid, a double fork or a cleared environment.
"""

import contextlib
import os
import resource
import signal

_RLIMIT_LOCKS = 10
UNTAGGED = 0


def _choose_limit() -> int:
    """gVisor lets nobody set RLIMIT_LOCKS. RLIMIT_RSS is just as idle, but a few programs read it."""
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


def _kill_if_tagged(pid: int, tags: range) -> bool:
    with contextlib.suppress(OSError):
        if resource.prlimit(pid, _TAG)[0] in tags:
            os.kill(pid, signal.SIGKILL)
            return True
    return False
