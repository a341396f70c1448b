"""`stockade audit`."""

import contextlib
import os
import re
from typing import TYPE_CHECKING, Annotated

import typer

from stockade.cli import exits
from stockade.cli.audit.filters import Filters
from stockade.cli.audit.times import parse_age, parse_moment
from stockade.cli.flags import flag, with_options
from stockade.cli.printing import Printer

if TYPE_CHECKING:
    from stockade.gate.audit.log import AuditLog

_LISTED_UNASKED = 50
_TIMES = (
    "WHEN is an ISO date or time (2026-03-10, 2026-03-10T14:30, 2026-03-10T14:30Z), an age (90m, 2h, 7d), today, "
    "yesterday, or a weekday (tuesday, 'last tuesday'). A time without a zone is local time, and a day means its start."
)

audit = typer.Typer(
    name="audit", help="Read, verify, export and prune the audit log.", no_args_is_help=True, rich_markup_mode=None
)


@audit.command("list", epilog=_TIMES)
@with_options(Filters)
def list_actions(
    options: Filters,
    limit: Annotated[
        int | None, flag("--limit", "NUMBER", f"Only the latest so many (all, or {_LISTED_UNASKED} with no flags).")
    ] = None,
    as_json: Annotated[bool, flag("--json", None, "Print a JSON list, with each action's full code.")] = False,
) -> None:
    """List what ran and who decided, newest last.

    For example: stockade audit list --on tuesday --metadata agent=reporter
    """
    with exits.reporting_failures(as_json) as printer:
        from stockade.cli.audit import table
        from stockade.gate.audit import actions

        if limit is not None and limit < 1:
            raise exits.UsageError(f"--limit {limit}: expected 1 or more.")
        if limit is None and options == Filters() and not as_json:
            limit = _LISTED_UNASKED
        log = _find_log(printer)
        query = options.query(log, actions.LISTED_KINDS)
        rows, has_more = actions.latest(log, query, limit, in_full=as_json) if log else ([], False)
        if as_json:
            printer.json([vars(row) for row in rows])
        elif rows:
            printer.stdout.write_line("\n".join(table.lines(rows)))
        elif log:
            printer.notice("No action in the audit log matches.")
        if has_more:
            printer.notice(f"These are the latest {limit}. Raise --limit for more.")


@audit.command()
def show(
    name: Annotated[str, typer.Argument(metavar="ID", help="An action's or a sandbox's id, or the start of one.")],
    as_json: Annotated[bool, flag("--json", None, "Print the records as a JSON list.")] = False,
) -> None:
    """Show everything about one action or one sandbox."""
    with exits.reporting_failures(as_json) as printer:
        from stockade.cli.audit import details, lookup

        log = _find_log(printer)
        if log is None:
            raise typer.Exit(exits.CHECK_FAILED)
        subject = lookup.find(log, name)
        if as_json:
            printer.json([record.to_dict() for record in subject.records()])
        else:
            for line in details.lines(subject):
                printer.stdout.write_line(line)


@audit.command(epilog=_TIMES)
@with_options(Filters)
def export(options: Filters) -> None:
    """Print records as JSON Lines, oldest first."""
    with exits.reporting_failures() as printer:
        from stockade.gate.audit.actions import RECORD_KINDS

        log = _find_log(printer)
        query = options.query(log, RECORD_KINDS)
        for record in log.records(**query) if log else ():
            printer.json(record.to_dict())


@audit.command()
def verify(
    head: Annotated[
        str | None, flag("--head", "HASH", "A head saved earlier, which must still be in the chain.")
    ] = None,
) -> None:
    """Check the hash chain, and print its head.

    Exits with 1 if a record was edited, removed or reordered, or if there is no log. A cut tail or a rewritten chain
    shows only against --head, so keep the head where the log's owner cannot change it.
    """
    with exits.reporting_failures() as printer:
        if head is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", head.strip()):
            raise exits.UsageError(f"--head {head}: expected the 64 hex digits that `stockade audit verify` printed.")
        log = _find_log(printer)
        if log is None:
            raise typer.Exit(exits.CHECK_FAILED)
        verification = log.verify(head)
        if problem := verification.problem:
            printer.notice(f"The audit log {log.path} does NOT verify. {problem}")
            raise typer.Exit(exits.CHECK_FAILED)
        if verification.pruned:
            printer.notice(f"Records 1 to {verification.pruned:,} were pruned; see `audit export --kind checkpoint`.")
        printer.notice(f"The chain is whole: {verification.records:,} record(s). Save its head for --head:")
        printer.stdout.write_line(verification.head)


@audit.command(epilog=_TIMES)
def prune(
    before: Annotated[str | None, flag("--before", "WHEN", "Remove the records from before this time.")] = None,
    older_than: Annotated[str | None, flag("--older-than", "AGE", "The same, by age, such as 30d.")] = None,
) -> None:
    """Remove old records, leaving a checkpoint that still verifies."""
    with exits.reporting_failures() as printer:
        if before is not None and older_than is None:
            moment = parse_moment("--before", before)
        elif older_than is not None and before is None:
            moment = parse_age("--older-than", older_than)
        else:
            raise exits.UsageError("Give either --before WHEN or --older-than AGE.")
        if log := _find_log(printer):
            removed = log.prune(moment)
            printer.stdout.write_line(f"Removed {removed:,} record(s) from before {moment:%Y-%m-%d %H:%M:%S %z}.")


def _find_log(printer: Printer) -> "AuditLog | None":
    from stockade.gate.audit.log import AuditLog

    log = AuditLog()
    with contextlib.suppress(FileNotFoundError):
        if os.stat(log.path).st_size:
            return log
    printer.notice(f"There is no audit log at {log.path} yet. The first sandbox makes it; STOCKADE_HOME moves it.")
    return None
