"""Reads, verifies, prunes and rotates the audit log."""

import bisect
import contextlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from stockade.errors import AuditError, InvalidArgument
from stockade.gate.audit import rotation, store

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
        OR part.path LIKE '$.metadata%' AND instr(lower(part.key), lower(?))
    )
)"""
_UNCLOSED = f"""
SELECT {_COLUMNS} FROM records WHERE seq >= ?1 AND kind = 'sandbox'
AND id NOT IN (SELECT id FROM records WHERE seq >= ?1 AND kind = 'closed' AND instr(body, '"reason":"closed"'))
ORDER BY seq"""
_REFUSED = "(json_extract(body, '$.decision.allow') = 0 OR json_array_length(body, '$.denials') > 0)"
_UNUSUAL = f"""kind NOT IN ('code', 'command', 'file', 'outcome') OR decided_by NOT IN ('', 'policy') OR {_REFUSED}
OR json_extract(body, '$.outcome') != 'ok'"""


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


class _ChainStart(NamedTuple):
    """Where a file's part of the chain begins."""

    through: int = 0
    through_hash: str = store.GENESIS
    file: str | None = None  # the rotated one that comes before it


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
        or_unusual: bool = False,
        parent: str | None = None,
        refused: bool = False,
        by_a_person: bool = False,
        newest_first: bool = False,
        limit: int | None = None,
    ) -> Iterator[AuditRecord]:
        """The records that pass every filter given. `id` may be the start of one; a naive time is local time.

        `by` gives all the records of the actions that this person decided, and `metadata` all those of the
        sandboxes that have these values. `text` is sought in names and values, whatever the case of ASCII letters.
        `or_unusual` adds to those all records but the cells, commands and file calls that simply ran.
        `refused` keeps denied actions, and the outcomes of those in which a rule refused something.
        `parent` keeps the starts of the sandboxes that came from a snapshot of that one.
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
            holds = f"({_HOLDS_TEXT} OR {_UNUSUAL})" if or_unusual else _HOLDS_TEXT
            filters.append((holds, [text, json.dumps(text)[1:-1], text, text]))
        if parent is not None:
            filters.append(("sandbox_id != ? AND json_extract(body, '$.origin.sandbox_id') = ?", [parent, parent]))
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

    def unclosed(self, since: datetime) -> list[AuditRecord]:
        """The starts since then that have no end on record, with the backend that "auto" chose. Oldest first.

        A `backend` record after the end says that a rollback revived it.
        It reads rotated files too, and nothing from before that time.
        """
        limit, found = _timestamp("since", since), list[AuditRecord]()
        later: list[tuple[AuditLog, range]] = []
        for log in self._files():
            with log._open() as database:
                seqs, is_whole = _seqs_since(database, limit)
                starts = [_record(row) for row in database.execute(_UNCLOSED, [seqs.start])]
            later.append((log, seqs))
            by_id = {start.id: start for start in starts}
            is_open = dict.fromkeys(by_id, True)
            for each, part in reversed(later) if starts else ():
                for record in each.records(kinds=["backend", "closed", "outcome"], ids=list(by_id), seqs=part):
                    is_open[record.id] = record.kind == "backend"
                    if record.kind == "backend":
                        by_id[record.id].body.update(record.body)
            found[:0] = (start for start in starts if is_open[start.id])
            if not is_whole:
                break
        return found

    def verify(self, head: str | None = None) -> Verification:
        """Checks the whole chain, through the rotated files that are still beside this one.

        Only a `head` saved elsewhere can show a cut tail or a rewritten chain.
        """
        saved = head and head.strip().lower()
        records, found_saved, newest, expected, start = 0, head is None, None, None, _ChainStart()
        for log in self._files():
            with log._open() as database:
                database.execute("BEGIN")  # one snapshot, whatever is written or pruned meanwhile
                part, start, has_saved = _verify(database, saved)
            records, found_saved, newest = records + part.records, found_saved or has_saved, newest or part.head
            problem = part.problem or (
                None if expected in (None, part.head) else "It was cut, or does not belong here."
            )
            if problem:
                return Verification(records, newest, problem if log is self else f"{log.path}: {problem}")
            expected = start.through_hash
        assert newest
        if not found_saved:
            gone = f", or it was among the {start.through} records that were pruned or moved away" * bool(start.through)
            return Verification(records, newest, f"The saved head is not in the chain: it was cut or rewritten{gone}.")
        return Verification(records, newest, pruned=start.through)

    def rotate(self) -> str:
        """Closes this file to new records and starts another, whose chain goes on from it. Gives the old one's path.

        Sandboxes may be writing meanwhile. A damaged file is set aside as it is, and the chain then starts afresh.
        """
        with self._explained("rotate"):
            os.stat(self.path)
            kept = rotation.rotate(self.path, _TIMEOUT)
        # It has another name besides only if someone has linked to it, and it then stays under that one.
        return kept or self.path

    def prune(self, before: datetime) -> int:
        """Removes the records from before that time, and returns how many. A checkpoint takes their place.

        A rotated file goes once all of its records are that old.
        """
        limit = _timestamp("before", before)
        if not (verification := self.verify()):
            raise AuditError(f"Nothing was pruned, since that would hide this: {verification.problem}")
        with self._open() as database:
            if database.execute(
                "SELECT 1 FROM records WHERE seq = ? AND kind = ?", [store.head_of(database)[0], store.ROTATED]
            ).fetchone():
                raise AuditError(f"{self.path} was rotated, so it cannot be changed. Remove it whole instead.")
        removed = sum(log._remove_if_older(limit) for log in reversed(list(self._files())[1:]))
        with self._open() as database:
            database.execute("PRAGMA secure_delete = ON")
            first, last = database.execute("SELECT min(seq), max(seq) FROM records").fetchone()
            kept = database.execute("SELECT min(seq) FROM records WHERE time >= ?", [limit]).fetchone()[0]
            through = (kept - 1 if kept else last) or 0
            for start in range(first or 1, through + 1, _PRUNED_AT_ONCE):
                removed += _prune_through(database, min(through, start + _PRUNED_AT_ONCE - 1), limit)
                database.executescript("PRAGMA incremental_vacuum")
                time.sleep(0.01)
            if database.execute("PRAGMA freelist_count").fetchone()[0]:  # an older log, which is rebuilt once
                database.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # or the text would linger in the side file
        return removed

    def _files(self) -> Iterator["AuditLog"]:
        """This one, and then the rotated ones, newest first."""
        log, seen = self, set()
        while log.path not in seen:
            seen.add(log.path)
            yield log
            with log._open() as database:
                earlier = _start_of_chain(database).file
            if not earlier or not os.path.isfile(path := os.path.join(os.path.dirname(self.path), earlier)):
                return
            log = AuditLog(path, timeout=self._timeout)

    def _remove_if_older(self, limit: str) -> int:
        with self._open() as database:
            count, latest = database.execute("SELECT count(*), max(time) FROM records").fetchone()
        if latest >= limit:
            return 0
        for suffix in ("", "-wal", "-shm"):
            with self._explained("prune"), contextlib.suppress(FileNotFoundError):
                os.unlink(self.path + suffix)
        return int(count)

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        with self._explained("read"), contextlib.closing(self._connect()) as database:
            if self._timeout is not None:
                deadline = time.monotonic() + self._timeout
                database.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
            yield database

    def _connect(self) -> sqlite3.Connection:
        if os.path.exists(self.path) and not os.access(os.path.dirname(os.path.abspath(self.path)), os.W_OK):
            # SQLite can make no side file here, so it must do with those that there are.
            has_wal, has_index = (os.path.exists(self.path + suffix) for suffix in ("-wal", "-shm"))
            options = "immutable=1" if not has_wal else "mode=ro" if has_index else "mode=ro&vfs=unix-none"
            return store.connect(self.path, create=False, timeout=_TIMEOUT, options=options)
        if self.path != (usual := store.default_path()) and os.stat(self.path).st_nlink > 1:
            rotation.finish_any_move(usual, _TIMEOUT)  # this may be where it was moved to
        is_written_to = os.path.exists(f"{self.path}-lock")
        with rotation.names_locked(self.path, _TIMEOUT) if is_written_to else contextlib.nullcontext():
            return store.connect(self.path, create=False, timeout=_TIMEOUT)

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            cure = "It is made with the first sandbox; see STOCKADE_HOME."
            raise AuditError(f"There is no audit log at {self.path}. {cure}") from None
        except (sqlite3.Error, OSError, UnicodeError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
                raise AuditError(f"Reading the audit log took over {self._timeout} s. Ask for less.") from error
            cure = store.cause_and_cure(error, self.path)
            raise AuditError(f"Cannot {verb} the audit log {self.path} ({error}). {cure}") from error


def _verify(database: sqlite3.Connection, saved_head: str | None) -> tuple[Verification, _ChainStart, bool]:
    """Of one file. Also says whether it holds the saved head."""
    try:
        start = _start_of_chain(database)
    except (ValueError, KeyError, TypeError, AttributeError):
        return Verification(0, store.GENESIS, "The latest checkpoint was edited."), _ChainStart(), False
    last, previous, _ = start
    count, has_saved, problem = 0, saved_head == previous, None
    for seq, when, *columns, stored in database.execute(f"SELECT {_COLUMNS} FROM records ORDER BY seq"):
        if seq != last + 1:
            problem = f"Record {last + 1} was removed or moved: the next is {seq}."
            break
        is_text = all(isinstance(each, str) for each in (when, *columns))
        if not is_text or stored != store.chain_hash(previous, seq, when, store.Entry(*columns)):
            problem = f"Record {seq} was edited or moved: its hash does not match."
            break
        last, previous, count = seq, stored, count + 1
        has_saved |= stored == saved_head
    if not count and not problem:
        problem = "The log holds no records, not even a checkpoint: they were all removed."
    return Verification(count, previous, problem), start, has_saved


def _start_of_chain(database: sqlite3.Connection) -> _ChainStart:
    """The checkpoint is a record of the chain itself, so it is verified along with the rest."""
    query = "SELECT body FROM records WHERE kind = ? ORDER BY seq DESC LIMIT 1"
    if not (row := database.execute(query, [store.CHECKPOINT]).fetchone()):
        return _ChainStart()
    body = json.loads(row[0])
    return _ChainStart(int(body["through"]), str(body["through_hash"]), os.path.basename(body.get("file") or ""))


def _prune_through(database: sqlite3.Connection, through: int, before: str) -> int:
    with store.writing(database):
        row = database.execute("SELECT hash FROM records WHERE seq = ?", [through]).fetchone()
        if row is None:  # another prune got there first
            return 0
        store.append(
            database, store.own_entry(store.CHECKPOINT, {"through": through, "through_hash": row[0], "before": before})
        )
        return database.execute("DELETE FROM records WHERE seq <= ?", [through]).rowcount


def _timestamp(name: str, moment: object) -> str:
    if not isinstance(moment, datetime):
        raise InvalidArgument(f"{name} must be a datetime, not {type(moment).__name__}.")
    return store.timestamp(moment)


def _seqs_since(database: sqlite3.Connection, limit: str) -> tuple[range, bool]:
    """And whether that is all of the file. Times have no index, but they rise with `seq`."""

    def time_at(seq: int) -> str:
        return str(
            database.execute("SELECT time FROM records WHERE seq >= ? ORDER BY seq LIMIT 1", [seq]).fetchone()[0]
        )

    first = database.execute("SELECT min(seq) FROM records").fetchone()[0] or 1
    seqs = range(first, store.head_of(database)[0] + 1)
    skipped = bisect.bisect_left(seqs, limit, key=time_at)
    return seqs[skipped:], not skipped


def _record(row: Sequence[Any]) -> AuditRecord:
    try:
        body = dict(json.loads(row[7]))
    except (ValueError, TypeError):
        raise AuditError(f"Record {row[0]} of the audit log is damaged. Run `stockade audit verify`.") from None
    return AuditRecord(row[0], row[1], row[2], row[3], row[4], row[5], row[6], body, row[8])
