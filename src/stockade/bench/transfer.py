"""How much the host process grows while a large file goes in and comes out."""

import hashlib
import os
import tempfile
import time
from pathlib import Path

from stockade import Policy, Sandbox
from stockade.bench import processes
from stockade.bench.report import MEGABYTE, Measurement
from stockade.bench.scale import Scale
from stockade.bench.work import WrongOutput, settle

# Small, so that making the file leaves no freed heap in which the transfer could grow unseen.
_PIECE = 64 << 10


def host_growth(policy: Policy, scale: Scale) -> Measurement:
    size = scale.file_mebibytes << 20
    # The working folder is the run's own, on a real disk; /tmp may be held in memory.
    with tempfile.TemporaryDirectory(dir=".") as folder, Sandbox(policy) as box:
        original, copy = Path(folder, "original"), Path(folder, "copy")
        _fill(original, size)
        settle()
        processes.reset_own_peak()
        before = processes.resident_size(os.getpid())
        began = time.perf_counter()
        box.files.upload(original, "large.bin")
        uploaded = time.perf_counter()
        box.files.download("large.bin", copy)
        downloaded = time.perf_counter()
        growth = max(0, processes.own_peak_size() - before)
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
