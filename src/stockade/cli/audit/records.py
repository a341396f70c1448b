"""Finds actions and sandboxes in the audit log, and lays their records out for a person."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from stockade.cli.exits import UsageError
from stockade.cli.listing import findings_from_json, whole_code
from stockade.cli.printing import aligned, code_line, one_line
from stockade.gate.approval import HOST_GRANT, POLICY
from stockade.gate.audit import actions
from stockade.gate.audit.actions import ACTION_KINDS, ActionRow
from stockade.gate.audit.log import AuditLog, AuditRecord

_MOST_NAMED = 5
_HEADINGS = ("LOCAL TIME", "ID", "SANDBOX", "KIND", "FIRST LINE", "DECISION", "OUTCOME")
_GENERATED_LABEL = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ID_LENGTH = 8
_LONGEST_LABEL = 24
_LONGEST_CODE = 48
_LABEL_WIDTH = 18
_OUTPUTS = ("stdout", "stderr", "results", "error")
_TITLES = {
    "question": "Approval asked",
    "backend": "Running on",
    "sandbox": "Sandbox started",
    "closed": "Sandbox closed",
}


class Subject(NamedTuple):
    log: AuditLog
    id: str
    sandbox: str  # the unique id of the sandbox that it is, or happened in; empty for a checkpoint

    @property
    def is_sandbox(self) -> bool:
        return self.id == self.sandbox

    def records(self) -> Iterator[AuditRecord]:
        """All of a sandbox's, or an action's after that of its sandbox's start."""
        if self.is_sandbox:
            yield from self.log.records(sandbox=self.sandbox)
            return
        if self.sandbox:
            yield from self.log.records(id=self.sandbox, kinds=["sandbox"])
        yield from self.log.records(id=self.id)


def find(log: AuditLog, name: str) -> Subject:
    if not name:
        raise UsageError("Give an id from `stockade audit list`.")
    # A label given in full wins over the ids that happen to start with it.
    found = {record.sandbox: record.sandbox for record in log.records(sandbox=name)}
    if not found:
        for record in log.records(id=name.lower()):
            found[record.id] = record.sandbox
            if len(found) > _MOST_NAMED:
                break
        for record in _starting_with(name, log.records(kinds=["sandbox"] if found else [])):
            found[record.sandbox] = record.sandbox
    if not found:
        raise UsageError(f"No action or sandbox in the audit log has an id that starts with {name}.")
    _require_one(name, found)
    return Subject(log, *found.popitem())


def full_sandbox_name(log: AuditLog, name: str) -> str:
    """The label or unique id that starts with `name`, or else `name` as it is."""
    if next(log.records(sandbox=name), None):
        return name
    for kinds in (["sandbox"], []):  # the record of its start may have been pruned
        matches = _starting_with(name, log.records(kinds=kinds))
        if names := {each.sandbox_id if each.sandbox_id.startswith(name) else each.sandbox for each in matches}:
            _require_one(name, names)
            return names.pop()
    return name


def _starting_with(name: str, records: Iterable[AuditRecord]) -> Iterator[AuditRecord]:
    return (each for each in records if each.sandbox_id.startswith(name) or each.sandbox.startswith(name))


def _require_one(name: str, matches: Iterable[str]) -> None:
    if len(ids := sorted(matches)) > 1:
        more = " and more" if len(ids) > _MOST_NAMED else ""
        raise UsageError(f"{name} is ambiguous: it could be {', '.join(ids[:_MOST_NAMED])}{more}.")


def table(rows: Sequence[ActionRow]) -> Iterator[str]:
    return aligned([_HEADINGS, *map(_cells, rows)])


def _verdict(kind: str, code: str, by: str, decision: Mapping[str, Any]) -> str:
    if not decision.get("allow"):
        return f"{'refused' if by == POLICY else 'denied'} by {by}"
    if by == POLICY or kind == "desktop":  # there the record does not say whether the person acted or approved
        return f"allowed by {by}"
    if kind == "control" and not code.startswith(HOST_GRANT):  # nobody is asked, so the name is that of whoever acted
        return f"done by {by}"
    return f"approved by {by} ({'for the sandbox' if decision.get('scope') == 'sandbox' else 'once'})"


def _cells(row: ActionRow) -> tuple[str, ...]:
    label = row.sandbox_id[:_ID_LENGTH] if _GENERATED_LABEL.fullmatch(row.sandbox_id) else row.sandbox_id
    more = f" (+{row.lines - 1})" if row.lines > 1 else ""
    code = _cut(one_line(row.first_line), _LONGEST_CODE - len(more)) + more
    when = _local_time(row.time, "%a %Y-%m-%d %H:%M:%S")
    return when, row.id[:_ID_LENGTH], _cut(label, _LONGEST_LABEL), row.kind, code, _decision(row), _outcome(row)


def _decision(row: ActionRow) -> str:
    if row.decision is not None:
        return _verdict(row.kind, row.first_line, row.decided_by, row.decision)
    return "not answered" if row.kind in ACTION_KINDS else row.decided_by or "-"


def _outcome(row: ActionRow) -> str:
    if row.outcome:
        return f"{row.outcome} (exit {row.exit_code})" if row.exit_code else str(row.outcome)
    if row.kind in ACTION_KINDS and (row.was_refused or row.decision is None):
        return "did not run"
    return "-" if row.is_instant else "no end recorded"


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def details(subject: Subject) -> Iterator[str]:
    """What `stockade audit show` prints. Every field of a record appears, so a new one needs no change here."""
    records = list(subject.log.records(id=subject.id))
    if subject.sandbox and not subject.is_sandbox:
        records += subject.log.records(id=subject.sandbox, kinds=["sandbox", "backend"])
    shown: dict[str, Any] = {}
    for record in records:
        yield from _section(record, shown)
        yield ""
    if subject.is_sandbox:
        rows, _ = actions.latest(subject.log, actions.Query(sandbox=subject.sandbox), None)
        yield from table(rows) if rows else ["No actions are recorded."]


def _section(record: AuditRecord, shown: dict[str, Any]) -> Iterator[str]:
    """`shown` holds the fields of earlier sections, since a question and its decision share most of theirs."""
    title = _TITLES.get(record.kind, record.kind.capitalize())
    yield one_line(f"{title}, {_local_time(record.time, '%a %Y-%m-%d %H:%M:%S %z')} (record {record.seq})")
    fields = {"id": record.id, "sandbox_id": record.sandbox_id, **record.body}
    if "decision" in fields:
        rest = {key: value for key, value in fields["decision"].items() if key not in ("allow", "scope")}
        verdict = _verdict(record.kind, str(fields.get("code")), record.decided_by, fields["decision"])
        fields |= {"decision": verdict, **rest}
    elif record.decided_by:
        fields["by"] = record.decided_by
    for name, value in fields.items():
        if value not in (None, "", [], {}) and shown.get(name) != value:
            yield from _field(name, value, record)
    shown.update(fields)


def _field(name: str, value: Any, record: AuditRecord) -> Iterator[str]:
    if name == "code":
        block = whole_code(value, findings_from_json(record.body.get("findings", ())), indent=4)
    elif name == "findings":
        block = list(map(str, findings_from_json(value)))
    elif name == "figures":
        block = [f"{each['mime']}, {len(each['data']) * 3 // 4:,} bytes (--json has it in Base64)" for each in value]
    elif name in _OUTPUTS:
        # The margin keeps the sandbox's output from passing for a field.
        block = [f"| {line}" for line in str(value).removesuffix("\n").split("\n")]
    elif isinstance(value, dict):
        block = [f"{key:<{_LABEL_WIDTH - 2}} {_plain(each)}" for key, each in value.items()]
    elif isinstance(value, list) and isinstance(value[0], dict):
        block = ["  ".join(map(_plain, each.values())) for each in value]
    else:
        yield one_line(f"  {name:<{_LABEL_WIDTH}} {_plain(value)}")
        return
    yield one_line(f"  {name}")
    yield from (f"    {code_line(line)}" for line in block)


def _plain(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _local_time(timestamp: str, form: str) -> str:
    """A record's time, for a person. What is not a time, as in an edited log, is shown as it is."""
    try:
        return datetime.fromisoformat(timestamp).astimezone().strftime(form)
    except (ValueError, TypeError, OverflowError):
        return str(timestamp)
