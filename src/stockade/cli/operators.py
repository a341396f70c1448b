"""`stockade operators`."""

import sys
from typing import TYPE_CHECKING

from stockade.cli import exits
from stockade.cli.flags import JsonList, Name, command_group

if TYPE_CHECKING:
    from stockade.server.credentials import OperatorStore

operators_app = command_group("Manage who may sign in to the console and approve.")


@operators_app.command()
def add(name: Name) -> None:
    """Add an operator. The password is asked for, or read from a pipe."""
    with exits.reporting_failures() as printer:
        store = _store()
        store.check_new_name(name)
        store.add(name, _new_password(name))
        printer.notice(f"Added the operator {name}.")


@operators_app.command("list")
def list_operators(as_json: JsonList = False) -> None:
    """Show the operators."""
    with exits.reporting_failures(as_json) as printer:
        operators = _store().all()
        if as_json:
            printer.json([{"name": each.name, "created": f"{each.created:%Y-%m-%dT%H:%M:%SZ}"} for each in operators])
        else:
            rows = [(each.name, f"{each.created.astimezone():%Y-%m-%d %H:%M}") for each in operators]
            printer.table(
                ("NAME", "CREATED"), rows, "There are no operators. Add one with: stockade operators add NAME"
            )


@operators_app.command()
def password(name: Name) -> None:
    """Change an operator's password, which signs them out everywhere."""
    with exits.reporting_failures() as printer:
        store = _store()
        store.require(name)
        store.set_password(name, _new_password(name))
        printer.notice(f"Changed the password of {name}.")


@operators_app.command()
def remove(name: Name) -> None:
    """Remove an operator, which signs them out everywhere."""
    with exits.reporting_failures() as printer:
        _store().remove(name)
        printer.notice(f"Removed the operator {name}.")


def read_password(prompt: str) -> str:
    """Never from an argument, which other users can see."""
    import getpass

    try:
        if _on_terminal():
            return getpass.getpass(prompt)
        line = sys.stdin.buffer.readline(1 << 16).decode("utf-8-sig") if sys.stdin else ""
    except EOFError:
        line = ""
    except UnicodeError:
        raise exits.UsageError("The password is not valid UTF-8.") from None
    if not line:
        raise exits.UsageError("No password was given. Type it on a terminal, or pipe it in as one line.")
    return line.rstrip("\r\n")


def _new_password(name: str) -> str:
    from stockade.server.credentials import SHORTEST_PASSWORD

    typed = read_password(f"New password for {name} ({SHORTEST_PASSWORD} characters or more): ")
    if _on_terminal() and read_password("Again: ") != typed:
        raise exits.UsageError("The two passwords differ, so nothing was changed.")
    return typed


def _on_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def _store() -> "OperatorStore":
    from stockade.server.credentials import OperatorStore

    return OperatorStore()
