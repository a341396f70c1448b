"""Tells when a program has nothing left to do, from the state of its threads."""

import contextlib
import os
import time
from collections.abc import Callable

_TIMEOUT = 2.0  # a busy page never rests
_READ_TIMEOUT = 5.0
_LOOKS = 2


def wait_until_idle(pid: int, between_looks: Callable[[], object]) -> None:
    """It takes in the program's whole session, since a browser is many processes."""
    deadline, quiet_looks = time.monotonic() + _TIMEOUT, 0
    session = _session_of(pid)
    members = [each for each in _others() if _session_of(each) == session]
    while quiet_looks < _LOOKS and time.monotonic() < deadline:
        time.sleep(0.002)
        between_looks()
        quiet_looks = 0 if any(map(_is_busy, members)) else quiet_looks + 1


def wait_until_read(port: int) -> None:
    """Until the server on this port has read all that was sent to it."""
    deadline = time.monotonic() + _READ_TIMEOUT
    while _has_unread(port) and time.monotonic() < deadline:
        time.sleep(0.005)


def _has_unread(port: int) -> bool:
    with open("/proc/net/tcp") as file:
        rows = [line.split() for line in file][1:]
    return any(int(row[1].partition(":")[2], 16) == port and int(row[4].partition(":")[2], 16) for row in rows)


def _others() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()} - {os.getpid()}


def _session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except (OSError, OverflowError):
        return None


def _is_busy(pid: int) -> bool:
    with contextlib.suppress(OSError, IndexError):  # it has ended
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/stat", "rb", buffering=0) as file:
                if file.read(256).rpartition(b")")[2].split()[0] in (b"R", b"D"):
                    return True
    return False
