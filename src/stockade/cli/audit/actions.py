"""Folds an action's question, decision and outcome, which are records of their own, into one row."""

from dataclasses import dataclass
from typing import Any

from stockade.cli.audit.filters import Query
from stockade.gate.audit.log import AuditLog, AuditRecord

ACTION_KINDS = ("code", "command", "input", "file", "control", "connection")
LISTED_KINDS = (*ACTION_KINDS, "sandbox", "checkpoint")
_ENDINGS = ("outcome", "closed")
RECORD_KINDS = (*LISTED_KINDS, "question", "backend", "lookup", *_ENDINGS)
_LONGEST_FIRST_LINE = 200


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
    code: str | None = None
    findings: list[Any] | None = None
    metadata: dict[str, Any] | None = None

    @property
    def was_refused(self) -> bool:
        return self.decision is not None and not self.decision.get("allow")


def latest(log: AuditLog, query: Query, limit: int | None, *, in_full: bool = False) -> tuple[list[ActionRow], bool]:
    """The rows, oldest first, and whether `limit` left any out."""
    kinds = query.get("kinds") or ACTION_KINDS
    query = query | Query(kinds=[*kinds, "question", *_ENDINGS])
    rows: dict[str, ActionRow] = {}
    endings: dict[str, tuple[str | None, int | None]] = {}
    has_more = False
    for record in log.records(**query, newest_first=True):
        if record.kind in _ENDINGS:
            endings[record.id] = _ending(record)
        elif record.id not in rows and _kind(record) in kinds:
            if has_more := len(rows) == limit:
                break
            row = rows[record.id] = _row(record, in_full)
            row.outcome, row.exit_code = endings.pop(record.id, (None, None))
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
        if record.kind in _ENDINGS:
            row.outcome, row.exit_code = _ending(record)
        else:
            row.decided_by, row.decision = record.decided_by, record.body.get("decision")
        if row.outcome or row.was_refused:
            unfinished.remove(record.id)


def _row(record: AuditRecord, in_full: bool) -> ActionRow:
    text = _description(record)
    row = ActionRow(
        time=record.time,
        id=record.id,
        sandbox=record.sandbox,
        sandbox_id=record.sandbox_id,
        kind=_kind(record),
        first_line=text.strip().partition("\n")[0][:_LONGEST_FIRST_LINE],
        lines=text.strip().count("\n") + 1,
        decided_by=record.decided_by,
        decision=record.body.get("decision"),
    )
    if in_full:
        row.code, row.findings, row.metadata = text, record.body.get("findings", []), record.body.get("metadata", {})
    return row


def _kind(record: AuditRecord) -> str:
    return str(record.body.get("action")) if record.kind == "question" else record.kind


def _description(record: AuditRecord) -> str:
    body = record.body
    if record.kind == "connection":
        return f"{body.get('method', '')} {body.get('target')}".lstrip()
    if record.kind == "sandbox":
        labels = [f"{key}={value}" for key, value in body.get("metadata", {}).items()]
        return " ".join([*labels, f"({body.get('profile') or body.get('backend')})"])
    if record.kind == "checkpoint":
        return f"pruned the records before {body.get('before')}"
    return str(body.get("code", ""))


def _ending(record: AuditRecord) -> tuple[str | None, int | None]:
    return record.body.get("reason" if record.kind == "closed" else "outcome"), record.body.get("exit_code")
