"""`stockade changes`: what sandboxes did to a project, and nobody has yet applied or discarded."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated

import typer

from stockade.cli import exits
from stockade.cli.flags import JsonList, command_group

changes_app = command_group("Review, apply or discard a project's kept changes. The start of an ID will do.")

Id = Annotated[str, typer.Argument(metavar="ID", show_default=False)]


@changes_app.command("list")
def list_changes(as_json: JsonList = False) -> None:
    """List the kept changes, the oldest first."""
    with exits.reporting_failures(as_json) as printer:
        from stockade.sandbox import kept

        found = kept.listed()
        if as_json:
            printer.json([asdict(each) for each in found])
            return
        rows = [
            (each.id, _local(each.started_at), "running" if each.is_running else "kept", each.project or "(unreadable)")
            for each in found
        ]
        printer.table(("ID", "STARTED", "STATE", "PROJECT"), rows, if_empty="No changes are kept.")


@changes_app.command()
def show(changes_id: Id) -> None:
    """Print a summary on stderr, and on stdout a patch that `git apply` takes."""
    with exits.reporting_failures() as printer:
        from stockade.cli import reviewing
        from stockade.sandbox import kept

        changes = kept.load(changes_id)
        printer.stderr.write_line("\n".join(reviewing.summary(changes)))
        if not printer.stdout.is_terminal:
            printer.stdout.write(changes.patch.encode(errors="surrogateescape"))
        elif changes.patch:
            printer.stdout.write_line("\n".join(reviewing.patch_lines(changes)))


@changes_app.command()
def apply(
    changes_id: Id,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="Only these, from the project's root.", show_default=False),
    ] = None,
) -> None:
    """Write the changes to the project, all or none. A marked file is written only if it is named."""
    with exits.reporting_failures() as printer:
        from stockade.cli import reviewing
        from stockade.sandbox import kept

        reviewing.apply(kept.load(changes_id), printer, paths or None)


@changes_app.command()
def undo(changes_id: Id) -> None:
    """Take back the last apply of these changes."""
    with exits.reporting_failures() as printer:
        from stockade.sandbox.project import changes

        plan = changes.undo(changes_id)
        printer.notice(f"Took back {len(plan.steps):,} change{'s' * (len(plan.steps) != 1)} to {plan.project}.")


@changes_app.command()
def discard(changes_id: Id) -> None:
    """Remove the changes for good."""
    with exits.reporting_failures() as printer:
        from stockade.sandbox import kept

        printer.notice(f"Discarded {kept.discard(changes_id)}.")


def _local(time: str | None) -> str:
    return datetime.fromisoformat(time).astimezone().strftime("%Y-%m-%d %H:%M") if time else ""
