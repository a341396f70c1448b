"""Searches the audit log for the console. All of it blocks, so call it on a thread."""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from msgspec import Meta, Struct

from stockade.errors import CloseReason
from stockade.gate.approval import POLICY
from stockade.gate.audit import actions
from stockade.gate.audit.log import AuditLog, AuditRecord
from stockade.server.console import states
from stockade.server.console.states import Life, Story
from stockade.server.credentials import SERVER

PAGE = 50

# Only `seq` has an index. So a search reads a stride at a time, and once its time is up says where to go on from.
_STRIDE = 5000
_AT_ONCE = 120  # records, each of which may hold figures
_SEARCH_SECONDS = 1.0
_READ_TIMEOUT = 15
_MOST_REMEMBERED = 256

# By a read's start and filters: where it stopped, and what it had found.
_remembered: dict[str, tuple[int, list[AuditRecord]]] = {}

Text = Annotated[str, Meta(max_length=256)]
Row = dict[str, Any]
_Seq = Annotated[int, Meta(ge=0, le=1 << 62)]
_Moment = Annotated[datetime, Meta(tz=True)]


class Search(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    text: Text | None = None
    zone: Text | None = None  # in which the page shows times
    sandbox: Text | None = None
    kind: Text | None = None
    since: _Moment | None = None
    until: _Moment | None = None
    refused: bool = False
    by_a_person: bool = False
    first: _Seq = 1  # the earliest record that can match
    # At most one of these. With none, it gives the newest.
    before: _Seq | None = None  # from the last page
    after: _Seq | None = None  # the last `through`: what has begun, been decided or ended since
    ids: Annotated[str, Meta(max_length=8000)] | None = None  # with commas: these as they are now

    def __post_init__(self) -> None:
        if self.kind and self.kind not in actions.LISTED_KINDS:
            raise ValueError(f"kind must be one of {', '.join(actions.LISTED_KINDS)}")
        if any(each and not 1970 <= each.year < 9999 for each in (self.since, self.until)):
            raise ValueError("a time must be in the years 1970 to 9998")

    def filters(self) -> dict[str, Any]:
        """For SQLite, which is quick: each action that matches has a record that passes."""
        # Only one of these, since the text may be in one record of an action and the decision in another.
        one = {"by_a_person": True} if self.by_a_person else {"refused": True} if self.refused else self._by_text()
        later = [*actions.ENDINGS, "backend"] * bool(one.get("text") or one.get("refused"))
        kinds = [*([self.kind] if self.kind else actions.LISTED_KINDS), "question", *later]
        until = None if later else self.until
        return {**one, "sandbox": self.sandbox, "kinds": kinds, "since": self.since, "until": until}

    def _by_text(self) -> dict[str, Any]:
        text = self.text or ""
        words = [each for each in re.findall(r"[^\W_]+", text) if not each.isdigit()]
        if own := [each for each in words if each.casefold() not in states.VOCABULARY]:
            return {"text": max(own, key=len)}
        fits_any_row = text.casefold() in states.USUAL or re.sub(r"\d", "0", text) in "0000-00-00 00:00:00"
        return {} if fits_any_row else {"text": text, "or_unusual": True}

    def matches(self, row: Row, story: Story) -> bool:
        moment, ending = datetime.fromisoformat(row["time"]), story.ending.body if story.ending else {}
        if (self.kind and row["kind"] != self.kind) or row["seq"] < self.first:
            return False
        if (self.since and moment < self.since) or (self.until and moment >= self.until):
            return False
        if self.refused and (story.decision or {}).get("allow", True) and not ending.get("denials"):
            return False
        if self.by_a_person and row["decided_by"] in ("", POLICY, SERVER):
            return False
        if not self.text:
            return True
        shown = [row[name] for name in ("id", "sandbox_id", "kind", "first_line", "decided_by", "notes")]
        shown += [row[name]["text"] for name in ("verdict", "result") if row[name]]
        shown += [f"{moment.astimezone(_zone(self.zone)):%Y-%m-%d %H:%M:%S}", story.opening.body, ending]
        wanted = self.text.casefold()
        return any(wanted in each.casefold() for each in _texts(shown))


@dataclass(frozen=True)
class Page:
    rows: list[Row]  # newest first
    before: int | None  # None once there is nothing earlier
    through: int = 0  # the last record that it accounts for
    is_behind: bool = False  # whether the log goes on after that


class History:
    """The log, up to the record that was its last when this was made."""

    def __init__(self) -> None:
        self._log, self.seqs = AuditLog(timeout=_READ_TIMEOUT), range(1, 1)
        with contextlib.suppress(FileNotFoundError):  # the first sandbox makes it
            if os.stat(self._log.path).st_size and (ends := [*self._ends()]):
                self.seqs, self._first_hash = range(ends[0].seq, ends[-1].seq + 1), ends[0].hash

    def _ends(self) -> Iterator[AuditRecord]:
        for newest_first in (False, True):
            yield from self._log.records(newest_first=newest_first, limit=1)

    def search(self, wanted: Search) -> Page:
        if wanted.ids:
            stories = self.stories(wanted.ids.split(","), range(wanted.first, self.seqs.stop))
            return Page([row for row, _ in self.rows(stories.values())], None)
        return self._earlier(wanted) if wanted.after is None else self._later(wanted, wanted.after)

    def _earlier(self, wanted: Search) -> Page:
        first, start = max(self.seqs.start, wanted.first), min(self.seqs.stop, wanted.before or self.seqs.stop)
        rows: dict[str, Row] = {}
        stop, deadline = start, time.monotonic() + _SEARCH_SECONDS
        while stop > first and len(rows) < PAGE and (stop == start or time.monotonic() < deadline):
            part = range(max(stop - _STRIDE, first), stop)
            hits = self._read(part, **wanted.filters(), newest_first=True, limit=_AT_ONCE)
            found, stop = self._matching(hits, wanted), hits[-1].seq if len(hits) == _AT_ONCE else part.start
            for hit in (each for each in hits if each.id in found and found[each.id]["seq"] < start):
                if hit.id not in rows and len(rows) == PAGE:
                    stop = hit.seq + 1
                    break
                rows[hit.id] = found[hit.id]
        return Page(_newest_first(rows.values()), stop if stop > first else None, self.seqs.stop - 1)

    def _later(self, wanted: Search, after: int) -> Page:
        part = range(after + 1, min(after + 1 + 10 * _STRIDE, self.seqs.stop))
        hits = self._read(part, sandbox=wanted.sandbox, limit=_AT_ONCE)
        through = hits[-1].seq if len(hits) == _AT_ONCE else part.stop - 1
        return Page(_newest_first(self._matching(hits, wanted).values()), None, through, through + 1 < self.seqs.stop)

    def _matching(self, hits: Sequence[AuditRecord], wanted: Search) -> dict[str, Row]:
        found = self.rows(self.stories_of([each for each in hits if each.kind != "lookup"]).values())
        return {row["id"]: row for row, story in found if wanted.matches(row, story)}

    def stories_of(self, records: Sequence[AuditRecord]) -> dict[str, Story]:
        seqs = [each.seq for each in records] or [1]
        return self.stories({each.id for each in records}, range(min(seqs), max(seqs) + 1))

    def stories(self, ids: Iterable[str], around: range) -> dict[str, Story]:
        """It looks far from `around` only for the records that are still missing."""
        ids, near = sorted(ids), range(max(around.start - _STRIDE, 1), min(around.stop + _STRIDE, self.seqs.stop))
        records = self._read(near, ids=ids) if ids else []
        stop, size = near.start, _STRIDE
        while stop > self.seqs.start and (missing := set(ids) - {each.id for each in records if states.opens(each)}):
            records += self._read(range(max(stop - size, 1), stop), ids=sorted(missing))
            stop, size = stop - size, 4 * size
        if unsure := [name for name, story in states.stories_in(records).items() if _may_go_on(story)]:
            records += self._read(range(near.stop, self.seqs.stop), ids=unsure)
        return states.stories_in(records)

    def rows(self, stories: Iterable[Story]) -> list[tuple[Row, Story]]:
        stories = list(stories)
        unfinished = [each.opening for each in stories if not each.is_over]
        earliest = min((each.seq for each in unfinished), default=1)
        sandboxes = self.stories({each.sandbox for each in unfinished}, range(earliest, self.seqs.stop))
        lives = {name: each.life for name, each in sandboxes.items()}
        found = [(_row(each, lives.get(each.opening.sandbox, "unknown")), each) for each in stories]
        for row, story in found:
            if story.is_sandbox and row["is_live"] and self._is_paused(story.opening):
                row["result"] = states.Phrase.PAUSED()
        return found

    def _is_paused(self, start: AuditRecord) -> bool:
        """Any call resumes a sandbox, so it is paused if that is its last action."""
        last = self.last(start.seq, sandbox=start.sandbox, kinds=actions.ACTION_KINDS)
        return last is not None and (last.kind, last.body.get("code")) == ("control", "pause")

    def last(self, first: int = 1, **filters: Any) -> AuditRecord | None:
        return next(iter(self.since(first, 1, **filters)), None)

    def since(self, first: int, limit: int | None, **filters: Any) -> list[AuditRecord]:
        """The newest first."""
        return self._read(range(first, self.seqs.stop), newest_first=True, limit=limit, **filters)

    def record(self, seq: int) -> AuditRecord | None:
        return next(iter(self._read(range(seq, seq + 1))), None)

    def action(self, name: str) -> Row | None:
        found = self.rows(self.stories([name], self.seqs[-1:]).values())
        return found[0][0] if found else None

    def _read(self, seqs: range, **filters: Any) -> list[AuditRecord]:
        """Records never change, so a long read that a poll repeats goes on from where it stopped."""
        if not (self.seqs and seqs):
            return []
        key = repr((self._first_hash, seqs.start, filters))
        stop, known = _remembered.get(key, (seqs.start, []))
        stop, known = (stop, known) if stop <= seqs.stop else (seqs.start, [])
        new = list(self._log.records(seqs=range(stop, seqs.stop), **filters)) if stop < seqs.stop else []
        found = (new + known if filters.get("newest_first") else known + new)[: filters.get("limit")]
        if len(seqs) > 3 * _STRIDE and len(found) <= _AT_ONCE:
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            _remembered[key] = seqs.stop, found[:]
        return found


def _row(story: Story, life: Life) -> Row:
    opening, ending, row = story.opening, story.ending, actions.row_of(story.opening)
    if ending:
        row.outcome, row.exit_code = actions.ending_of(ending)
    if opening.kind == "connection":
        row.first_line += str(opening.body.get("path", ""))[: actions.LONGEST_FIRST_LINE]
    is_open = not story.is_over and life in ("alive", "unknown")
    return {
        **vars(row),
        "seq": opening.seq,
        "ending_seq": ending and ending.seq,
        "verdict": states.verdict(story, life),
        "result": states.result(story, life),
        "notes": states.notes(story),
        "backend": opening.body.get("backend"),
        "is_live": is_open and life == "alive",
        "may_change": is_open or (story.is_sandbox and row.outcome == CloseReason.SAVED),
    }


def _may_go_on(story: Story) -> bool:
    """A sandbox that was saved can be killed later, and one that crashed can be rolled back."""
    if story.is_sandbox and story.ending:
        return story.ending.body.get("reason") not in (None, CloseReason.CLOSED, CloseReason.LIFETIME)
    return not story.is_over


def _newest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row["seq"])


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, dict):
        yield from _texts([each for name, each in value.items() if name != "figures"])
        yield from _texts(list(value["metadata"]) if isinstance(value.get("metadata"), dict) else None)


def _zone(name: str | None) -> tzinfo:
    with contextlib.suppress(LookupError, ValueError, OSError):
        return ZoneInfo(name or "UTC")
    return UTC
