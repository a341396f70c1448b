"""The labels that say whose a container is, and whether that process still lives."""

import contextlib
import functools
import hashlib
import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

PID, STARTED, HOST, PLACE = (f"stockade.owner.{name}" for name in ("pid", "started", "host", "place"))
# No owner takes this long between creating a container and starting it.
_LONGEST_START = 600

Liveness = Literal["alive", "gone", "unknown"]


@dataclass(frozen=True)
class Listed:
    name: str
    state: str
    age: float  # seconds
    owner: str
    owner_is: Liveness

    @property
    def is_leftover(self) -> bool:
        """If we cannot see the owner, only a container that has ended or never started is left over."""
        if self.owner_is != "unknown":
            return self.owner_is == "gone"
        never_started = self.state in ("created", "initialized") and self.age > _LONGEST_START
        return never_started or self.state in ("exited", "dead")


def labels() -> dict[str, str]:
    return {PID: str(os.getpid()), STARTED: _started(os.getpid()), HOST: socket.gethostname(), PLACE: _place()}


@functools.cache
def mark_of(pid: int) -> str:
    """What no other process shares with this one: not a later one with its pid, nor one on another machine."""
    return f"{_place()}-{_started(pid)}"


def is_alive(pid: int, mark: object) -> bool:
    """On Linux. A process that has ended, and that its parent has yet to collect, does not count."""
    with contextlib.suppress(OSError):
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
        return state != b"Z" and mark == mark_of.__wrapped__(pid)
    return False


def liveness_of(pid: object, mark: object) -> Liveness:
    place, _, started = str(mark).partition("-")
    return _liveness({PID: str(pid), PLACE: place, STARTED: started})


def identify(labels: Mapping[str, str]) -> tuple[str, Liveness]:
    """The owner's name, and whether it lives."""
    return f"{labels[PID]}@{labels.get(HOST)}", _liveness(labels)


def _liveness(labels: Mapping[str, str]) -> Liveness:
    """Unknown for an owner on another machine or in another PID namespace."""
    pid = labels.get(PID, "")
    if labels.get(PLACE) != _place() or not pid.isdecimal() or not 0 < int(pid) < 1 << 31:
        return "unknown"
    if not _exists(int(pid)):
        return "gone"
    started = _started(int(pid))
    return "gone" if started and labels.get(STARTED) not in (started, "") else "alive"


def boot_id() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def _place() -> str:
    """The same for any two processes to which a pid means the same."""
    where = f"{socket.gethostname()} {boot_id() or Path.home().stat().st_ino}"
    with contextlib.suppress(OSError):
        where += os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(where.encode()).hexdigest()[:16]


def _started(pid: int) -> str:
    """Tells a process from a later one with its pid, where the system shows it."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    return ""


def _exists(pid: int) -> bool:
    if sys.platform == "win32":
        import _winapi

        try:
            _winapi.CloseHandle(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid))
        except OSError as error:
            return error.winerror != 87  # ERROR_INVALID_PARAMETER
        return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
