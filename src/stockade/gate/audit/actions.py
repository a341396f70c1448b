"""Folds an action's question, decision and outcome, which are records of their own, into one row."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypedDict

from stockade.gate.audit.log import AuditLog, AuditRecord

ACTION_KINDS = ("code", "command", "input", "file", "control", "tool", "desktop", "connection")
LISTED_KINDS = (*ACTION_KINDS, "sandbox", "checkpoint")
ENDINGS = ("outcome", "closed")
RECORD_KINDS = (*LISTED_KINDS, "question", "backend", "lookup", "rotated", *ENDINGS)
LONGEST_FIRST_LINE = 200
PRUNED, CONTINUED = "pruned the records before", "began this file after record"


class Query(TypedDict, total=False):
    """Arguments for AuditLog.records."""

    since: datetime | None
    until: datetime | None
    sandbox: str | None
    by: str | None
    kinds: Sequence[str]
    metadata: dict[str, str]


@dataclass(kw_only=True)
class ActionRow:
    time: str
    id: str
    sandbox: str
    sandbox_id: str
    kind: str
    first_line: str
    lines: int
    decided_by: str
    decision: dict[str, Any] | None  # None for a question with no answer, and for what needs no decision
    outcome: str | None = None  # None if it was refused, is still running, or its caller was killed
    exit_code: int | None = None
    is_instant: bool = False
    code: str | None = None
    findings: list[Any] | None = None
    metadata: dict[str, Any] | None = None

    @property
    def was_refused(self) -> bool:
        return self.decision is not None and not self.decision.get("allow")


def _fold(newest_first: Iterable[AuditRecord], kinds: Sequence[str], in_full: bool) -> Iterator[ActionRow]:
    seen: set[str] = set()
    endings: dict[str, tuple[str | None, int | None]] = {}
    chosen: dict[str, dict[str, Any]] = {}
    for record in newest_first:
        if record.kind in ENDINGS:
            endings.setdefault(record.id, ending_of(record))
        elif record.kind == "backend":  # "auto" has chosen, or a rollback has undone the end before this
            endings.setdefault(record.id, (None, None))
            chosen.setdefault(record.id, record.body)
        elif record.id not in seen and _kind(record) in kinds:
            seen.add(record.id)
            record.body.update(chosen.pop(record.id, {}))
            row = row_of(record, in_full)
            row.outcome, row.exit_code = endings.pop(record.id, (None, None))
            yield row


def latest(log: AuditLog, query: Query, limit: int | None, *, in_full: bool = False) -> tuple[list[ActionRow], bool]:
    """The rows, oldest first, and whether `limit` left any out."""
    kinds = query.get("kinds") or ACTION_KINDS
    query = query | Query(kinds=[*kinds, "question", "backend", *ENDINGS])
    folded = _fold(log.records(**query, newest_first=True), kinds, in_full)
    rows = {each.id: each for each in itertools.islice(folded, limit)}
    has_more = next(folded, None) is not None
    if until := query.get("until"):
        _follow_up(log, query | Query(since=until, until=None), rows)
    return list(reversed(rows.values())), has_more


def _follow_up(log: AuditLog, later: Query, rows: dict[str, ActionRow]) -> None:
    """What began within the period may have been decided, or have ended, after it."""
    unfinished = {row.id for row in rows.values() if row.outcome is None and not row.was_refused}
    for record in log.records(**later):
        if not unfinished:
            return
        if record.id not in unfinished:
            continue
        row = rows[record.id]
        if record.kind in ENDINGS:
            row.outcome, row.exit_code = ending_of(record)
        elif record.kind != "backend":
            row.decided_by, row.decision = record.decided_by, record.body.get("decision")
        if row.outcome or row.was_refused:
            unfinished.remove(record.id)


def row_of(record: AuditRecord, in_full: bool = False) -> ActionRow:
    text = _description(record)
    row = ActionRow(
        time=record.time,
        id=record.id,
        sandbox=record.sandbox,
        sandbox_id=record.sandbox_id,
        kind=_kind(record),
        first_line=text.strip().partition("\n")[0][:LONGEST_FIRST_LINE],
        lines=text.strip().count("\n") + 1,
        decided_by=record.decided_by,
        decision=record.body.get("decision"),
        is_instant=is_instant(record),
    )
    if in_full:
        row.code, row.findings, row.metadata = text, record.body.get("findings", []), record.body.get("metadata", {})
    return row


def is_instant(record: AuditRecord) -> bool:
    """Such as a kill, an answer about a host, or a later request on a kept connection. No outcome need follow it."""
    return "metadata" not in record.body or "connection" in record.body


def _kind(record: AuditRecord) -> str:
    return str(record.body.get("action")) if record.kind == "question" else record.kind


def _description(record: AuditRecord) -> str:
    body = record.body
    if record.kind == "connection":
        return f"{body.get('method', '')} {body.get('target')}".lstrip()
    if record.kind == "sandbox":
        metadata, about = dict(body.get("metadata", {})), body.get("profile") or body.get("backend")
        if metadata.keys() >= {"api_key", "template"}:  # a server's
            about = f"key {metadata.pop('api_key')}, template {metadata.pop('template')}, {about}"
        return " ".join([*(f"{key}={value}" for key, value in metadata.items()), f"({about})"])
    if record.kind == "checkpoint":
        if "before" in body:
            return f"{PRUNED} {body['before']}"
        return f"{CONTINUED} {body.get('through')}"
    return str(body.get("code", ""))


def ending_of(record: AuditRecord) -> tuple[str | None, int | None]:
    return record.body.get("reason" if record.kind == "closed" else "outcome"), record.body.get("exit_code")
