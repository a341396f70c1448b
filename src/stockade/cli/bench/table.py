"""Shows a report to a person."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stockade.cli.bench.report import Machine, Report, RowResult, Verdict
from stockade.cli.bench.scale import FULL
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
    for heading in ("Stockade", "Peer", "Ratio", "Bar"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Result", no_wrap=True)
    for row in report.rows:
        verdict = Text(row.verdict, _COLOURS.get(row.verdict, "yellow"))
        table.add_row(row.name, row.work, *_figures(row), row.bar, verdict)
    console.print(table)
    console.print()
    for line in (*_notes(report), *_setting(report)):
        console.print(line, soft_wrap=True)


def _figures(row: RowResult) -> tuple[str, str, str]:
    if row.measurement is None:
        return "", "", ""
    unit, peers = row.measurement.unit, row.measurement.peers
    return (
        f"{'<= ' if row.measurement.is_upper_bound else ''}{_rounded(row.measurement.figure)} {unit}",
        "\n".join(f"{_rounded(peer.figure)} {unit}" for peer in peers),
        "\n".join(f"{_rounded(peer.ratio)}x" for peer in peers),
    )


def _notes(report: Report) -> Iterator[str]:
    timed = [row for row in report.rows if row.measurement and row.measurement.peers]
    starts = [f"{row.template_start_ms:,.0f} ms ({row.name})" for row in report.rows if row.template_start_ms]
    if starts:
        yield f"Template start or first start, once per process and not in the rows: {', '.join(starts)}."
    if timed:
        peers = dict.fromkeys(peer.name for row in timed if row.measurement for peer in row.measurement.peers)
        yield (
            f"Times are medians of {report.scale.rounds} batches, interleaved with the peer ({', '.join(peers)}). "
            "Ours include teardown and refilling the spares, unless a note says otherwise."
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
