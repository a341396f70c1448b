"""`stockade doctor`."""

from typing import Annotated

import typer

from stockade.cli import exits
from stockade.cli.flags import flag


def doctor(
    backend: Annotated[str, typer.Option("--backend", metavar="NAME", help="The backend to check.")] = "auto",
    as_json: Annotated[bool, flag("--json", None, "Print the report as one JSON object.")] = False,
    fix: Annotated[
        bool, flag("--fix", None, "Show the AppArmor profile that Ubuntu needs, and install it if you agree.")
    ] = False,
    yes: Annotated[bool, flag("--yes", None, "Agree to --fix without being asked.")] = False,
) -> None:
    """Check what works on this host, and prove it on canaries.

    Exits with 1 if a sandbox cannot start or a live check fails.
    """
    with exits.reporting_failures(as_json) as printer:
        from stockade.cli.doctor import fixing
        from stockade.cli.doctor.report import examine, show

        if yes and not fix:
            raise exits.UsageError("--yes needs --fix.")
        if fix and not fixing.fix(printer, has_consent=yes):
            raise typer.Exit(exits.CHECK_FAILED)
        report = examine(backend)
        if as_json:
            printer.json(report.to_dict())
        else:
            show(report, printer)
    raise typer.Exit(0 if report.ok else exits.CHECK_FAILED)
