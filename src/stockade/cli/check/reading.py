"""Decodes a file as its interpreter would, and tells which interpreter that is."""

import ast
import re
import warnings
from importlib.util import decode_source
from typing import cast, get_args

from stockade.analysis import analyze
from stockade.cli.exits import UsageError
from stockade.cli.source import read_source
from stockade.gate.actions import Language
from stockade.results import Finding, Severity

_SHELL_SHEBANG = re.compile(rb"#!.*\b(ba|da|k|z)?sh\b")


def findings_in(name: str, language: str | None) -> list[Finding]:
    if language not in (None, *get_args(Language)):
        raise UsageError(f"--language {language}: expected one of {', '.join(get_args(Language))}.")
    if name.lower().endswith(".ipynb"):  # it would pass for one harmless Python dict
        raise UsageError(f"{name} is a notebook's JSON. Export its code first: jupyter nbconvert --to script.")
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
