"""The rows of `stockade audit list`, as a table."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stockade.cli.audit.times import local
from stockade.cli.columns import aligned
from stockade.cli.terminal import one_line
from stockade.gate.approval import POLICY
from stockade.gate.audit.actions import ACTION_KINDS, ActionRow

_HEADINGS = ("LOCAL TIME", "ID", "SANDBOX", "KIND", "FIRST LINE", "DECISION", "OUTCOME")
_GENERATED_LABEL = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ID_LENGTH = 8
_LONGEST_LABEL = 24
_LONGEST_CODE = 48


def lines(rows: Sequence[ActionRow]) -> Iterator[str]:
    return aligned([_HEADINGS, *map(_cells, rows)])


def verdict(kind: str, by: str, decision: Mapping[str, Any]) -> str:
    if not decision.get("allow"):
        return f"{'refused' if by == POLICY else 'denied'} by {by}"
    if by == POLICY or kind == "desktop":  # there the record does not say whether the person acted or approved
        return f"allowed by {by}"
    if kind == "control":  # nobody is asked about these, so the name is that of whoever acted
        return f"done by {by}"
    return f"approved by {by} ({'for the sandbox' if decision.get('scope') == 'sandbox' else 'once'})"


def _cells(row: ActionRow) -> tuple[str, ...]:
    label = row.sandbox_id[:_ID_LENGTH] if _GENERATED_LABEL.fullmatch(row.sandbox_id) else row.sandbox_id
    more = f" (+{row.lines - 1})" if row.lines > 1 else ""
    code = _cut(one_line(row.first_line), _LONGEST_CODE - len(more)) + more
    when = local(row.time, "%a %Y-%m-%d %H:%M:%S")
    return when, row.id[:_ID_LENGTH], _cut(label, _LONGEST_LABEL), row.kind, code, _decision(row), _outcome(row)


def _decision(row: ActionRow) -> str:
    if row.decision is not None:
        return verdict(row.kind, row.decided_by, row.decision)
    return "not answered" if row.kind in ACTION_KINDS else row.decided_by or "-"


def _outcome(row: ActionRow) -> str:
    if row.outcome:
        return f"{row.outcome} (exit {row.exit_code})" if row.exit_code else str(row.outcome)
    if row.kind in ACTION_KINDS and (row.was_refused or row.decision is None):
        return "did not run"
    return "-" if row.kind == "checkpoint" else "no end recorded"


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
