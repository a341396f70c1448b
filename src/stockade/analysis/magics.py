"""What IPython's magics and shell escapes run."""

import re
from collections.abc import Callable

from stockade.analysis import paths, risks
from stockade.analysis.report import UNKNOWN, Source
from stockade.analysis.risks import names
from stockade.analysis.shell_rules import PYTHON
from stockade.shell.wrappers import SHELLS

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


class Magics:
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
            self._source.flag(line, risks.OTHER_LANGUAGE, f"%%{name}")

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
                self._source.flag(line, risks.OTHER_LANGUAGE, f"%%script {name}")

    def _embed_statement(self, line: int, name: str, arguments: str) -> None:
        valued = rf"-[a-z]*?[{_TIMERS[name]}] *\S+|" if _TIMERS[name] else ""
        options = re.match(rf"\s*(?:(?:{valued}--?[a-zA-Z][\w-]*)(?:\s+|$))*", arguments)
        if statement := arguments[options.end() if options else 0 :]:
            self._source.embed(statement, "cell", line, line)

    def _check_arguments(self, line: int, name: str, arguments: str) -> None:
        source = self._source
        if UNKNOWN in name or (name in _HIDE_CODE and arguments):
            source.flag(line, risks.HIDDEN_CODE, f"%{name}")
        elif name == "run" and arguments:
            source.flag(line, risks.SCRIPT_FILE, arguments)
        elif name in _EXTENSION_LOADERS and re.fullmatch(r"\w[\w.]*", arguments.strip()):
            source.add_import(line, arguments.strip())
        elif name in _EXTENSION_LOADERS and arguments:
            source.flag(line, risks.IMPORTS, f"%{name}")
        elif name == "pastebin" or (name in ("load", "loadpy") and paths.is_url(arguments)):
            source.flag(line, risks.CONNECTS, f"%{name}")
        for word in arguments.split() if name in _TAKE_PATHS else ():
            if paths.is_sensitive(word.strip("'\"")):
                source.flag(line, risks.SENSITIVE, word)

    def _expanded(self, line: int, text: str) -> str:
        """IPython evaluates `{expression}` before the shell sees the text."""

        def replacement(match: re.Match[str]) -> str:
            if match[1]:
                is_python = any(self._read_expression(each, line) for each in (match[1], match[1].rpartition(":")[0]))
                return UNKNOWN if is_python else match[0]
            return match[0][0]  # a doubled character stands for itself

        return _EXPANSION.sub(replacement, text)
