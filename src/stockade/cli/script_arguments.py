"""Tells Stockade's flags from the script's arguments, which Typer alone would refuse or take apart."""

from collections.abc import Mapping
from typing import Any

import typer
from typer.core import TyperCommand

from stockade.cli import exits
from stockade.cli.printing import Printer

# Click's UsageError, whether Typer depends on Click or carries its own copy.
_ParserError: Any = typer.BadParameter.__base__


class ScriptCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = [each for each in self.params if each.param_type_name == "option"]
        own, script = split_arguments(args, {name: not each.is_flag for each in options for name in each.opts})
        try:
            return super().parse_args(ctx, [*own, "--", *script] if script else [*own])
        except _ParserError as error:
            message = f"{error.format_message().rstrip('.')}. See `stockade run --help`.".replace("?.", "?")
            exits.fail(Printer(), "UsageError", message, exits.USAGE, as_json="--json" in own)


def split_arguments(args: list[str], takes_value: Mapping[str, bool]) -> tuple[list[str], list[str]]:
    """Gives Stockade's words, and FILE with the script's.

    Until FILE or -c names the program, every flag is ours. After that only our long flags are, apart from --help.
    """
    own: list[str] = []
    script: list[str] = []
    program_is_named = False
    words = iter(args)
    for word in words:
        name = word.partition("=")[0]
        if word == "--":
            script += words
        elif (name in takes_value and name != "-c") if program_is_named else (word.startswith("-") and word != "-"):
            own.append(word)
            program_is_named |= word.startswith("-c")
            if takes_value.get(word):
                if (value := next(words, None)) is None:
                    return own, []  # for the parser to report
                own.append(value)
        else:
            script.append(word)
            program_is_named = True
    return own, script
