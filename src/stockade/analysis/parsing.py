"""Parses Python without warnings, and turns notebook syntax into Python with its line numbers kept."""

import ast
import os
import re
import threading
import warnings
from typing import Any

_FILENAME = "<stockade analysis>"
_OUR_WARNINGS = re.compile(re.escape(_FILENAME))
# Some CPython releases keep the parser's depth count in state that threads share.
_PARSER_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_PARSER_LOCK._at_fork_reinit)  # type: ignore[attr-defined]

_NOTEBOOK_SYNTAX = re.compile(r"[!%?]|>>>|In \[|\.\.\.:|^[ \t]*[,;/]|\A\s*?[ \t]", re.MULTILINE)
# IPython tokenizes the whole cell again for each escape.
_MOST_CHARACTERS_TOKENIZED = 1_000_000
_TOO_MANY_ESCAPES = "it has too many `!` and `%` lines for its size; split it, or use %%bash"


def parse(code: str) -> ast.Module:
    if "\0" in code:
        raise syntax_error("it holds a NUL byte", 1 + code.count("\n", 0, code.index("\0")))
    with _PARSER_LOCK:
        # `catch_warnings` is not thread-safe; this filter stays, but matches only what is parsed here.
        if not warnings.filters or warnings.filters[0][3] != _OUR_WARNINGS:
            warnings.filterwarnings("ignore", module=_OUR_WARNINGS.pattern)
        try:
            return ast.parse(code, _FILENAME)
        except ValueError:
            raise syntax_error("it is not valid Unicode", 1) from None


def parse_notebook(code: str) -> ast.Module:
    """Plain Python is taken as it is, as in the kernel."""
    try:
        return parse(code)
    except SyntaxError:
        if "\0" in code or not _NOTEBOOK_SYNTAX.search(code):
            raise
    return parse(_as_python(code))


def syntax_error(message: str, line: int) -> SyntaxError:
    return SyntaxError(message, (_FILENAME, line, 0, ""))


def _as_python(code: str) -> str:
    from IPython.core.inputtransformer2 import TransformerManager

    manager: Any = TransformerManager()  # type: ignore[no-untyped-call, unused-ignore]
    lines = (code if code.endswith("\n") else code + "\n").splitlines(keepends=True)
    start = next((index for index, line in enumerate(lines) if line.strip()), 0)
    margin, lines = "\n" * "".join(lines[:start]).count("\n"), lines[start:]
    for transform in manager.cleanup_transforms + manager.line_transforms:
        lines = transform(lines)
    if lines and not lines[0].endswith("\n"):
        raise syntax_error("its first line holds an unusual line separator", 1)
    # IPython's search for the name before a `?` is quadratic in the length of a word.
    if any(line.rstrip().endswith("?") for line in lines) and re.search(r"(?<![\w.*\[\]-])[\w.*\[\]-]{500}", code):
        raise syntax_error("it has a very long word beside a `?`", 1)
    passes = _MOST_CHARACTERS_TOKENIZED // len(code)
    if sum(line.startswith(("!", "%")) for line in lines) >= passes:
        raise syntax_error(_TOO_MANY_ESCAPES, 1)
    for _ in range(passes):
        has_changed, changed = manager.do_one_token_transform(lines)
        if not has_changed:
            return margin + "".join(lines)
        if lost := len(lines) - len(changed):  # a continued escape became one line
            index = next(index for index, line in enumerate(changed) if line != lines[index])
            changed[index + 1 : index + 1] = ["\n"] * lost
        lines = changed
    raise syntax_error(_TOO_MANY_ESCAPES, 1)
