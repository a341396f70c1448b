"""`stockade check`."""

import ast
import re
import warnings
from importlib.util import decode_source
from typing import TYPE_CHECKING, Annotated, cast, get_args

import typer

from stockade.cli import exits
from stockade.cli.flags import flag, read_source
from stockade.cli.printing import one_line

if TYPE_CHECKING:
    from stockade.results import Finding

_SHELL_SHEBANG = re.compile(rb"#!.*\b(ba|da|k|z)?sh\b")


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
        findings = _findings_in(file, language)
        name = "<stdin>" if file == "-" else file
        if as_json:
            printer.json([vars(finding) for finding in findings])
        elif not findings:
            printer.notice(f"No findings in {name}.")
        else:
            for each in findings:
                line = f"{name}:{each.line}: {each.severity}: {each.message} [{each.rule}]"
                printer.stdout.write_line(one_line(line))
    raise typer.Exit(exits.CHECK_FAILED if any(finding.is_flagged for finding in findings) else 0)


def _findings_in(name: str, language: str | None) -> list["Finding"]:
    """Decodes the file as its interpreter would."""
    from stockade.analysis import analyze
    from stockade.gate.actions import Language
    from stockade.results import Finding, Severity

    if language not in (None, *get_args(Language)):
        raise exits.UsageError(f"--language {language}: expected one of {', '.join(get_args(Language))}.")
    if name.lower().endswith(".ipynb"):  # it would pass for one harmless Python dict
        raise exits.UsageError(f"{name} is a notebook's JSON. Export its code first: jupyter nbconvert --to script.")
    source = read_source(name)
    if language == "shell" or (language is None and _is_shell(name, source)):
        return analyze(source.decode("utf-8-sig", "replace"), language="shell")
    try:
        code = decode_source(source)
    except (SyntaxError, ValueError, LookupError):
        return [Finding(1, "unreadable", Severity.MEDIUM, "is not text in UTF-8, or in the encoding that it declares")]
    return analyze(code, language=cast(Language, language or ("script" if _is_plain_python(code) else "cell")))


def _is_shell(name: str, source: bytes) -> bool:
    name = name.lower()
    return name.endswith((".sh", ".bash")) or (not name.endswith(".py") and bool(_SHELL_SHEBANG.match(source)))


def _is_plain_python(code: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
