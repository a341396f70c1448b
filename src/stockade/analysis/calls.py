"""Calls whose arguments matter: what they run or import, and what they give back."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from stockade.analysis import paths, risks
from stockade.analysis import python_rules as rules
from stockade.analysis.magics import Magics
from stockade.analysis.report import UNKNOWN, Source
from stockade.analysis.values import ANYTHING, Value, concatenated, imported, named

_FORMAT_FIELD = re.compile(r"\{[^{}]*\}")
_LONGEST_WORKED_TEXT = 500
_MODULE_NAME = re.compile(r"\w[\w.]{0,200}")


@dataclass(slots=True)
class Call:
    line: int
    last_line: int
    arguments: list[Value]
    keywords: dict[str, Value]

    def argument(self, position: int, *keywords: str) -> Value:
        if position < len(self.arguments):
            return self.arguments[position]
        return next((self.keywords[each] for each in keywords if each in self.keywords), ANYTHING)


def check_import(source: Source, line: int, name: str) -> None:
    source.add_import(line, name)
    parts = name.split(".")
    for module in (parts[0], ".".join(parts[:2])):
        if risk := rules.MODULES.get(module):
            source.flag(line, risk, module)


def check_call(source: Source, magics: Magics, function: str, call: Call) -> Value:
    """Gives the call's result."""
    first = call.argument(0, "args", "cmd", "command", "name", "magic_name")
    if function in rules.IMPORTERS:
        return _imported_module(source, function, first, call)
    if function in rules.MODE_SETTERS:
        mode = call.argument(rules.MODE_SETTERS[function], "mode").number
        is_harmless = mode is not None and not mode & rules.RISKY_MODE_BITS
        source.flag(call.line, risks.CHANGES_ACCESS.as_note() if is_harmless else risks.CHANGES_ACCESS, "chmod")
    elif function in rules.SHELL_ESCAPES:
        magics.shell_escape(call.line, first.text)
    elif function in rules.MAGIC_RUNNERS:
        _check_magic(magics, function, first, call)
    elif function in rules.CELL_RUNNERS or function in rules.EVALUATORS:
        if first.is_literal:
            source.embed(first.text.lstrip(" \t"), "cell", call.line, call.last_line)
        elif function in rules.CELL_RUNNERS:
            source.flag(call.line, risks.EVALUATES, display_name(function))
    elif command := _command(function, first, call):
        inner = source.embed(command, "shell", call.line, call.last_line)
        inner.is_certain = not any(each.may_have_changed for each in (first, *call.arguments))
    return _result(function, first, call)


def check_method(source: Source, receiver: Value, method: str, call: Call) -> Value | None:
    """For what goes by the last name alone. Gives the result if it is known."""
    if method.startswith(rules.URL_READER_PREFIXES):
        if any(paths.is_url(each.text) for each in (*call.arguments[:1], *call.keywords.values())):
            source.flag(call.line, risks.CONNECTS, method)
    elif receiver.text == UNKNOWN or len(receiver.text) > _LONGEST_WORKED_TEXT:
        return None
    elif method == "format":
        return Value(text=_FORMAT_FIELD.sub(lambda field: field[0] if field[0] == "{...}" else UNKNOWN, receiver.text))
    elif method == "split" and not call.arguments:
        return _split(receiver.text, str.split)
    elif method == "join" and receiver.is_literal and (parts := call.argument(0)).items and not parts.may_have_changed:
        return Value(text=concatenated((each.text for each in parts.items), receiver.text))
    elif method == "joinpath":
        return Value((rules.PATH,), concatenated((each.text for each in (receiver, *call.arguments)), "/"))
    return None


def display_name(name: str) -> str:
    return name.removeprefix("builtins.").removeprefix("IPython.")


def _imported_module(source: Source, function: str, name: Value, call: Call) -> Value:
    if not _MODULE_NAME.fullmatch(name.text):
        source.flag(call.line, risks.IMPORTS, display_name(function))
        return ANYTHING
    root = name.text.partition(".")[0]
    check_import(source, call.line, name.text)
    is_powerful = root in rules.POWERFUL_MODULES or name.text in rules.POWERFUL_MODULES
    source.flag(call.line, risks.IMPORTS if is_powerful else risks.IMPORTS.as_note(), display_name(function))
    gives_the_root = function.endswith("__import__") and not call.argument(3, "fromlist").items
    return imported(root if gives_the_root else name.text)


def _check_magic(magics: Magics, function: str, name: Value, call: Call) -> None:
    arguments, body = call.argument(1, "line"), call.argument(2, "cell")
    if function.endswith(".magic"):
        magic, _, text = name.text.lstrip("%").partition(" ")
        magics.line_magic(call.line, magic, text)
    elif function.endswith("line_magic"):
        magics.line_magic(call.line, name.text, arguments.text)
    else:
        magics.cell_magic(call.line, name.text, arguments.text, body.text)


def _command(function: str, first: Value, call: Call) -> str | list[str] | None:
    """None when the call starts nothing, or nothing is known about what it starts."""
    command: str | list[str]
    if function in rules.TAKES_SHELL_TEXT:
        command = first.text
    elif function in rules.TAKES_ARGUMENT_LIST:
        command = _texts(first)
        if "shell" in call.keywords and call.keywords["shell"].number != 0:
            command = command[0]
        elif "executable" in call.keywords:
            command[0] = call.keywords["executable"].text
    elif function in rules.TAKES_SPREAD_ARGUMENTS:
        command = [each.text for each in call.arguments]
    elif (position := rules.PROGRAM_POSITION.get(function)) is not None:
        vector = call.argument(position + 1)
        rest = _texts(vector) if vector.items else [each.text for each in call.arguments[position + 1 :]]
        command = [call.argument(position).text, *rest[1:]]
    else:
        return None
    return None if command in (UNKNOWN, [UNKNOWN]) else command


def _texts(value: Value) -> list[str]:
    return [each.text for each in value.items or (value,)]


def _result(function: str, first: Value, call: Call) -> Value:
    kind = (rules.PATH,) if function in rules.GIVE_PATHS else ()
    if function in rules.PATH_BUILDERS:
        return Value(kind, concatenated((each.text for each in call.arguments), "/") or UNKNOWN)
    if function in rules.KEEP_THEIR_TEXT:
        return Value(text=first.text)
    if function == "shlex.split":
        return _split(first.text, shlex.split)
    if function == "builtins.vars" and call.arguments:
        return Value(first.names)
    return Value(kind) if kind else named([f"{function}()"])


def _split(text: str, split: Callable[[str], list[str]]) -> Value:
    if len(text) > _LONGEST_WORKED_TEXT:
        return ANYTHING
    try:
        return Value(items=tuple(Value(text=word) for word in split(text)))
    except ValueError:
        return ANYTHING
