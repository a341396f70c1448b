"""`stockade shell`."""

import typer

from stockade.cli import exits
from stockade.cli.options import SandboxOptions, with_sandbox_options


@with_sandbox_options
def shell(options: SandboxOptions) -> None:
    """Open a notebook-style prompt on a new sandbox.

    Variables last from cell to cell, and !commands and %magics work. Ctrl-C interrupts a cell; Ctrl-D leaves.
    """
    with exits.reporting_failures() as printer:
        from stockade.cli.launch import open_sandbox
        from stockade.cli.notebook import Notebook
        from stockade.cli.saving import Saver

        with open_sandbox(options, printer) as box:
            status = Notebook(box, Saver(box, options, printer), printer).run()
    raise typer.Exit(status)
