"""A cell's own syntax: repairs of what a model wrapped it in, parsing with line numbers kept, and IPython's magics."""

import ast
import contextlib
import io
import os
import re
import sys
import threading
import tokenize
import warnings
from collections.abc import Callable
from typing import Any

from stockade.analysis import rules
from stockade.analysis.report import BRIEF_WORK, UNKNOWN, Draft, Source
from stockade.analysis.rules import PYTHON, names
from stockade.shell.wrappers import SHELLS

_FENCE = re.compile(r"(`{3,}|~{3,})[ \t]*([\w+-]*)[^\n`]*")
_SHELL_FENCES = ("bash", "sh", "shell")

_FILENAME = "<stockade analysis>"
_OUR_WARNINGS = re.compile(re.escape(_FILENAME))
# Some CPython releases keep the parser's depth count in state that threads share.
_PARSER_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_PARSER_LOCK._at_fork_reinit)  # type: ignore[attr-defined]

_NOTEBOOK_SYNTAX = re.compile(r"[!%?]|>>>|In \[|\.\.\.:|^[ \t]*[,;/]|\A\s*?[ \t]", re.MULTILINE)
_ESCAPES = names("! % ? , ; /")
_MOST_ESCAPES = 500  # IPython gives up there too
_LONGEST_QUESTION = 500
_SCANNED_IN_VAIN = re.compile(r"""\s\s|\s?['"]""")  # Python 3.11 tries the rest of the line again from each of these
_FORMAT_PREFIX = re.compile(r"""(?i)(?:fr?|rf)['"]""")
_MOST_FIELD_WORK = 300_000_000  # fields times characters

_PROGRAMS = {
    **{name: name for name in names("rm rmdir mv cp cat mkdir ls pip uv conda mamba micromamba")},
    **dict.fromkeys(names("ll lf lk ldir lx"), "ls"),
}
_SHELL_ESCAPES = names("sx system !")
# These run the statement after their options. The letters are the options that take a value.
_TIMERS = {"time": "", "timeit": "nrpv", "prun": "lsTD", "debug": "b", "capture": ""}
_EXTENSION_LOADERS = names("load_ext reload_ext")
_HIDE_CODE = names("alias alias_magic macro rerun edit ed rehashx code_wrap")
_TAKE_PATHS = names("cd pushd load loadpy pycat save writefile file env set_env logstart")
_INERT_CELLS = names("html HTML javascript js latex markdown svg SVG writefile file")
_SCRIPT_OPTIONS = re.compile(r"(?<!\S)--(?:(?:out|err|proc)[ =]+\S+|bg|no-raise-error)")
_EXPANSION = re.compile(r"\{\{|\}\}|(?<!\$)\{([^{}\n]{1,500})\}|\$\$")

LINE_MAGICS = frozenset(
    {*_PROGRAMS, *_SHELL_ESCAPES, *_TIMERS, *_EXTENSION_LOADERS, *_HIDE_CODE, *_TAKE_PATHS}
    | names(
        "run sc config pastebin matplotlib pylab pwd who whos history hist reset xdel pinfo pdoc psource precision popd"
    )
) - {"capture", "file", "writefile"}


def with_plain_newlines(code: str) -> str:
    return code.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def repair_cell(code: str) -> str:
    """Drops a Markdown fence and the indent that all lines share."""
    code, language = _unfenced(code)
    code = _dedented(code)
    return f"%%bash\n{code}" if language in _SHELL_FENCES else code


def without_fence(code: str) -> str:
    """For a cell that is not Python."""
    return _unfenced(code)[0]


def _unfenced(code: str) -> tuple[str, str]:
    """With the language that its fence names."""
    code = with_plain_newlines(code)
    if code.lstrip().startswith(("```", "~~~")):
        opening, _, rest = code.strip().partition("\n")
        body, _, closing = rest.rpartition("\n")
        fence = _FENCE.fullmatch(opening)
        if fence and closing.strip().startswith(fence[1]) and not closing.strip().strip(fence[1][0]):
            return body, fence[2].lower()
    return code, ""


def _dedented(code: str) -> str:
    """Goes by the first statement, so that a string with lines at the margin does not stop it."""
    lines = code.split("\n")
    first = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    indent = first[: len(first) - len(first.lstrip(" \t"))]
    return "\n".join(line.removeprefix(indent) for line in lines) if indent else code


def parse(code: str) -> ast.Module:
    if "\0" in code:
        raise _syntax_error("it holds a NUL byte", 1 + code.count("\n", 0, code.index("\0")))
    if sys.version_info < (3, 12) and code.count("{") * len(code) > _MOST_FIELD_WORK and _FORMAT_PREFIX.search(code):
        _check_fields(code)
    with _PARSER_LOCK:
        # `catch_warnings` is not thread-safe; this filter stays, but matches only what is parsed here.
        if not warnings.filters or warnings.filters[0][3] != _OUR_WARNINGS:
            warnings.filterwarnings("ignore", module=_OUR_WARNINGS.pattern)
        try:
            return ast.parse(code, _FILENAME)
        except ValueError:
            raise _syntax_error("it is not valid Unicode", 1) from None


def _check_fields(code: str) -> None:
    """For each field of an f-string, Python 3.11's parser goes over the string again, and all of it holds the GIL."""
    work = code.count("{") * len(code)  # each brace counts in full until its token is known
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for kind, text, *_ in tokenize.generate_tokens(io.StringIO(code).readline):
            if kind == tokenize.ERRORTOKEN:
                break
            work -= text.count("{") * (len(code) - (len(text) if _FORMAT_PREFIX.match(text) else 0))
    if work > _MOST_FIELD_WORK:
        raise _syntax_error("its f-strings are too large; split it, or use a template in a file", 1)


def parse_notebook(code: str, draft: Draft) -> ast.Module:
    """Plain Python is taken as it is, as in the kernel."""
    try:
        return parse(code)
    except SyntaxError:
        if "\0" in code or not _NOTEBOOK_SYNTAX.search(code):
            raise
    return parse(_as_python(code, draft))


def _syntax_error(message: str, line: int) -> SyntaxError:
    return SyntaxError(message, (_FILENAME, line, 0, ""))


def _as_python(code: str, draft: Draft) -> str:
    draft.spend(BRIEF_WORK)  # IPython may have to be loaded
    from IPython.core.inputtransformer2 import TransformerManager

    manager: Any = TransformerManager()  # type: ignore[no-untyped-call, unused-ignore]
    lines = (code if code.endswith("\n") else code + "\n").splitlines(keepends=True)
    start = next((index for index, line in enumerate(lines) if line.strip()), 0)
    margin, lines = "\n" * "".join(lines[:start]).count("\n"), lines[start:]
    for transform in manager.cleanup_transforms + manager.line_transforms:
        lines = transform(lines)
    if lines and not lines[0].endswith("\n"):
        raise _syntax_error("its first line holds an unusual line separator", 1)
    # IPython tokenizes all that it is given again for each escape, so it gets one statement at a time.
    start = escapes = 0
    while start < len(lines):
        statement = _statement_at(lines, start, draft)
        has_changed, changed = manager.do_one_token_transform(statement)
        if not has_changed:
            start += len(statement)
            continue
        if (escapes := escapes + 1) >= _MOST_ESCAPES:
            raise _syntax_error("it has too many `!` and `%` lines; split it, or use %%bash", 1)
        draft.spend(sum(map(len, statement)) + 50)
        # A continued escape became one line.
        lines[start : start + len(statement)] = changed + ["\n"] * (len(statement) - len(changed))
    return margin + "".join(lines)


def _statement_at(lines: list[str], start: int, draft: Draft) -> list[str]:
    """What follows an escape is not Python, so there a backslash continues the line, but no bracket or quote does."""
    taken: list[str] = []
    seen, depth, is_escape = ["="], 0, False  # an escape opens a statement, or follows `=`

    def take_line() -> str:
        if start + len(taken) == len(lines) or (is_escape and not taken[-1].endswith("\\\n")):
            return ""
        taken.append(lines[start + len(taken)])
        return taken[-1]

    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):
        for token in tokenize.generate_tokens(take_line):
            if token.type == tokenize.NEWLINE or (token.type == tokenize.NL and not depth):
                break
            if token.type == tokenize.ERRORTOKEN and _SCANNED_IN_VAIN.match(token.line, token.start[1]):
                draft.spend(len(token.line) // 3)
            elif token.type == tokenize.OP:
                depth = max(0, depth + (token.string in "([{") - (token.string in ")]}"))
            if token.string.strip():
                is_escape |= not depth and seen[-1] == "=" and token.string in _ESCAPES
                seen.append(token.string)
    while is_escape and take_line():
        pass
    # IPython's search for the name before a `?` is quadratic.
    if "?" in seen[-2:] and sum(map(len, taken)) > _LONGEST_QUESTION:
        raise _syntax_error("it has a very long word or line before a `?`", start + 1)
    return taken


class Magics:
    """Works out what magics and shell escapes run."""

    def __init__(self, source: Source, read_expression: Callable[[str, int], bool]) -> None:
        """`read_expression` analyses Python in the cell's scope, and says whether it was valid."""
        self._source = source
        self._read_expression = read_expression

    def shell_escape(self, line: int, command: str, last_line: int | None = None) -> None:
        expanded = self._expanded(line, command)
        inner = self._source.embed(expanded, "shell", line, last_line or line)
        # Anywhere else `$x` is an argument, whether IPython or the shell fills it in.
        inner.is_certain = not re.search(r"(?:^|[;&|(])[ \t]*[\"']?\$\w", expanded)

    def line_magic(self, line: int, name: str, arguments: str) -> None:
        if name in _TIMERS:
            self._embed_statement(line, name, arguments)
        elif name in _PROGRAMS:
            self.shell_escape(line, f"{_PROGRAMS[name]} {arguments}".rstrip())
        elif name in _SHELL_ESCAPES:
            self.shell_escape(line, arguments)
        elif name == "sc":
            self.shell_escape(line, arguments.partition("=")[2])
        else:
            self._check_arguments(line, name, self._expanded(line, arguments))

    def cell_magic(self, line: int, name: str, arguments: str, body: str) -> None:
        if name in _TIMERS:
            if name != "capture":
                self._embed_statement(line, name, arguments)
            self._source.embed(body, "cell", line + 1)
        elif name in _SHELL_ESCAPES:
            self.shell_escape(line + 1, body, line + 1 + body.count("\n"))
        elif name in _INERT_CELLS:
            self._check_arguments(line, name, self._expanded(line, arguments))
        elif name == "script" or name in SHELLS or PYTHON.fullmatch(name):
            command = _SCRIPT_OPTIONS.sub("", self._expanded(line, arguments)).strip()
            self._script(line, command if name == "script" else f"{name} {command}".strip(), body)
        else:
            self._source.flag(line, rules.OTHER_LANGUAGE, f"%%{name}")

    def _script(self, line: int, command: str, body: str) -> None:
        program, *options = command.split() or [""]
        name = program.rpartition("/")[2]
        reads_the_body = options[:1] == ["-s"] or all(re.fullmatch("-[abd-ln-zA-Z]*", each) for each in options)
        if name in SHELLS and reads_the_body:
            self._source.embed(body, "shell", line + 1)
        elif PYTHON.fullmatch(name) and reads_the_body:
            self._source.draft.commands.append((self._source.outer_line(line), [program, *options]))
            self._source.embed(body, "script", line + 1).is_spawned = True
        else:
            self._source.embed(command, "shell", line, line)
            if name not in ("true", "false", "cat", "echo"):  # the usual ways to switch a cell off
                self._source.flag(line, rules.OTHER_LANGUAGE, f"%%script {name}")

    def _embed_statement(self, line: int, name: str, arguments: str) -> None:
        valued = rf"-[a-z]*?[{_TIMERS[name]}] *\S+|" if _TIMERS[name] else ""
        options = re.match(rf"\s*(?:(?:{valued}--?[a-zA-Z][\w-]*)(?:\s+|$))*", arguments)
        if statement := arguments[options.end() if options else 0 :]:
            self._source.embed(statement, "cell", line, line)

    def _check_arguments(self, line: int, name: str, arguments: str) -> None:
        source = self._source
        if UNKNOWN in name or (name in _HIDE_CODE and arguments):
            source.flag(line, rules.HIDDEN_CODE, f"%{name}")
        elif name == "run" and arguments:
            source.flag(line, rules.SCRIPT_FILE, arguments)
        elif name in _EXTENSION_LOADERS and re.fullmatch(r"\w[\w.]*", arguments.strip()):
            source.add_import(line, arguments.strip())
        elif name in _EXTENSION_LOADERS and arguments:
            source.flag(line, rules.IMPORTS, f"%{name}")
        elif name == "pastebin" or (name in ("load", "loadpy") and rules.is_url(arguments)):
            source.flag(line, rules.CONNECTS, f"%{name}")
        for word in arguments.split() if name in _TAKE_PATHS else ():
            if rules.is_sensitive(word.strip("'\""), source.draft.project):
                source.flag(line, rules.SENSITIVE, word)

    def _expanded(self, line: int, text: str) -> str:
        """IPython evaluates `{expression}` before the shell sees the text."""

        def replacement(match: re.Match[str]) -> str:
            if match[1]:
                is_python = any(self._read_expression(each, line) for each in (match[1], match[1].rpartition(":")[0]))
                return UNKNOWN if is_python else match[0]
            return match[0][0]  # a doubled character stands for itself

        return _EXPANSION.sub(replacement, text)
