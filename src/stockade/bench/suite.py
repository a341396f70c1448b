"""Runs each row in a fresh process, so that none inherits another's template, spares or heap."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from stockade import home
from stockade.bench import machine
from stockade.bench.report import Report, RowResult, Verdict
from stockade.bench.rows import Row
from stockade.bench.scale import Scale


def run(rows: Sequence[Row], scale: Scale, announce: Callable[[str], object] = lambda name: None) -> Report:
    results = []
    with _scratch_folder() as scratch:
        _share_images(Path(scratch, "home", "cache"))
        for row in rows:
            announce(row.name)
            results.append(_in_fresh_process(row, scale, scratch))
    return Report(machine=machine.describe(), scale=scale, rows=results)


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """On the disk of the real STOCKADE_HOME if we can write there, since what is logged there is part of the cost."""
    real = Path(home.state_folder())
    nearest = next((folder for folder in (real, *real.parents) if os.path.isdir(folder)), None)
    with contextlib.suppress(OSError):
        return tempfile.TemporaryDirectory(prefix="stockade-bench-", dir=nearest)
    return tempfile.TemporaryDirectory(prefix="stockade-bench-")


def _share_images(cache: Path) -> None:
    images = Path(home.cache_folder(), "images")
    if images.is_dir():
        cache.mkdir(parents=True)
        (cache / "images").symlink_to(images, target_is_directory=True)


def _in_fresh_process(row: Row, scale: Scale, scratch: str) -> RowResult:
    done = subprocess.run(
        [sys.executable, "-m", f"{__package__}.worker", row.name, msgspec.json.encode(scale).decode()],
        cwd=scratch,
        env={**os.environ, "STOCKADE_HOME": os.path.join(scratch, "home")},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if done.returncode:
        last_words = done.stderr.decode(errors="replace")[-2000:].strip()
        return row.result(scale, Verdict.FAILED, f"Its process ended with status {done.returncode}. {last_words}")
    return msgspec.json.decode(done.stdout, type=RowResult)
