"""Reads, verifies and prunes the audit log."""

import contextlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from stockade.errors import AuditError, InvalidArgument
from stockade.gate.audit import store
from stockade.gate.audit.trail import new_id

_TIMEOUT = 30
# Pruning lets go of the write lock this often, so that sandboxes can go on.
_PRUNED_AT_ONCE = 20_000
_COLUMNS = "seq, time, kind, id, sandbox, sandbox_id, decided_by, body, hash"
# The raw body is tried first, being quick; the parsed one then rules out our own keys and the figures' Base64.
_HOLDS_TEXT = """(
    instr(lower(id || ' ' || sandbox_id || ' ' || decided_by), lower(?))
    OR instr(lower(body), lower(?)) AND EXISTS (
        SELECT 1 FROM json_tree(body) AS part
        WHERE part.type = 'text' AND part.path NOT LIKE '$.figures%' AND instr(lower(part.atom), lower(?))
    )
)"""
_REFUSED = "(json_extract(body, '$.decision.allow') = 0 OR json_array_length(body, '$.denials') > 0)"


@dataclass(frozen=True)
class AuditRecord:
    seq: int
    time: str
    kind: str
    id: str
    sandbox: str
    sandbox_id: str
    decided_by: str
    body: dict[str, Any]
    hash: str

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


@dataclass(frozen=True)
class Verification:
    records: int  # how many were found whole
    head: str  # the hash of the last of those
    problem: str | None = None
    pruned: int = 0  # how many records came before the first, and are vouched for by nothing

    @property
    def ok(self) -> bool:
        return self.problem is None

    def __bool__(self) -> bool:
        return self.ok


class AuditLog:
    """The log under STOCKADE_HOME, or the one at `path`."""

    def __init__(self, path: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> None:
        """With `timeout`, a read that takes more seconds than that raises AuditError."""
        self.path = store.default_path() if path is None else os.fspath(path)
        self._timeout = timeout

    def records(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        sandbox: str | None = None,
        by: str | None = None,
        kinds: Sequence[str] = (),
        metadata: Mapping[str, str] | None = None,
        id: str | None = None,
        ids: Sequence[str] | None = None,
        seqs: range | None = None,
        text: str | None = None,
        refused: bool = False,
        by_a_person: bool = False,
        newest_first: bool = False,
        limit: int | None = None,
    ) -> Iterator[AuditRecord]:
        """The records that pass every filter given. `id` may be the start of one; a naive time is local time.

        `by` gives all the records of the actions that this person decided, and `metadata` all those of the
        sandboxes that have these values. `text` is sought in names and values, whatever the case of ASCII letters.
        `refused` keeps denied actions, and the outcomes of those in which a rule refused something.
        """
        filters: list[tuple[str, Sequence[object]]] = [("1", ())]
        if since is not None:
            filters.append(("time >= ?", [_timestamp("since", since)]))
        if until is not None:
            filters.append(("time < ?", [_timestamp("until", until)]))
        if sandbox is not None:
            filters.append(("? IN (sandbox_id, sandbox)", [sandbox]))
        if by is not None:
            filters.append(("id IN (SELECT id FROM records WHERE decided_by = ?)", [by]))
        if kinds:
            filters.append((f"kind IN ({', '.join('?' * len(kinds))})", kinds))
        if id is not None:
            filters.append(("substr(id, 1, length(?)) = ?", [id, id]))
        if ids is not None:
            filters.append(("id IN (SELECT value FROM json_each(?))", [json.dumps(list(ids))]))
        if seqs is not None:
            filters.append(("seq >= ? AND seq < ?", [seqs.start, seqs.stop]))
        if text:
            filters.append((_HOLDS_TEXT, [text, json.dumps(text)[1:-1], text]))
        if refused:
            filters.append((_REFUSED, ()))
        if by_a_person:
            filters.append(("decided_by NOT IN ('', 'policy')", ()))
        for pair in (metadata or {}).items():
            having = "SELECT sandbox FROM records, json_each(body, '$.metadata') AS each"
            filters.append((f"sandbox IN ({having} WHERE each.key = ? AND CAST(each.value AS TEXT) = ?)", pair))
        query = f"SELECT {_COLUMNS} FROM records WHERE {' AND '.join(clause for clause, _ in filters)} ORDER BY seq"
        values = [*(value for _, given in filters for value in given), -1 if limit is None else limit]
        with self._open() as database:
            for row in database.execute(f"{query} {'DESC' if newest_first else 'ASC'} LIMIT ?", values):
                yield _record(row)

    def verify(self, head: str | None = None) -> Verification:
        """Checks the whole chain. Only a `head` saved elsewhere can show a cut tail or a rewritten chain."""
        with self._open() as database:
            database.execute("BEGIN")  # one snapshot, whatever is written or pruned meanwhile
            return _verify(database, head and head.strip().lower())

    def prune(self, before: datetime) -> int:
        """Removes the records from before that time, and returns how many. A checkpoint takes their place."""
        limit = _timestamp("before", before)
        if not (verification := self.verify()):
            raise AuditError(f"Nothing was pruned, since that would hide this: {verification.problem}")
        with self._open() as database:
            database.execute("PRAGMA secure_delete = ON")
            first, last = database.execute("SELECT min(seq), max(seq) FROM records").fetchone()
            kept = database.execute("SELECT min(seq) FROM records WHERE time >= ?", [limit]).fetchone()[0]
            through = (kept - 1 if kept else last) or 0
            removed = 0
            for start in range(first or 1, through + 1, _PRUNED_AT_ONCE):
                removed += _prune_through(database, min(through, start + _PRUNED_AT_ONCE - 1), limit)
                time.sleep(0.01)
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # or the text would linger in the side file
        return removed

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(store.connect(self.path, create=False, timeout=_TIMEOUT)) as database:
                if self._timeout is not None:
                    deadline = time.monotonic() + self._timeout
                    database.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
                yield database
        except (sqlite3.Error, UnicodeError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
                raise AuditError(f"Reading the audit log took over {self._timeout} s. Ask for less.") from error
            raise AuditError(f"Cannot read the audit log {self.path}: {error}.") from error


def _verify(database: sqlite3.Connection, saved_head: str | None) -> Verification:
    try:
        last, previous = _start_of_chain(database)
    except (ValueError, KeyError, TypeError):
        return Verification(0, store.GENESIS, "The latest checkpoint was edited.")
    pruned, count, found_head = last, 0, saved_head in (None, previous)
    for seq, when, *columns, stored in database.execute(f"SELECT {_COLUMNS} FROM records ORDER BY seq"):
        if seq != last + 1:
            return Verification(count, previous, f"Record {last + 1} was removed or moved: the next is {seq}.")
        is_text = all(isinstance(each, str) for each in (when, *columns))
        if not is_text or stored != store.chain_hash(previous, seq, when, store.Entry(*columns)):
            return Verification(count, previous, f"Record {seq} was edited or moved: its hash does not match.")
        last, previous, count = seq, stored, count + 1
        found_head |= stored == saved_head
    if not count:
        return Verification(0, previous, "The log holds no records, not even a checkpoint: they were all removed.")
    if not found_head:
        pruning = f", or it was among the {pruned} records that were pruned" if pruned else ""
        return Verification(count, previous, f"The saved head is not in the chain: it was cut or rewritten{pruning}.")
    return Verification(count, previous, pruned=pruned)


def _start_of_chain(database: sqlite3.Connection) -> tuple[int, str]:
    """The checkpoint is a record of the chain itself, so it is verified along with the rest."""
    query = "SELECT body FROM records WHERE kind = ? ORDER BY seq DESC LIMIT 1"
    row = database.execute(query, [store.CHECKPOINT]).fetchone()
    checkpoint: dict[str, Any] = json.loads(row[0]) if row else {"through": 0, "through_hash": store.GENESIS}
    return int(checkpoint["through"]), str(checkpoint["through_hash"])


def _prune_through(database: sqlite3.Connection, through: int, before: str) -> int:
    with store.writing(database):
        row = database.execute("SELECT hash FROM records WHERE seq = ?", [through]).fetchone()
        if row is None:  # another prune got there first
            return 0
        body = json.dumps({"through": through, "through_hash": row[0], "before": before})
        store.append(database, store.Entry(store.CHECKPOINT, new_id(), "", "", store.user_name(), body))
        return database.execute("DELETE FROM records WHERE seq <= ?", [through]).rowcount


def _timestamp(name: str, moment: object) -> str:
    if not isinstance(moment, datetime):
        raise InvalidArgument(f"{name} must be a datetime, not {type(moment).__name__}.")
    return store.timestamp(moment)


def _record(row: Sequence[Any]) -> AuditRecord:
    try:
        body = dict(json.loads(row[7]))
    except (ValueError, TypeError):
        raise AuditError(f"Record {row[0]} of the audit log is damaged. Run `stockade audit verify`.") from None
    return AuditRecord(row[0], row[1], row[2], row[3], row[4], row[5], row[6], body, row[8])
