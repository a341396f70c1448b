"""Runs the rows and shows their table. Each gets a fresh process, so none inherits a fork server, spares or a heap."""

import contextlib
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stockade import __version__, home
from stockade.batch.running import usable_cores
from stockade.bench.report import FULL, BenchReport, Machine, Measurement, PeerFigure, RowResult, Scale, Verdict
from stockade.bench.rows import Row
from stockade.policy.values import format_size

_COLOURS = {Verdict.MET: "green", Verdict.MISSED: "red", Verdict.FAILED: "red"}


def run(rows: Sequence[Row], scale: Scale) -> BenchReport:
    results, console = [], Console(stderr=True, highlight=False)
    with _scratch_folder() as scratch:
        _share_images(Path(scratch, "home", "cache"))
        for row in rows:
            if console.is_terminal:  # a plain line: a spinner would take processor time from what is measured
                console.print(f"Measuring {row.name}...", style="dim")
            results.append(_in_fresh_process(row, scale, scratch))
    return BenchReport(machine=_this_machine(), scale=scale, rows=results)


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
        [sys.executable, "-m", "stockade.bench.rows", row.name, msgspec.json.encode(scale).decode()],
        cwd=scratch,
        env={**os.environ, "STOCKADE_HOME": os.path.join(scratch, "home")},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if done.returncode:
        stderr = done.stderr.decode(errors="replace")[-2000:].strip()
        return row.result(scale, Verdict.FAILED, f"Its process ended with status {done.returncode}. {stderr}")
    return msgspec.json.decode(done.stdout, type=RowResult)


def _this_machine() -> Machine:
    return Machine(
        processor=_processor(),
        cores=usable_cores(),
        memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None,
        system=f"{platform.system()} {platform.release()}",
        python=platform.python_version(),
        stockade=__version__,
        is_root=hasattr(os, "geteuid") and os.geteuid() == 0,
    )


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def show(report: BenchReport) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    table = Table("Row", "Work", box=None, pad_edge=False)
    for heading in ("Median", "p99", "CPU", "Ratio", "Bar"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Result", no_wrap=True)
    for row in report.rows:
        verdict = Text(row.verdict, _COLOURS.get(row.verdict, "yellow"))
        if not (measured := row.measurement):
            table.add_row(row.name, row.work, "", "", "", "", row.bar, verdict)
            continue
        table.add_row(row.name, row.work, *_figures(measured, measured), "", row.bar, verdict)
        for peer in measured.peers:
            table.add_row("", f"  {peer.name}", *_figures(peer, measured), _ratio(peer.ratio), style="dim")
    console.print(table)
    console.print()
    for line in (*_notes(report), *_setting(report)):
        console.print(line, soft_wrap=True)


def _figures(of: Measurement | PeerFigure, row: Measurement) -> list[str]:
    shown = ["" if each is None else f"{_rounded(each)} {row.unit}" for each in (of.figure, of.p99, of.cpu)]
    return [f"<= {shown[0]}", *shown[1:]] if row.is_upper_bound else shown


def _ratio(ratio: float) -> str:
    return f"{_rounded(ratio)}x" if ratio >= 0.5 else f"1/{_rounded(1 / ratio)}x"


def _notes(report: BenchReport) -> Iterator[str]:
    starts = [f"{row.template_start_ms:,.0f} ms ({row.name})" for row in report.rows if row.template_start_ms]
    if starts:
        yield f"Fork server start or first start, once per process and not in the rows: {', '.join(starts)}."
    if any(row.measurement and row.measurement.peers for row in report.rows):
        yield (
            f"Times are medians of {report.scale.rounds} batches, interleaved with the peers. "
            "Ours include teardown and refilling the spares, unless a note says otherwise. p99 is of single calls, "
            "and CPU is the whole host's for each call, so it needs a quiet one. Ratio is how much faster we are."
        )
    for row in report.rows:
        if note := row.measurement.note if row.measurement else row.problem:
            yield f"{row.name}: {note}"
    if report.scale != FULL:
        yield "This was a short run. The bars are set for a full one, in which fixed costs are shared more widely."


def _setting(report: BenchReport) -> Iterator[str]:
    machine = report.machine
    memory = f", {format_size(machine.memory)}" if machine.memory else ""
    yield (
        f"Machine: {machine.processor}, {machine.cores} cores{memory}; {machine.system}; Python {machine.python}; "
        f"Stockade {machine.stockade}, as {'root' if machine.is_root else 'a plain user'}."
    )
    if limits := next((row.limits for row in report.rows if row.limits), None):
        yield f"Default limits, held by: {', '.join(f'{name} ({holder})' for name, holder in limits.items())}."


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.1f}" if number >= 10 else f"{number:.2f}"
