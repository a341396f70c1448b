"""Finds an action or a sandbox from the start of its id."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stockade.cli.exits import UsageError
from stockade.gate.audit.log import AuditLog, AuditRecord

_MOST_NAMED = 5


@dataclass(frozen=True)
class Subject:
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
