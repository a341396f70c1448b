"""Appends to the log from the runtime's thread, without ever blocking it on another process's lock."""

import asyncio
import os
import random
import sqlite3
import threading
import time

from stockade.errors import AuditError
from stockade.gate.audit import store

_PATIENCE = 10.0
_MOST_OPEN = 8

_connections: dict[str, tuple[sqlite3.Connection, os.stat_result]] = {}
_lock = threading.RLock()  # guards _connections and their use, against a fork on another thread


async def commit(path: str, entry: store.Entry) -> None:
    """Returns once the record is committed."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            with _lock:
                database = _connection(path)
                with store.writing(database):
                    store.append(database, entry)
            return
        except (sqlite3.Error, OSError) as error:
            if isinstance(error, sqlite3.Error) and store.is_busy(error) and time.monotonic() < deadline:
                await asyncio.sleep(random.SystemRandom().uniform(0.0005, 0.005))
                continue
            _close(path)
            raise AuditError(
                f"Cannot write the audit log {path} ({error}), so the action did not run. "
                "Check the disk's space and the folder's rights, or set STOCKADE_HOME to another folder."
            ) from error


def close_all() -> None:
    for path in list(_connections):
        _close(path)


def _connection(path: str) -> sqlite3.Connection:
    if path in _connections:
        database, opened = _connections[path]
        # Records written to a file that was deleted or moved away would be lost without a word.
        if os.path.exists(path) and os.path.samestat(os.stat(path), opened):
            return database
        _close(path)
    if len(_connections) >= _MOST_OPEN:
        _close(next(iter(_connections)))
    database = store.connect(path, create=True, patience=0)
    _connections[path] = database, os.stat(path)
    return database


def _close(path: str) -> None:
    with _lock:
        if path in _connections:
            _connections.pop(path)[0].close()


def _before_fork() -> None:
    """SQLite's locks do not survive a fork, though its belief that it holds them does."""
    _lock.acquire()
    close_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
