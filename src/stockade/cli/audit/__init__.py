"""`stockade audit`: its commands, their filters, and times as people type them."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from stockade.cli import exits
from stockade.cli.exits import UsageError
from stockade.cli.flags import command_group, flag, parse_metadata, with_options
from stockade.cli.printing import Printer

if TYPE_CHECKING:
    from stockade.gate.audit.actions import Query
    from stockade.gate.audit.log import AuditLog

_LISTED_UNASKED = 50
_TIMES = (
    "WHEN is an ISO date or time (2026-03-10, 2026-03-10T14:30, 2026-03-10T14:30Z), an age (90m, 2h, 7d), today, "
    "yesterday, or a weekday (tuesday, 'last tuesday'). A time without a zone is local time, and a day means its start."
)
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
_AGE = re.compile(r"(\d+(?:\.\d+)?) ?([a-z]+)(?: ago)?")

audit = command_group("Read, verify, export, prune and rotate the audit log.")


_File = Annotated[str | None, flag("--file", "PATH", "Read this file of the log, such as a rotated one.")]


@dataclass(frozen=True)
class _Filters:
    file: _File = None
    since: Annotated[str | None, flag("--since", "WHEN", "From this time on.")] = None
    until: Annotated[str | None, flag("--until", "WHEN", "Before this time.")] = None
    on: Annotated[str | None, flag("--on", "DAY", "On this local day: a date, today, yesterday or a weekday.")] = None
    sandbox: Annotated[str | None, flag("--sandbox", "ID", "In this sandbox; the start of its id will do.")] = None
    key: Annotated[str | None, flag("--key", "NAME", "In the sandboxes that this key of a server made.")] = None
    by: Annotated[str | None, flag("--by", "PERSON", "Decided by this person, or by `policy`.")] = None
    kind: Annotated[
        list[str] | None, flag("--kind", "KIND", "Such as code, command, file, connection or sandbox. Repeatable.")
    ] = None
    metadata: Annotated[
        list[str] | None, flag("--metadata", "KEY=VALUE", "In sandboxes with this label. Repeatable.")
    ] = None

    def query(self, log: "AuditLog | None", valid_kinds: Sequence[str]) -> "Query":
        from stockade.cli.audit.records import full_sandbox_name
        from stockade.gate.audit.actions import Query

        since, until = self._period()
        kinds = [kind for each in self.kind or () for kind in each.split(",")]
        for kind in kinds:
            if kind not in valid_kinds:
                raise UsageError(f"--kind {kind}: expected one of {', '.join(valid_kinds)}.")
        sandbox = full_sandbox_name(log, self.sandbox) if log and self.sandbox else self.sandbox
        metadata = parse_metadata(self.metadata) | ({} if self.key is None else {"api_key": self.key})
        return Query(since=since, until=until, sandbox=sandbox, by=self.by, kinds=kinds, metadata=metadata)

    def _period(self) -> tuple[datetime | None, datetime | None]:
        if self.on is not None:
            if self.since is not None or self.until is not None:
                raise UsageError("--on names a whole day, so it cannot go with --since or --until.")
            return parse_day("--on", self.on)
        since = None if self.since is None else parse_moment("--since", self.since)
        until = None if self.until is None else parse_moment("--until", self.until)
        if since and until and since >= until:
            raise UsageError("--since is not before --until, so nothing can match. For one whole day, use --on.")
        return since, until


@audit.command("list", epilog=_TIMES)
@with_options(_Filters)
def list_actions(
    options: _Filters,
    limit: Annotated[
        int | None, flag("--limit", "NUMBER", f"Only the latest so many (all, or {_LISTED_UNASKED} with no flags).")
    ] = None,
    as_json: Annotated[bool, flag("--json", None, "Print a JSON list, with each action's full code.")] = False,
) -> None:
    """List what ran and who decided, newest last.

    For example: stockade audit list --on tuesday --metadata agent=reporter
    """
    with exits.reporting_failures(as_json) as printer:
        from stockade.cli.audit import records
        from stockade.gate.audit import actions

        if limit is not None and limit < 1:
            raise UsageError(f"--limit {limit}: expected 1 or more.")
        if limit is None and options == _Filters(options.file) and not as_json:
            limit = _LISTED_UNASKED
        log = _find_log(printer, options.file)
        query = options.query(log, actions.LISTED_KINDS)
        rows, has_more = actions.latest(log, query, limit, in_full=as_json) if log else ([], False)
        if as_json:
            printer.json([vars(row) for row in rows])
        elif rows:
            printer.stdout.write_line("\n".join(records.table(rows)))
        elif log:
            printer.notice("No action in the audit log matches.")
        if has_more:
            printer.notice(f"These are the latest {limit}. Raise --limit for more.")


@audit.command()
def show(
    name: Annotated[str, typer.Argument(metavar="ID", help="An action's or a sandbox's id, or the start of one.")],
    as_json: Annotated[bool, flag("--json", None, "Print the records as a JSON list.")] = False,
    file: _File = None,
) -> None:
    """Show everything about one action or one sandbox."""
    with exits.reporting_failures(as_json) as printer:
        from stockade.cli.audit import records

        if (log := _find_log(printer, file)) is None:
            raise typer.Exit(exits.CHECK_FAILED)
        subject = records.find(log, name)
        if as_json:
            printer.json([record.to_dict() for record in subject.records()])
        else:
            for line in records.details(subject):
                printer.stdout.write_line(line)


@audit.command(epilog=_TIMES)
@with_options(_Filters)
def export(options: _Filters) -> None:
    """Print records as JSON Lines, oldest first."""
    with exits.reporting_failures() as printer:
        from stockade.gate.audit.actions import RECORD_KINDS

        log = _find_log(printer, options.file)
        query = options.query(log, RECORD_KINDS)
        for record in log.records(**query) if log else ():
            printer.json(record.to_dict())


@audit.command()
def verify(
    head: Annotated[
        str | None, flag("--head", "HASH", "A head saved earlier, which must still be in the chain.")
    ] = None,
    file: _File = None,
) -> None:
    """Check the hash chain, and print its head.

    Exits with 1 if a record was edited, removed or reordered, or if there is no log. A cut tail or a rewritten chain
    shows only against --head, so keep the head where the log's owner cannot change it.
    """
    with exits.reporting_failures() as printer:
        if head is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", head.strip()):
            raise UsageError(f"--head {head}: expected the 64 hex digits that `stockade audit verify` printed.")
        if (log := _find_log(printer, file)) is None:
            raise typer.Exit(exits.CHECK_FAILED)
        verification = log.verify(head)
        if problem := verification.problem:
            printer.notice(f"The audit log {log.path} does NOT verify. {problem}")
            raise typer.Exit(exits.CHECK_FAILED)
        if verification.pruned:
            printer.notice(
                f"Records 1 to {verification.pruned:,} were pruned or moved; see `audit export --kind checkpoint`."
            )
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
            moment = _parse_age("--older-than", older_than)
        else:
            raise UsageError("Give either --before WHEN or --older-than AGE.")
        if log := _find_log(printer):
            removed = log.prune(moment)
            printer.stdout.write_line(f"Removed {removed:,} record(s) from before {moment:%Y-%m-%d %H:%M:%S %z}.")


@audit.command()
def rotate() -> None:
    """Start a new file, whose chain goes on from the old one, and print the old one's path."""
    with exits.reporting_failures() as printer:
        if log := _find_log(printer):
            printer.stdout.write_line(log.rotate())


def _find_log(printer: Printer, file: str | None = None) -> "AuditLog | None":
    from stockade.gate.audit.log import AuditLog

    if file is not None and not os.path.isfile(file):
        raise UsageError(f"--file {file}: there is no such file.")
    log = AuditLog(file)
    with contextlib.suppress(FileNotFoundError):
        if os.stat(log.path).st_size:
            return log
    printer.notice(f"There is no audit log at {log.path} yet. The first sandbox makes it; STOCKADE_HOME moves it.")
    return None


def parse_moment(name: str, text: str) -> datetime:
    """A day means its start."""
    try:
        if day := _named_day(text):
            return _start_of(day)
        return _ago(text) or datetime.fromisoformat(text.strip().upper()).astimezone()
    except (ValueError, OverflowError, OSError):
        examples = "2026-03-10, 2026-03-10T14:30, 2h, 7d, today, yesterday or tuesday"
        raise UsageError(f"{name} {text}: expected a time such as {examples}.") from None


def parse_day(name: str, text: str) -> tuple[datetime, datetime]:
    """The day's start and the next one's, which need not be 24 hours apart."""
    try:
        day = _named_day(text) or date.fromisoformat(text.strip())
        return _start_of(day), _start_of(day + timedelta(days=1))
    except (ValueError, OverflowError, OSError):
        raise UsageError(f"{name} {text}: expected a day such as 2026-03-10, today, yesterday or tuesday.") from None


def _parse_age(name: str, text: str) -> datetime:
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if moment := _ago(text):
            return moment
    raise UsageError(f"{name} {text}: expected an age such as 12h, 30d or 8w.")


def _named_day(text: str) -> date | None:
    """A weekday is the latest such day, today included; with "last", it is the latest before today."""
    words, today = " ".join(text.lower().split()), date.today()
    if words in ("today", "yesterday"):
        return today - timedelta(days=words == "yesterday")
    name = words.removeprefix("last ")
    for number, weekday in enumerate(_WEEKDAYS):
        if len(name) >= 3 and weekday.startswith(name):
            return today - timedelta(days=(today.weekday() - number) % 7 or (0 if name == words else 7))
    return None


def _ago(text: str) -> datetime | None:
    words = text.strip().lower()
    if match := _AGE.fullmatch("0s" if words == "now" else words):
        unit = match[2].removesuffix("s") if len(match[2]) > 2 else match[2]
        for name, seconds in _SECONDS.items():
            if name.startswith(unit):
                return (datetime.now(UTC) - timedelta(seconds=float(match[1]) * seconds)).astimezone()
    return None


def _start_of(day: date) -> datetime:
    return datetime.combine(day, time()).astimezone()
