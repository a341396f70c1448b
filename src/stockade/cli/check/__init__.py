"""`stockade check`."""

from typing import Annotated

import typer

from stockade.cli import exits
from stockade.cli.flags import flag
from stockade.cli.terminal import one_line


def check(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Python or a shell script; - reads stdin.")],
    language: Annotated[
        str | None, flag("--language", "NAME", "script, cell or shell (chosen from the file's name and content).")
    ] = None,
    as_json: Annotated[bool, flag("--json", None, "Print the findings as a JSON list.")] = False,
) -> None:
    """Show what analysis finds in a file, without running it.

    Exits with 1 if anything is flagged, which a finding of low severity is not.
    """
    with exits.reporting_failures(as_json) as printer:
        from stockade.cli.check.reading import findings_in

        findings = findings_in(file, language)
        name = "<stdin>" if file == "-" else file
        if as_json:
            printer.json([vars(finding) for finding in findings])
        elif not findings:
            printer.notice(f"No findings in {name}.")
        else:
            for each in findings:
                printer.stdout.write_line(
                    one_line(f"{name}:{each.line}: {each.severity}: {each.message} [{each.rule}]")
                )
    raise typer.Exit(exits.CHECK_FAILED if any(finding.is_flagged for finding in findings) else 0)
