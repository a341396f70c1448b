"""The list of commands."""

from typing import Annotated

import typer

from stockade import __version__
from stockade.cli.audit import audit
from stockade.cli.bench import bench
from stockade.cli.check import check
from stockade.cli.containers import prune, ps
from stockade.cli.doctor import doctor
from stockade.cli.image import image_app
from stockade.cli.run import run
from stockade.cli.script_arguments import ScriptCommand
from stockade.cli.shell import shell

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # help drawn by Rich takes twice as long to appear
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"stockade {__version__}")
        raise typer.Exit


@app.callback()
def _stockade(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run an AI agent's code in a disposable, least-privilege sandbox."""


app.command(cls=ScriptCommand)(run)
app.command()(shell)
app.command()(check)
app.add_typer(audit)
app.add_typer(image_app)
app.command()(ps)
app.command()(prune)
app.command()(doctor)
app.command()(bench)
