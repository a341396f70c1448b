"""The log's format: its file, its schema and its hash chain."""

import contextlib
import errno
import functools
import hashlib
import json
import os
import sqlite3
import stat
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from stockade import home
from stockade.errors import AuditError

SCHEMA_VERSION = 1
GENESIS = "0" * 64
CHECKPOINT = "checkpoint"
ROTATED = "rotated"  # the last record of a file that is no longer written to

_SCHEMA = """
CREATE TABLE records (
    seq INTEGER PRIMARY KEY,
    time TEXT NOT NULL,
    kind TEXT NOT NULL,
    id TEXT NOT NULL,
    sandbox TEXT NOT NULL,
    sandbox_id TEXT NOT NULL,
    decided_by TEXT NOT NULL,
    body TEXT NOT NULL,
    hash TEXT NOT NULL
)"""
_HEAD = "SELECT seq, hash FROM records ORDER BY seq DESC LIMIT 1"
# If the chain has moved on, the hash is NULL and the row is left out. INSERT ... SELECT would take a temporary table.
_APPEND = f"""
INSERT OR IGNORE INTO records
VALUES (?, ?, ?, ?, ?, ?, ?, ?, CASE coalesce((SELECT hash FROM ({_HEAD})), '{GENESIS}') WHEN ? THEN ? END)"""

Head = tuple[int, str]  # the last record's place and hash


class Sealed(AuditError):
    """The file was rotated, so it takes no more records."""


class Entry(NamedTuple):
    """A record before it has a place in the chain."""

    kind: str
    id: str  # shared by an action's question, decision and outcome
    sandbox: str  # unique, where sandbox_id is only a label
    sandbox_id: str
    decided_by: str
    body: str  # JSON


def new_id() -> str:
    return os.urandom(16).hex()


def own_entry(kind: str, body: dict[str, Any]) -> Entry:
    """About the log itself."""
    return Entry(kind, new_id(), "", "", user_name(), json.dumps(body))


def default_path() -> str:
    return os.path.join(home.state_folder(), "audit.db")


def user_name() -> str:
    """The account that this process runs as, by its id: anyone can set LOGNAME."""
    return _name_of(os.geteuid()) if hasattr(os, "geteuid") else os.environ.get("USERNAME", "unknown")


@functools.cache
def _name_of(uid: int) -> str:
    import pwd

    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def timestamp(moment: datetime) -> str:
    """Fixed-width UTC, so that text order is time order."""
    return moment.astimezone(UTC).isoformat("T", "microseconds")[:-6] + "Z"


def chain_hash(previous: str, seq: int, time: str, entry: Entry) -> str:
    columns = ", ".join(map(json.encoder.encode_basestring_ascii, (time, *entry[:-1])))  # as json.dumps, but quicker
    return hashlib.sha256(f"{previous}\n[{seq}, {columns}]\n{entry.body}".encode()).hexdigest()


def connect(path: str, *, create: bool, timeout: float, options: str = "mode=rw") -> sqlite3.Connection:
    if create:
        make_file(path)
        keep_private(path)
    elif not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    address = f"{Path(path).absolute().as_uri()}?{options}"
    database = sqlite3.connect(address, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True)
    try:
        if "vfs=unix-none" in options:  # the side file's index is then built in memory
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version == 0 and create:
            _create_schema(database)
        elif version != SCHEMA_VERSION:
            cure = "Upgrade Stockade" if version > SCHEMA_VERSION else "It is empty or not ours: move it away"
            raise AuditError(f"The audit log {path} has format {version}, not {SCHEMA_VERSION}. {cure}.")
        # A commit is in the kernel's hands when it returns, so no kill can lose it. Only a power cut can.
        database.execute("PRAGMA synchronous = NORMAL")
        # Each checkpoint waits for the disk three times, whatever its size.
        database.execute("PRAGMA wal_autocheckpoint = 4000")
    except BaseException:
        database.close()
        raise
    return database


@contextlib.contextmanager
def writing(database: sqlite3.Connection) -> Iterator[None]:
    """Holds the one write lock, which is what keeps many processes on one chain."""
    database.execute("BEGIN IMMEDIATE")
    try:
        yield
        database.execute("COMMIT")
    finally:
        if database.in_transaction:
            database.execute("ROLLBACK")


def head_of(database: sqlite3.Connection) -> Head:
    head: Head = database.execute(_HEAD).fetchone() or (0, GENESIS)
    return head


def append(database: sqlite3.Connection, entry: Entry) -> Head:
    """Call inside `writing`."""
    if database.execute("SELECT kind FROM records ORDER BY seq DESC LIMIT 1").fetchone() == (ROTATED,):
        raise Sealed("That file of the audit log was rotated, so it cannot be changed. Remove it whole instead.")
    head = append_after(database, head_of(database), entry)
    assert head
    return head


def begin_chain(database: sqlite3.Connection, earlier: Head, entry: Entry) -> None:
    """Writes the first record of a file that goes on from another's last."""
    seq, time = earlier[0] + 1, timestamp(datetime.now(UTC))
    database.execute(_APPEND, (seq, time, *entry, GENESIS, chain_hash(earlier[1], seq, time, entry)))


def append_after(database: sqlite3.Connection, head: Head, entry: Entry) -> Head | None:
    """One statement, so it needs no `writing`. It writes nothing if the chain no longer ends at `head`."""
    seq, time = head[0] + 1, timestamp(datetime.now(UTC))
    digest = chain_hash(head[1], seq, time, entry)
    return (seq, digest) if database.execute(_APPEND, (seq, time, *entry, head[1], digest)).rowcount else None


def is_busy(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def is_disk_full(error: Exception, path: str) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    # SQLite reports a full disk as a plain I/O error when it cannot extend or make a side file.
    may_be_full = code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN) and _is_nearly_full(os.path.dirname(path))
    return may_be_full or code == sqlite3.SQLITE_FULL or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def cause_and_cure(error: Exception, path: str) -> str:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return "The file is damaged. `stockade audit rotate` sets it aside and starts a new one."
    if is_disk_full(error, path):
        return "Its disk is full. Free some space there; `stockade audit prune` then shrinks the log itself."
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
        return "Another process holds its lock. Resume or end that process."
    return "Check the folder's rights, or set STOCKADE_HOME to another folder."


def _is_nearly_full(folder: str) -> bool:
    import shutil

    with contextlib.suppress(OSError):
        return shutil.disk_usage(folder).free < 1 << 20
    return False


def _create_schema(database: sqlite3.Connection) -> None:
    database.execute("PRAGMA auto_vacuum = INCREMENTAL")  # so that a prune can give space back a little at a time
    database.execute("PRAGMA journal_mode = WAL")
    with writing(database):
        if database.execute("PRAGMA user_version").fetchone()[0] == 0:  # or another process was quicker
            database.execute(_SCHEMA)
            database.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")


def make_file(path: str) -> None:
    """SQLite gives its side files the mode of this one."""
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    # Never opened if it exists: closing any descriptor of it would drop this process's SQLite locks.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def keep_private(path: str) -> None:
    info = os.lstat(path)
    if not stat.S_ISREG(info.st_mode) or (hasattr(os, "geteuid") and info.st_uid != os.geteuid()):
        raise AuditError(f"The audit log {path} is not a regular file of this user's. Set STOCKADE_HOME elsewhere.")
    if info.st_mode & 0o077:
        os.chmod(path, 0o600)
