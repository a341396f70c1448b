"""What the doctor found, and how it is shown."""

import dataclasses
import io
import shutil
from dataclasses import dataclass, field
from typing import Any, Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stockade.cli.printing import Printer
from stockade.cli.terminal import one_line

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red", "off": "dim"}


@dataclass(frozen=True)
class Verdict:
    name: str
    status: Literal["ok", "warn", "fail", "off"]
    detail: str
    fix: str | None = None


@dataclass
class Report:
    host: list[Verdict]
    sandbox: Verdict
    limits: list[Verdict] = field(default_factory=list)
    checks: list[Verdict] = field(default_factory=list)
    backends: list[Verdict] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """The host's verdicts only explain: another backend may work where the native one cannot."""
        return all(each.status != "fail" for each in (self.sandbox, *self.checks))

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}


def show(report: Report, printer: Printer) -> None:
    page = io.StringIO()
    console = Console(file=page, force_terminal=printer.stdout.is_terminal, width=shutil.get_terminal_size((120, 0))[0])
    sections = {
        "Host": [*report.host, report.sandbox],
        "What holds each limit": report.limits,
        "Live checks, each with a control": report.checks,
        "Other backends (prove one with --backend NAME)": report.backends,
    }
    fixes: dict[str, list[str]] = {}
    for title, verdicts in sections.items():
        if verdicts:
            console.print(Text(title, "bold"), _table(verdicts), "")
        for verdict in verdicts:
            if verdict.fix:
                fixes.setdefault(verdict.fix, []).append(verdict.name)
    for fix, names in fixes.items():
        console.print(Text(f"To fix {', '.join(names)}", "bold"))
        console.print(Text(f"  {one_line(fix)}\n"), soft_wrap=True)  # a command must stay on one line to be copied
    if report.ok:
        console.print(Text("Stockade works on this host.", "bold green"))
    elif report.sandbox.status == "fail":
        console.print(Text("A sandbox cannot start on this host.", "bold red"))
    else:
        console.print(Text("A live check failed. Do not run untrusted code here until it passes.", "bold red"))
    printer.stdout.write_line("\n".join(line.rstrip() for line in page.getvalue().splitlines()))


def _table(verdicts: list[Verdict]) -> Table:
    table = Table(box=None, show_header=False)
    table.add_column(min_width=4)
    table.add_column(min_width=15)
    table.add_column(overflow="fold")
    for each in verdicts:
        table.add_row(Text(each.status, _COLOURS[each.status]), Text(each.name), Text(one_line(each.detail)))
    return table
