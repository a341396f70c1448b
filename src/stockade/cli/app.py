"""The list of commands. Each is imported only when it is run, so that the others cost it nothing."""

import importlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from stockade import __version__
from stockade.cli.converting import PlainFlags

# Each command's module and name in it, and its line in `stockade --help`.
COMMANDS = {
    "run": ("run:run", "Run a Python script in a new sandbox."),
    "shell": ("shell:shell", "Work in a sandbox, cell by cell."),
    "exec": ("execute:execute", "Run any command in a new sandbox, on this terminal."),
    "changes": ("changes:changes_app", "Review, apply or discard a project's kept changes."),
    "snapshots": ("snapshots:snapshots_app", "List, show and remove saved snapshots."),
    "batch": ("batch:batch", "Run many jobs, each in its own sandbox."),
    "check": ("check:check", "Say what analysis flags in some code, without running it."),
    "mcp": ("mcp:mcp", "Offer sandboxes to an MCP host."),
    "serve": ("serve:serve", "Offer sandboxes over HTTP, to the E2B SDKs, with a console."),
    "console": ("console:console", "See in a browser what this machine's sandboxes did."),
    "keys": ("keys:keys_app", "Add, list and revoke the server's API keys."),
    "operators": ("operators:operators_app", "Manage who may sign in to the console."),
    "approvals": ("approvals:approvals_app", "See and answer what waits for approval on the server."),
    "audit": ("audit:audit", "Read, verify, export, prune and rotate the audit log."),
    "image": ("image:image_app", "Build, list, export and remove images."),
    "ps": ("containers:ps", "List the sandboxes that run, and whose they are."),
    "prune": ("containers:prune", "Remove the containers and pods whose owner is gone."),
    "doctor": ("doctor:doctor", "Check what works on this host."),
    "bench": ("bench:bench", "Measure Stockade against its peers."),
}
_SETTINGS: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,  # help drawn by Rich takes twice as long to appear
    "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 110},
}


class _LazyCommands(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        module_name, _, attribute = COMMANDS[name][0].partition(":")
        module = importlib.import_module(f"stockade.cli.{module_name}")
        target, holder = getattr(module, attribute), typer.Typer(**_SETTINGS)
        if isinstance(target, typer.Typer):
            holder.add_typer(target, name=name)
        else:
            holder.command(name, cls=getattr(module, "COMMAND_CLASS", None))(target)
        return typer.main.get_group(holder).commands[name]

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class _LazyGroup(PlainFlags, TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _LazyCommands()  # type: ignore[assignment]

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])


app = typer.Typer(cls=_LazyGroup, no_args_is_help=True, **_SETTINGS)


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
