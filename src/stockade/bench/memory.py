"""The rows that measure memory, which they read from Linux's /proc."""

import contextlib
import dataclasses
import hashlib
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from stockade import Policy, Sandbox
from stockade.bench.report import MEGABYTE, Measurement, Scale
from stockade.bench.work import PRINT_ONE, WrongOutput, settle

_COMPARED_STARTS, _CROWD = 50, 1000
_LEFT_FREE = 1536 << 20
# Small, so that making the file leaves no freed heap in which the transfer could grow unseen.
_PIECE = 64 << 10


def memory_per_sandbox(policy: Policy, scale: Scale) -> Measurement:
    with contextlib.ExitStack() as stack:
        boxes, starts = list[Sandbox](), list[float]()
        while len(boxes) < scale.open_sandboxes and (len(boxes) < 2 or _free_memory() > _LEFT_FREE):
            began = time.perf_counter()
            boxes.append(stack.enter_context(Sandbox(policy)))
            PRINT_ONE.run_in(boxes[-1])
            starts.append((time.perf_counter() - began) * 1000)
        settle()
        jail = descendants(os.getpid())
        if len(jail) < len(boxes):
            raise WrongOutput("The sandboxes' processes are not visible from here, so their memory cannot be read.")
        measurement = share_of(jail, len(boxes))
        if any(box.status != "running" for box in boxes):
            raise WrongOutput("A sandbox ended before its memory was read.")
    compared = min(_COMPARED_STARTS, max(1, len(starts) // 2))
    first, crowded, last = (statistics.median(starts[:end][-compared:]) for end in (compared, _CROWD, len(starts)))
    note = f" The first {compared} gave their first result in {first:.1f} ms, and the last {compared} in {last:.1f} ms."
    note += f" With {_CROWD:,} open, which is what the bar judges, it took {crowded:.1f} ms." * (len(starts) > _CROWD)
    note += " The host's memory had room for no more." * (len(boxes) < scale.open_sandboxes)
    return dataclasses.replace(measurement, slowdown=crowded / first, note=measurement.note + note)


def _free_memory() -> int:
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10


def share_of(pids: list[int], sandboxes: int) -> Measurement:
    total = unreadable = 0
    for pid in pids:
        try:
            total += proportional_size(pid)
        except (PermissionError, FileNotFoundError):
            total += resident_size(pid)
            unreadable += 1
    note = f"PSS of all {len(pids)} processes, the jail and spares included, divided by {sandboxes}."
    if unreadable:
        note += f" An upper bound: {unreadable} keep their PSS from this user and count at full RSS. Root can read it."
    return Measurement(figure=total / sandboxes / MEGABYTE, unit="MB", is_upper_bound=unreadable > 0, note=note)


def host_growth(policy: Policy, scale: Scale) -> Measurement:
    size = scale.file_mebibytes << 20
    # The working folder is the run's own, on a real disk; /tmp may be held in memory.
    with tempfile.TemporaryDirectory(dir=".") as folder, Sandbox(policy) as box:
        original, copy = Path(folder, "original"), Path(folder, "copy")
        _fill(original, size)
        settle()
        with contextlib.suppress(OSError):  # if refused, an earlier peak stands, which can only count against us
            Path("/proc/self/clear_refs").write_text("5")
        before = resident_size(os.getpid())
        began = time.perf_counter()
        box.files.upload(original, "large.bin")
        uploaded = time.perf_counter()
        box.files.download("large.bin", copy)
        downloaded = time.perf_counter()
        growth = max(0, _bytes(os.getpid(), "status", b"VmHWM:") - before)
        if _digest(copy) != _digest(original):
            raise WrongOutput("The file that came out differs from the one that went in.")
    speed_in, speed_out = size / MEGABYTE / (uploaded - began), size / MEGABYTE / (downloaded - uploaded)
    note = f"Peak growth of the host's RSS. In at {speed_in:,.0f} MB/s, out at {speed_out:,.0f} MB/s, content verified."
    return Measurement(figure=growth / MEGABYTE, unit="MB", note=note)


def _fill(path: Path, size: int) -> None:
    with path.open("wb") as file:
        for _ in range(size // _PIECE):
            file.write(os.urandom(_PIECE))


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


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
