"""`stockade run`."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand

from stockade.cli import exits
from stockade.cli.converting import PlainFlags
from stockade.cli.flags import SandboxOptions, flag, read_source, with_options
from stockade.cli.printing import Printer, limited_streams
from stockade.errors import StockadeError

if TYPE_CHECKING:
    from stockade.results import Execution
    from stockade.sandbox.facades import Sandbox

# Click's UsageError, whether Typer depends on Click or carries its own copy.
_ParserError: Any = typer.BadParameter.__base__
# These may follow FILE. The list never grows, or a script with a flag of the same name would lose it.
_ALSO_AFTER_FILE = re.compile(
    "--(allow-domain|backend|cpus|disk|env|image|json|max-file-size|max-output|memory|metadata|mount|output|overwrite"
    "|package|policy|preload|processes|review|strict-limits|timeout|upload)"
)


@with_options(SandboxOptions)
def run(
    options: SandboxOptions,
    words: Annotated[list[str] | None, typer.Argument(metavar="FILE_AND_ARGS", hidden=True)] = None,
    code: Annotated[str | None, flag("-c", "CODE", "Run this code instead of a file.")] = None,
    as_json: Annotated[bool, flag("--json", None, "Print the result as one JSON object.")] = False,
) -> None:
    """Run a Python script in a new sandbox.

    Give FILE, -c CODE, or - to read the script from stdin. Put the flags below before it. Those for limits, files
    and output may also follow it; other words, and everything after --, go to the script. With --snapshot
    or --save it runs as a cell, so that it shares the snapshot's variables.

    The exit status is the script's, or 124 for a timeout, 137 for the memory limit, 126 if the policy or a person
    refused it, and 125 if Stockade failed.
    """
    with exits.reporting_failures(as_json) as printer:
        script = _read_script(code, words or [])
        options.load_ahead("scripts")
        from stockade.cli import launch
        from stockade.cli.prompt import Prompt
        from stockade.cli.saving import Saver

        prompt = Prompt()
        with launch.open_sandbox(options, printer, prompt) as box:
            saver = Saver(box, options, printer)
            filename = launch.script_path(script.file, box, options) if script.file else None
            if filename:
                saver.script = filename.removeprefix(f"{box.policy.workdir}/")
            stdout, stderr = limited_streams(printer, box.policy.max_output)
            how: dict[str, Any] = {"args": script.args, "stdin": prompt.sharing(script.stdin), "filename": filename}
            how |= {} if as_json else {"on_stdout": stdout, "on_stderr": stderr}
            if options.snapshot is None and options.save is None:
                execution = box.run_script(script.source, binary=True, **how)
            else:
                if filename and not launch.is_mounted(box.policy, filename):
                    box.files.write(filename, script.source)
                execution = _run_as_cell(box, script.source, how, will_save=options.save is not None)
            exits.explain_ending(printer, execution, traceback_was_cut=stderr.was_cut)
            if execution.truncated and not (as_json or stdout.was_cut or stderr.was_cut):
                printer.notice("The run went over --max-output, so some of its figures may be missing.")
            if options.output is not None or not as_json:
                saver.save(execution)
            launch.save_snapshot(box, options.save, exits.status_of(execution), printer)
        if as_json:
            printer.json(execution.to_dict())
    raise typer.Exit(exits.status_of(execution) or (exits.OWN_FAILURE if saver.has_failed else 0))


def _run_as_cell(box: "Sandbox", source: bytes, how: dict[str, Any], will_save: bool) -> "Execution":
    from stockade import runtime
    from stockade.batch import cells
    from stockade.sandbox.facades import as_async

    execution = runtime.run_blocking(cells.run_as_cell(as_async(box), source, **how))
    if will_save and not execution.error:
        if not execution.state_kept:
            raise StockadeError("The script ended its own process, so its variables cannot be saved. Use sys.exit().")
        runtime.run_blocking(cells.forget_input(as_async(box)))
    return execution


class _RunCommand(PlainFlags, TyperCommand):
    """Tells Stockade's flags from the script's arguments, which Typer alone would refuse or take apart."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = [each for each in self.params if each.param_type_name == "option"]
        own, script = _split_arguments(args, {name: not each.is_flag for each in options for name in each.opts})
        try:
            return super().parse_args(ctx, [*own, "--", *script] if script else [*own])
        except _ParserError as error:
            message = f"{error.format_message().rstrip('.')}. See `stockade run --help`.".replace("?.", "?")
            exits.fail(Printer(), "UsageError", message, exits.USAGE, as_json="--json" in own)


COMMAND_CLASS = _RunCommand


def _split_arguments(args: list[str], takes_value: Mapping[str, bool]) -> tuple[list[str], list[str]]:
    """Gives Stockade's words, and FILE with the script's.

    Until FILE or -c names the program, every flag is ours. After that only those of the first release are.
    """
    own: list[str] = []
    script: list[str] = []
    program_is_named = False
    words = iter(args)
    for word in words:
        name = word.partition("=")[0]
        if word == "--":
            script += words
        elif _ALSO_AFTER_FILE.fullmatch(name) if program_is_named else (word.startswith("-") and word != "-"):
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


class _Script(NamedTuple):
    source: bytes
    args: list[str]
    stdin: IO[bytes] | None
    file: Path | None = None


def _read_script(code: str | None, words: list[str]) -> _Script:
    if code is not None:
        return _Script(code.encode(errors="surrogateescape"), words, own_stdin())
    if not words:
        raise exits.UsageError("Nothing to run. Give a FILE, -c CODE, or - to read the script from stdin.")
    name, *args = words
    source = read_source(name)
    return _Script(source, args, None) if name == "-" else _Script(source, args, own_stdin(), Path(name))


def own_stdin() -> IO[bytes] | None:
    """Unbuffered, since a thread that waits on a buffered file holds a lock that the interpreter needs to exit."""
    if sys.stdin is None:
        return None
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):  # it is not a terminal
            if os.tcgetpgrp(0) != os.getpgrp():
                return None  # reading would suspend a background job, even if the script never asks for input
        if fcntl.fcntl(sys.stdin.fileno(), fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
            return None  # as `nohup` leaves it
    return open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
