"""`stockade bench`."""

from typing import Annotated

import typer


def bench(
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Measure only this row: chart, chart-first, start, pandas, pandas-spare, cell, "
            "density, transfer, import, help, run, exec, "
            "human-eval, project-open, project-changes, project-tests, upload, download, port, "
            "secret-request, secret-body, function, "
            "child-floats, child-strings, rollback-floats, rollback-strings, resume-floats, resume-strings, "
            "snapshot-floats, snapshot-strings, children-floats, children-strings, paused, "
            "service, service-crowd, service-fork, service-resume, service-paused, "
            "desktop-start, desktop-action, docker-spare, docker-cell, "
            "gvisor-cell, qemu-snapshot, kubernetes-spare, native-cold, landlock-cold, docker-cold, podman-cold, "
            "landlock-start, gvisor-cold or qemu-cold. Repeatable.",
        ),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Do less work, for rougher figures.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure speed and memory on this machine, beside a bare Python subprocess and each peer that is installed.

    Exits with 1 if a row fails to run or gives wrong output. A missed bar is only reported.
    """
    from stockade.bench import rows, suite
    from stockade.bench.report import FULL, QUICK, Verdict
    from stockade.policy.values import suggestion

    for name in only or ():
        if name not in rows.ROWS:
            raise typer.BadParameter(f"There is no row {name!r}. {suggestion(name, rows.ROWS)}", param_hint="--only")
    chosen = [row for name, row in rows.ROWS.items() if not only or name in only]
    report = suite.run(chosen, QUICK if quick else FULL)
    if as_json:
        typer.echo(report.to_json())
    else:
        suite.show(report)
    if any(row.verdict == Verdict.FAILED for row in report.rows):
        raise typer.Exit(1)
