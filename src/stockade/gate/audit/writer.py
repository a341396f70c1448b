"""Appends to the log from the runtime's thread, without ever blocking it on another process's lock."""

import asyncio
import atexit
import contextlib
import functools
import os
import random
import sqlite3
import threading

from stockade.errors import AuditError
from stockade.gate.audit import rotation, store
from stockade.policy import values

_TIMEOUT = 10.0
_MOST_OPEN = 8
_LIMIT = "STOCKADE_AUDIT_LIMIT"
# These tell how something ended that was let in below the limit.
_PAST_THE_LIMIT = ("outcome", "closed", "backend")
_USED = (
    "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)


class _OpenLog:
    def __init__(self, path: str) -> None:
        self.database, self.file = rotation.open_for_writing(path)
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
    clock = asyncio.get_running_loop().time
    deadline = clock() + _TIMEOUT
    while True:
        try:
            with _lock:
                return _append(path, entry)
        except (sqlite3.Error, OSError) as error:
            if isinstance(error, sqlite3.Error) and store.is_busy(error) and clock() < deadline:
                await asyncio.sleep(random.SystemRandom().uniform(0.0005, 0.005))
                continue
            _close(path)
            cure = store.cause_and_cure(error, path)
            raise AuditError(
                f"Cannot write the audit log {path} ({error}), so the action did not run. {cure}"
            ) from error


def _append(path: str, entry: store.Entry) -> None:
    while True:
        log = _open(path)
        if entry.kind not in _PAST_THE_LIMIT and (limit := os.environ.get(_LIMIT)):
            _check_room(path, log.database.execute(_USED).fetchone()[0], _size(limit))
        try:
            return log.append(entry)
        except store.Sealed:
            _close(path)
            rotation.rotate(path, 0, only=log.file)  # a file that was rotated, and then put back


def _check_room(path: str, used: int, limit: int) -> None:
    if used >= limit:
        raise AuditError(
            f"The audit log {path} has reached {_LIMIT} ({values.format_size(limit)}), so the action did not run. "
            "Make room with `stockade audit prune` or `stockade audit rotate`."
        )


@functools.lru_cache(maxsize=1)
def _size(limit: str) -> int:
    try:
        return values.size(limit, least=1 << 20)
    except ValueError as error:
        raise AuditError(f"{_LIMIT} is {values.shown(limit)}: {error}. No action runs until it is mended.") from None


def close_all() -> None:
    for path in list(_connections):
        _close(path)


def _open(path: str) -> _OpenLog:
    if path in _connections:
        # The file may have been moved or deleted. If that happens after this look, the record goes with it.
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


def _at_exit() -> None:
    """A file that was moved since our last record has yet to get the records in its side file."""
    for path in list(_connections):
        _close(path)
        with contextlib.suppress(sqlite3.Error, OSError, AuditError):  # then the next process does it
            rotation.finish_any_move(path, _TIMEOUT)


def _before_fork() -> None:
    """SQLite's locks do not survive a fork, though its belief that it holds them does."""
    _lock.acquire()
    close_all()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
