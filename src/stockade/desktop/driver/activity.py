"""Tells when a program has nothing left to do, from the state of its threads."""

import contextlib
import os
import time
from collections.abc import Callable

_PATIENCE = 1.0  # a busy page never rests
_LOOKS = 2


def wait_until_idle(pid: int, between_looks: Callable[[], object]) -> None:
    """It takes in the program's whole session, since a browser is many processes."""
    deadline, quiet_looks = time.monotonic() + _PATIENCE, 0
    members = [each for each in _others() if _session_of(each) == _session_of(pid)]
    while quiet_looks < _LOOKS and time.monotonic() < deadline:
        time.sleep(0.002)
        between_looks()
        quiet_looks = 0 if any(map(_is_busy, members)) else quiet_looks + 1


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
