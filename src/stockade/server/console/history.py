"""Searches the audit log for the console. All of it blocks, so call it on a thread."""

import contextlib
import itertools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct

from stockade.gate.audit import actions
from stockade.gate.audit.log import AuditLog, AuditRecord

PAGE = 50

# A search reads so many records at a time, and once its time is up says where to go on from.
_STRIDE = 5000
_SEARCH_SECONDS = 1.5
_LONGEST_READ = 15

_Text = Annotated[str, Meta(max_length=256)]
_Seq = Annotated[int, Meta(ge=1, le=1 << 62)]
_Moment = Annotated[datetime, Meta(tz=True)]


class Search(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    text: _Text | None = None
    sandbox: _Text | None = None
    kind: _Text | None = None
    since: _Moment | None = None
    until: _Moment | None = None
    refused: bool = False
    by_a_person: bool = False
    first: _Seq = 1  # the earliest record that can match
    before: _Seq | None = None  # from the last page

    def __post_init__(self) -> None:
        if self.kind and self.kind not in actions.LISTED_KINDS:
            raise ValueError(f"kind must be one of {', '.join(actions.LISTED_KINDS)}")
        if any(each and not 1970 <= each.year < 9999 for each in (self.since, self.until)):
            raise ValueError("a time must be in the years 1970 to 9998")

    @property
    def kinds(self) -> Sequence[str]:
        return [self.kind] if self.kind else actions.LISTED_KINDS


@dataclass(frozen=True)
class Page:
    rows: list[dict[str, Any]]  # newest first; an action whose records straddle two pages is on both
    before: int | None  # None once there is nothing earlier


def search(wanted: Search) -> Page:
    log = _log()
    if log is None or (newest := _first(log, newest_first=True)) is None:
        return Page([], None)
    oldest = _first(log) or newest
    stop = min(newest.seq + 1, wanted.before or newest.seq + 1)
    ids, before = _matches(log, wanted, range(max(oldest.seq, wanted.first), stop))
    folded = actions.fold(log.records(ids=ids, newest_first=True), actions.LISTED_KINDS)
    rows = [
        {**vars(each.row), "seq": each.seq, "ending_seq": each.ending_seq}
        for each in itertools.islice(folded, len(ids))  # which spares reading the rest of the log
        if each.row.kind in wanted.kinds
    ]
    return Page(rows, before)


def sandbox(name: str) -> dict[str, Any] | None:
    """The latest sandbox with that id or label. The record of its start may have been pruned."""
    log = _log()
    if log is None or (last := _first(log, sandbox=name, newest_first=True)) is None or not last.sandbox:
        return None
    start = ending = None
    for found in log.records(sandbox=last.sandbox, kinds=["sandbox", "closed"], newest_first=True):
        if found.kind == "sandbox":
            start = found
            break
        ending = {**found.body, "time": found.time}
    about = start.body if start else {}
    return {
        "sandbox": last.sandbox,
        "sandbox_id": last.sandbox_id,
        "first": start.seq if start else 1,
        "started_at": start and start.time,
        "backend": about.get("backend"),
        "policy": about.get("policy"),
        "metadata": about.get("metadata", {}),
        "ending": ending,
    }


def record(seq: int) -> AuditRecord | None:
    log = _log()
    return _first(log, seqs=range(seq, seq + 1)) if log else None


def _matches(log: AuditLog, wanted: Search, within: range) -> tuple[list[str], int | None]:
    # Output and refused connections are in an action's ending.
    kinds = [*wanted.kinds, "question", *(actions.ENDINGS if wanted.text or wanted.refused else ())]
    ids: dict[str, None] = {}
    deadline = time.monotonic() + _SEARCH_SECONDS
    for stop in range(within.stop, within.start, -_STRIDE):
        for found in log.records(
            seqs=range(max(stop - _STRIDE, within.start), stop),
            kinds=kinds,
            text=wanted.text,
            sandbox=wanted.sandbox,
            since=wanted.since,
            until=wanted.until,
            refused=wanted.refused,
            by_a_person=wanted.by_a_person,
            newest_first=True,
        ):
            if found.id not in ids and len(ids) == PAGE:
                return list(ids), found.seq + 1
            ids[found.id] = None
        if time.monotonic() > deadline and stop - _STRIDE > within.start:
            return list(ids), stop - _STRIDE
    return list(ids), None


def _first(log: AuditLog, **filters: Any) -> AuditRecord | None:
    return next(log.records(**filters), None)


def _log() -> AuditLog | None:
    """None until the first sandbox has made it."""
    log = AuditLog(timeout=_LONGEST_READ)
    with contextlib.suppress(FileNotFoundError):
        if os.stat(log.path).st_size:
            return log
    return None
