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
_READ_TIMEOUT = 15

Text = Annotated[str, Meta(max_length=256)]
_Seq = Annotated[int, Meta(ge=1, le=1 << 62)]
_Moment = Annotated[datetime, Meta(tz=True)]


class Search(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    text: Text | None = None
    sandbox: Text | None = None
    kind: Text | None = None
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
    end = newest.seq + 1
    ids, before = _matches(log, wanted, range(max(oldest.seq, wanted.first), min(end, wanted.before or end)))
    # In two parts, because SQLite looks for one record more than is taken, and the earlier part is seldom needed.
    split = max((before or wanted.first) - _STRIDE, 1)
    parts = (log.records(ids=ids, seqs=each, newest_first=True) for each in (range(split, end), range(1, split)))
    folded = actions.fold(itertools.chain.from_iterable(parts), actions.LISTED_KINDS)
    rows = [
        {**vars(each.row), "seq": each.seq, "ending_seq": each.ending_seq}
        for each in itertools.islice(folded, len(ids))
        if each.row.kind in wanted.kinds
    ]
    return Page(rows, before)


def sandbox(name: str) -> dict[str, Any] | None:
    """The latest sandbox with that id or label. The record of its start may have been pruned."""
    log = _log()
    if log is None or (last := _first(log, sandbox=name, newest_first=True)) is None or not last.sandbox:
        return None
    start = _first(log, sandbox=last.sandbox, kinds=["sandbox"], seqs=range(1, last.seq + 1), newest_first=True)
    first, about = (start.seq, start.body) if start else (1, {})
    closed = _first(log, sandbox=last.sandbox, kinds=["closed"], seqs=range(first, last.seq + 1), newest_first=True)
    return {
        "sandbox": last.sandbox,
        "sandbox_id": last.sandbox_id,
        "first": first,
        "started_at": start and start.time,
        "backend": about.get("backend"),
        "policy": about.get("policy"),
        "metadata": about.get("metadata", {}),
        "ending": closed and {**closed.body, "time": closed.time},
    }


def record(seq: int) -> AuditRecord | None:
    log = _log()
    return _first(log, seqs=range(seq, seq + 1)) if log else None


def _matches(log: AuditLog, wanted: Search, within: range) -> tuple[list[str], int | None]:
    # Output and refused connections are in an action's ending. A timeline must also hear when an old action ends.
    with_endings = wanted.text or wanted.refused or (wanted.sandbox and not wanted.kind)
    kinds = [*wanted.kinds, "question", *(actions.ENDINGS if with_endings else ())]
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
    return next(log.records(**filters, limit=1), None)


def _log() -> AuditLog | None:
    """None until the first sandbox has made it."""
    log = AuditLog(timeout=_READ_TIMEOUT)
    with contextlib.suppress(FileNotFoundError):
        if os.stat(log.path).st_size:
            return log
    return None
