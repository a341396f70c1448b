"""`stockade shell`."""

import typer

from stockade.cli import exits
from stockade.cli.flags import with_options
from stockade.cli.options import SandboxOptions


@with_options(SandboxOptions)
def shell(options: SandboxOptions) -> None:
    """Open a notebook-style prompt on a new sandbox.

    Variables last from cell to cell, and !commands and %magics work. Ctrl-C interrupts a cell; Ctrl-D leaves.
    """
    with exits.reporting_failures() as printer:
        from stockade.cli.launch import open_sandbox
        from stockade.cli.notebook import Notebook
        from stockade.cli.prompt import Prompt
        from stockade.cli.saving import Saver

        prompt = Prompt()
        with open_sandbox(options, printer, prompt) as box:
            status = Notebook(box, Saver(box, options, printer), printer, prompt).run()
    raise typer.Exit(status)
