"""Ends one file of the log and starts the next, on request or because the file was moved.

SQLite keeps recent records in a side file that it finds by name, so a move leaves them behind. The log therefore has a
second name, a hard link, by which they can still be written into it.
"""

import contextlib
import glob
import logging
import os
import sqlite3
from collections.abc import Iterator
from datetime import UTC, datetime

from stockade.errors import AuditError
from stockade.gate.audit import store

_SIDE_FILES = ("-wal", "-shm")

_logger = logging.getLogger("stockade")


@contextlib.contextmanager
def names_locked(path: str, timeout: float) -> Iterator[None]:
    """Held while a file is opened or renamed, so that none is ever paired with another's side files."""
    store.make_file(lock := f"{path}-lock")
    with contextlib.closing(sqlite3.connect(lock, timeout=timeout, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = OFF")
        database.execute("BEGIN EXCLUSIVE")
        yield


def open_for_writing(path: str) -> tuple[sqlite3.Connection, os.stat_result]:
    """Raises SQLite's busy error instead of waiting."""
    with names_locked(path, 0):
        link = _link_after_any_move(path, 0)
        try:
            if link:
                store.keep_private(path)
            return store.connect(path, create=not link, timeout=0), os.stat(link or _add_link(path) or path)
        except FileNotFoundError:
            if not link:
                raise
    return open_for_writing(path)  # it was moved just now


def finish_any_move(path: str, timeout: float) -> None:
    if _links(path):
        with names_locked(path, timeout):
            _link_after_any_move(path, timeout)


def rotate(path: str, timeout: float, only: os.stat_result | None = None) -> str | None:
    """Gives the old file's new name. With `only`, it does nothing unless the log is still that file."""
    with names_locked(path, timeout):
        link = _link_after_any_move(path, timeout)
        if only and not _is_file(path, only):
            return None
        _seal(path, timeout)  # first, so that a lock or a full disk leaves the log where it is
        if link:
            os.unlink(path)
        else:
            os.rename(path, link := _link_name(path, os.stat(path)))
        try:
            return _retire(path, link, timeout)
        except (sqlite3.Error, OSError):
            if os.path.exists(link) and not os.path.lexists(path):  # it is sealed, so the next writer tries again
                _rename_side_files(link, path)
                os.rename(link, path)
                _add_link(path)
            raise


def _link_after_any_move(path: str, timeout: float) -> str | None:
    """The second name of the file that is now at `path`."""
    for link in _links(path):
        if link != _link_name(path, info := os.stat(link)):
            os.unlink(link)  # the folder was copied, which made the link a file of its own
        elif _is_file(path, info):
            return link
        else:
            if kept := _retire(path, link, timeout):
                _logger.warning("The audit log %s was removed while in use. Its records are kept in %s.", path, kept)
            return _link_after_any_move(path, timeout)
    return None


def _retire(path: str, link: str, timeout: float) -> str | None:
    """Closes the file at `link` to new records, and starts a new one. Gives the old one's name, if we chose that."""
    _rename_side_files(path, link)
    head, is_whole = _seal(link, timeout)
    was_moved = is_whole and os.stat(link).st_nlink > 1
    kept = None if was_moved else f"{path.removesuffix('.db')}-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}.db"
    # Under another name and while the link is still there, so that a failure leaves all of it for the next try.
    _start_after(following := f"{path}-next", head, kept and os.path.basename(kept))
    if kept:
        _rename_side_files(link, kept)
        os.rename(link, kept)
    else:
        _remove(link)
    if os.path.lexists(path):
        _remove(following)
    else:
        _rename_side_files(following, path)
        os.rename(following, path)
        _add_link(path)
    return kept


def _seal(link: str, timeout: float) -> tuple[store.Head | None, bool]:
    """The last record, or None if the file is damaged, and whether all the records are now in the file itself."""
    try:
        with contextlib.closing(store.connect(link, create=False, timeout=timeout)) as database:
            with store.writing(database), contextlib.suppress(store.Sealed):
                store.append(database, store.own_entry(store.ROTATED, {}))
            # A reader can hold the checkpoint up. The side file then has to stay.
            is_busy, in_side_file, moved = database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
            return store.head_of(database), not is_busy and in_side_file == moved
    except (sqlite3.Error, AuditError) as error:
        if isinstance(error, sqlite3.Error) and (store.is_busy(error) or store.is_disk_full(error, link)):
            raise
        return None, False


def _start_after(path: str, head: store.Head | None, earlier_file: str | None) -> None:
    _remove(path)
    with contextlib.closing(store.connect(path, create=True, timeout=0)) as database:
        through, through_hash = head or (0, store.GENESIS)
        body = {"through": through, "through_hash": through_hash, "file": earlier_file if head else None}
        store.begin_chain(database, (through, through_hash), store.own_entry(store.CHECKPOINT, body))


def _remove(path: str) -> None:
    for suffix in (*_SIDE_FILES, ""):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path + suffix)


def _add_link(path: str) -> str | None:
    """None on a file system that has no hard links."""
    with contextlib.suppress(OSError):
        os.link(path, link := _link_name(path, os.stat(path)))
        return link
    return None


def _links(path: str) -> list[str]:
    return [each for each in glob.glob(f"{glob.escape(path)}-link-*") if not each.endswith(_SIDE_FILES)]


def _link_name(path: str, file: os.stat_result) -> str:
    return f"{path}-link-{file.st_ino}"


def _is_file(path: str, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), file)
    except FileNotFoundError:
        return False


def _rename_side_files(old: str, new: str) -> None:
    for suffix in _SIDE_FILES:
        if not os.path.exists(new + suffix):
            with contextlib.suppress(FileNotFoundError):  # the last connection removes them as it closes
                os.rename(old + suffix, new + suffix)
