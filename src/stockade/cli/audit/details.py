"""What `stockade audit show` prints. Every field of a record appears, so a new one needs no change here."""

import json
from collections.abc import Iterator
from typing import Any

from stockade.cli.audit import table
from stockade.cli.audit.lookup import Subject
from stockade.cli.audit.times import local
from stockade.cli.listing import findings_from_json, whole_code
from stockade.cli.terminal import code_line, one_line
from stockade.gate.audit import actions
from stockade.gate.audit.log import AuditRecord

_LABEL_WIDTH = 18
_OUTPUTS = ("stdout", "stderr", "results", "error")
_TITLES = {"question": "Approval asked", "sandbox": "Sandbox started", "closed": "Sandbox closed"}


def lines(subject: Subject) -> Iterator[str]:
    records = list(subject.log.records(id=subject.id))
    if subject.sandbox and not subject.is_sandbox:
        records += subject.log.records(id=subject.sandbox, kinds=["sandbox"])
    shown: dict[str, Any] = {}
    for record in records:
        yield from _section(record, shown)
        yield ""
    if subject.is_sandbox:
        rows, _ = actions.latest(subject.log, actions.Query(sandbox=subject.sandbox), None)
        yield from table.lines(rows) if rows else ["No actions are recorded."]


def _section(record: AuditRecord, shown: dict[str, Any]) -> Iterator[str]:
    """`shown` holds the fields of earlier sections, since a question and its decision share most of theirs."""
    title = _TITLES.get(record.kind, record.kind.capitalize())
    yield one_line(f"{title}, {local(record.time, '%a %Y-%m-%d %H:%M:%S %z')} (record {record.seq})")
    fields = {"id": record.id, "sandbox_id": record.sandbox_id, **record.body}
    if "decision" in fields:
        rest = {key: value for key, value in fields["decision"].items() if key not in ("allow", "scope")}
        fields |= {"decision": table.verdict(record.kind, record.decided_by, fields["decision"]), **rest}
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
