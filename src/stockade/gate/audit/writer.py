"""Appends to the log from the runtime's thread, without ever blocking it on another process's lock."""

import asyncio
import os
import random
import sqlite3
import threading
import time

from stockade.errors import AuditError
from stockade.gate.audit import store

_TIMEOUT = 10.0
_MOST_OPEN = 8


class _OpenLog:
    def __init__(self, path: str) -> None:
        self.database = store.connect(path, create=True, timeout=0)
        self.file = os.stat(path)
        self._head: store.Head | None = None

    def append(self, entry: store.Entry) -> None:
        """Mostly no other process has written since we did, and then one statement does it."""
        self._head = self._head and store.append_after(self.database, self._head, entry)
        if self._head is None:
            with store.writing(self.database):
                self._head = store.append(self.database, entry)


_connections: dict[str, _OpenLog] = {}
_lock = threading.RLock()  # guards _connections and their use, against a fork on another thread


async def commit(path: str, entry: store.Entry) -> None:
    """Returns once the record is committed."""
    deadline = time.monotonic() + _TIMEOUT
    while True:
        try:
            with _lock:
                _open(path).append(entry)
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


def _open(path: str) -> _OpenLog:
    if path in _connections:
        # Records written to a file that was deleted or moved away would be lost without a word.
        try:
            if os.path.samestat(os.stat(path), _connections[path].file):
                return _connections[path]
        except FileNotFoundError:
            pass
        _close(path)
    if len(_connections) >= _MOST_OPEN:
        _close(next(iter(_connections)))
    log = _connections[path] = _OpenLog(path)
    return log


def _close(path: str) -> None:
    with _lock:
        if path in _connections:
            _connections.pop(path).database.close()


def _before_fork() -> None:
    """SQLite's locks do not survive a fork, though its belief that it holds them does."""
    _lock.acquire()
    close_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
