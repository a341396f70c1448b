"""Runs the doctor's checks in order (the host, a sandbox, then its walls and limits), and shows what they found."""

import dataclasses
import io
import shutil
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stockade import runtime
from stockade.backends import without_spares
from stockade.cli.doctor import canaries, host
from stockade.cli.doctor.host import Verdict
from stockade.cli.printing import Printer, one_line
from stockade.errors import StockadeError
from stockade.sandbox.facades import Sandbox
from stockade.sandbox.snapshot import why_not_exact

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red", "off": "dim"}
_HOLDERS = {
    "affinity": "the kernel, by pinning the sandbox to its cores",
    "broker": "Stockade's broker, which answers each fork",
    "rlimit": "the kernel, by an rlimit",
    "tmpfs": "the kernel, by the size of a tmpfs",
}
_CGROUP_FIX = "Run in a systemd user session, or set STOCKADE_CGROUP to a cgroup v2 folder that is delegated to you."


@dataclass
class Diagnosis:
    host: list[Verdict]
    sandbox: Verdict
    limits: list[Verdict] = field(default_factory=list)
    checks: list[Verdict] = field(default_factory=list)
    backends: list[Verdict] = field(default_factory=list)
    weaknesses: list[Verdict] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """The host's verdicts only explain: another backend may work where the native one cannot."""
        return all(each.status != "fail" for each in (self.sandbox, *self.checks))

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}


def examine(backend_name: str) -> Diagnosis:
    verdicts = host.verdicts()
    # Planted before any sandbox starts, or there would be nothing for it to inherit.
    with canaries.planted() as planted:
        try:
            backend = without_spares(backend_name)
            box = Sandbox(backend=backend)
        except StockadeError as error:
            failed = Verdict("sandbox", "fail", "it cannot start", str(error))
            return Diagnosis(verdicts, failed, backends=host.backend_verdicts())
        with box:
            info = box.info()
            checks = canaries.check_walls(box, planted) + canaries.check_limits(box, backend)
    if info.backend == "native":
        verdicts.append(_cgroups(set(info.limits.values())))
    verdicts.append(_exact_snapshots(info.backend))
    limits = [_limit(name, holder) for name, holder in info.limits.items()]
    limits += [Verdict(name, "ok", "Stockade, on the host") for name in ("max_output", "timeout")]
    started = Verdict("sandbox", "ok", f"starts on the {info.backend} backend")
    weaknesses = [Verdict(info.backend, "warn", each) for each in info.weaknesses]
    return Diagnosis(verdicts, started, limits, checks, host.backend_verdicts(), weaknesses)


def _exact_snapshots(backend: str) -> Verdict:
    name, instead = "exact snapshots", "Snapshots are portable: variables are pickled"
    if backend != "native":
        return Verdict(name, "off", f"they need the native backend. {instead}")
    if why := runtime.run_blocking(why_not_exact()):
        return Verdict(name, "warn", f"{why.rstrip('.')}. {instead}")
    return Verdict(name, "ok", "a kernel's memory was restored in another sandbox")


def _cgroups(holders: set[str]) -> Verdict:
    if used := sorted(each for each in holders if each.startswith("cgroup")):
        return Verdict("cgroups", "ok", ", ".join(used))
    return Verdict("cgroups", "warn", "none that Stockade may use", _CGROUP_FIX)


def _limit(name: str, holder: str) -> Verdict:
    if holder == "watchdog":
        return Verdict(
            name, "warn", "a watchdog, which samples, so a burst can overshoot", None if name == "disk" else _CGROUP_FIX
        )
    detail = f"the kernel, by {holder}" if holder.startswith("cgroup") else _HOLDERS.get(holder, holder)
    return Verdict(name, "ok", detail)


def show(report: Diagnosis, printer: Printer) -> None:
    page = io.StringIO()
    console = Console(file=page, force_terminal=printer.stdout.is_terminal, width=shutil.get_terminal_size((120, 0))[0])
    sections = {
        "Host": [*report.host, report.sandbox],
        "How its walls are weaker than the native backend's": report.weaknesses,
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
