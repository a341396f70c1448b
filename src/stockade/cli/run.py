"""`stockade run`."""

from typing import Annotated

import typer

from stockade.cli import exits
from stockade.cli.flags import with_options
from stockade.cli.options import SandboxOptions
from stockade.cli.printing import limited_streams
from stockade.cli.script_arguments import ScriptCommand

COMMAND_CLASS = ScriptCommand


@with_options(SandboxOptions)
def run(
    options: SandboxOptions,
    words: Annotated[list[str] | None, typer.Argument(metavar="FILE_AND_ARGS", hidden=True)] = None,
    code: Annotated[str | None, typer.Option("-c", metavar="CODE", help="Run this code instead of a file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Run a Python script in a new sandbox.

    Give FILE, -c CODE, or - to read the script from stdin. The flags below may come before or after it;
    other words, and everything after --, go to the script.

    The exit status is the script's, or 124 for a timeout, 137 for the memory limit, 126 if the policy or a person
    refused it, and 125 if Stockade failed.
    """
    with exits.reporting_failures(as_json) as printer:
        from stockade.cli.launch import open_sandbox
        from stockade.cli.prompt import Prompt
        from stockade.cli.saving import Saver
        from stockade.cli.script import Script
        from stockade.cli.uploads import WORKSPACE, uploads_of

        script = Script.read(code, words or [])
        with open_sandbox(options, printer, Prompt()) as box:
            saver = Saver(box, options, printer)
            filename = script.path_in(box, uploads_of(options, box.policy))
            if filename:
                saver.script = filename.removeprefix(f"{WORKSPACE}/")
            stdout, stderr = limited_streams(printer, box.policy.max_output)
            execution = box.run_script(
                script.source,
                args=script.args,
                stdin=script.stdin,
                filename=filename,
                on_stdout=None if as_json else stdout,
                on_stderr=None if as_json else stderr,
                binary=True,
            )
            exits.explain_ending(printer, execution, traceback_was_cut=stderr.was_cut)
            if execution.truncated and not (as_json or stdout.was_cut or stderr.was_cut):
                printer.notice("The run went over --max-output, so some of its figures may be missing.")
            if options.output is not None or not as_json:
                saver.save(execution)
        if as_json:
            printer.json(execution.to_dict())
    raise typer.Exit(exits.status_of(execution) or (exits.OWN_FAILURE if saver.lost_something else 0))
