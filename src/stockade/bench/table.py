"""Shows a report to a person."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stockade.bench.report import Machine, Measurement, PeerFigure, Report, Verdict
from stockade.bench.scale import FULL
from stockade.policy.values import format_size

_COLOURS = {Verdict.MET: "green", Verdict.MISSED: "red", Verdict.FAILED: "red"}


def announce(name: str) -> None:
    """A plain line, on a terminal only: a spinner would take processor time from what is measured."""
    console = Console(stderr=True, highlight=False)
    if console.is_terminal:
        console.print(f"Measuring {name}...", style="dim")


def show(report: Report) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    table = Table("Row", "Work", box=None, pad_edge=False)
    for heading in ("Median", "p99", "CPU", "Ratio", "Bar"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Result", no_wrap=True)
    for row in report.rows:
        verdict = Text(row.verdict, _COLOURS.get(row.verdict, "yellow"))
        measured = row.measurement
        table.add_row(
            row.name, row.work, *(_figures(measured, measured) if measured else [""] * 3), "", row.bar, verdict
        )
        for peer in measured.peers if measured else ():
            assert measured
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


def _notes(report: Report) -> Iterator[str]:
    timed = [row for row in report.rows if row.measurement and row.measurement.peers]
    starts = [f"{row.template_start_ms:,.0f} ms ({row.name})" for row in report.rows if row.template_start_ms]
    if starts:
        yield f"Template start or first start, once per process and not in the rows: {', '.join(starts)}."
    if timed:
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


def _setting(report: Report) -> Iterator[str]:
    yield f"Machine: {_described(report.machine)}."
    if limits := next((row.limits for row in report.rows if row.limits), None):
        yield f"Default limits, held by: {', '.join(f'{name} ({holder})' for name, holder in limits.items())}."


def _described(machine: Machine) -> str:
    memory = f", {format_size(machine.memory)}" if machine.memory else ""
    return (
        f"{machine.processor}, {machine.cores} cores{memory}; {machine.system}; Python {machine.python}; "
        f"Stockade {machine.stockade}, as {'root' if machine.is_root else 'a plain user'}"
    )


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.1f}" if number >= 10 else f"{number:.2f}"
