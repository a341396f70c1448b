"""Reads processes and their memory from Linux's /proc."""

import contextlib
import os
from collections import defaultdict
from pathlib import Path


def descendants(ancestor: int) -> list[int]:
    children = defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            # The name before the last parenthesis may hold anything.
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(pid))
    found = list(children[ancestor])
    for child in found:
        found += children[child]
    return found


def proportional_size(pid: int) -> int:
    """PSS. Raises PermissionError for a process that we may not inspect."""
    return _bytes(pid, "smaps_rollup", b"Pss:")


def resident_size(pid: int) -> int:
    """RSS, which anyone may read. It counts shared pages in full, so it is never below PSS."""
    return _bytes(pid, "status", b"VmRSS:")


def host_cpu_time() -> float | None:
    """Seconds that all the cores have worked. Only this takes in daemons, and the kernel's own clean-up threads."""
    with contextlib.suppress(OSError), open("/proc/stat") as file:
        user, nice, system, _, _, irq, softirq = map(int, file.readline().split()[1:8])
        return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
    return None


def own_peak_size() -> int:
    return _bytes(os.getpid(), "status", b"VmHWM:")


def reset_own_peak() -> None:
    """Where this is refused an earlier peak stands, which can only count against us."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _bytes(pid: int, file: str, label: bytes) -> int:
    """Zero for a process that has ended."""
    try:
        lines = Path(f"/proc/{pid}/{file}").read_bytes().splitlines()
    except ProcessLookupError:
        return 0
    except FileNotFoundError:
        if os.path.exists(f"/proc/{pid}"):
            raise
        return 0
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(label)), 0)
