"""`stockade keys`."""

from typing import TYPE_CHECKING, Annotated

import typer

from stockade.cli import exits
from stockade.cli.flags import JsonList, Name, command_group

if TYPE_CHECKING:
    from stockade.server.credentials import KeyStore

keys_app = command_group("Add and revoke the API keys of `stockade serve`.")

# The first names are those of the server's `key_quota`.
_Sandboxes = Annotated[
    int | None, typer.Option("--sandboxes", "--max-sandboxes", metavar="NUMBER", help="How many it may have at once.")
]
_Memory = Annotated[
    str | None, typer.Option("--memory", "--max-memory", metavar="SIZE", help="For all its sandboxes, such as 8g.")
]


@keys_app.command()
def add(name: Name, max_sandboxes: _Sandboxes = None, max_memory: _Memory = None) -> None:
    """Make a key and print it. A running server accepts it at once."""
    with exits.reporting_failures() as printer:
        _, secret = _store().add(name, max_sandboxes=max_sandboxes, max_memory=max_memory)
        printer.notice(f"Added the key {name}. Only its hash is kept, so save it now:")
        printer.stdout.write_line(secret)


@keys_app.command("list")
def list_keys(as_json: JsonList = False) -> None:
    """Show the keys' names and quotas."""
    with exits.reporting_failures(as_json) as printer:
        import msgspec

        from stockade.policy.values import format_size

        keys = _store().all()
        if as_json:
            shown = [{k: v for k, v in msgspec.to_builtins(key).items() if k != "sha256"} for key in keys]
            # The names with `max_` are the first release's.
            printer.json([each | {"sandboxes": each["max_sandboxes"], "memory": each["max_memory"]} for each in shown])
            return
        rows = []
        for key in keys:
            memory = format_size(key.max_memory) if key.max_memory else "default"
            sandboxes = "default" if key.max_sandboxes is None else str(key.max_sandboxes)
            rows.append((key.name, f"{key.created.astimezone():%Y-%m-%d %H:%M}", sandboxes, memory))
        headings = "NAME", "CREATED", "SANDBOXES", "MEMORY"
        printer.table(headings, rows, "There are no keys. Make one with: stockade keys add NAME")


@keys_app.command()
def quota(name: Name, max_sandboxes: _Sandboxes = None, max_memory: _Memory = None) -> None:
    """Change a key's quota. Its running sandboxes stay."""
    with exits.reporting_failures() as printer:
        if max_sandboxes is None and max_memory is None:
            raise exits.UsageError("Give --sandboxes, --memory or both.")
        key = _store().set_quota(name, max_sandboxes=max_sandboxes, max_memory=max_memory)
        printer.notice(f"Changed the quota of {key.name}.")


@keys_app.command()
def revoke(name: Annotated[str, typer.Argument(metavar="NAME", help="The key's name, or the key itself.")]) -> None:
    """Revoke a key. A running server refuses it at once, and ends its sandboxes."""
    with exits.reporting_failures() as printer:
        printer.notice(f"Revoked the key {_store().revoke(name).name}.")


def _store() -> "KeyStore":
    from stockade.server.credentials import KeyStore

    return KeyStore()
