"""Private folders of small records, one file each, so that one that is damaged takes no other with it."""

import asyncio
import contextlib
import itertools
import logging
import os
import secrets
import string
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from stockade import home

VERSION = 1  # of every kind of record
_logger = logging.getLogger("stockade")


def new_id() -> str:
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(20))


class Owned(msgspec.Struct, kw_only=True):
    key_id: str
    id: str = msgspec.field(default_factory=new_id)
    version: int = VERSION
    # In a listing. A counter would tell one key how many others make.
    place: int = msgspec.field(default_factory=lambda: time.time_ns() // 1000)
    size: int = 0  # of its content on disk


class _Versioned(msgspec.Struct):
    version: int


T = TypeVar("T", bound=Owned)


class Shelf(Generic[T]):
    """All its records are in memory too. Use it on one event loop."""

    def __init__(self, folder: str, kind: type[T]) -> None:
        self.folder = folder
        self._by_id: dict[str, T] = {}
        self._by_key: dict[str, dict[str, T]] = {}
        os.makedirs(folder, mode=0o700, exist_ok=True)
        names = set(os.listdir(folder))
        for record in sorted(filter(None, (self._read(name, kind) for name in names)), key=lambda each: each.place):
            self.hold(record)
        for name in names:  # what a killed server was writing, or removing
            if f"{name.partition('.')[0]}.json" not in names:
                os.unlink(os.path.join(folder, name))

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._by_id.values()))

    def get(self, record_id: str) -> T | None:
        return self._by_id.get(record_id)

    def of(self, key_id: str) -> list[T]:
        """Oldest first."""
        return list(self._by_key.get(key_id, {}).values())

    def content_of(self, record: Owned) -> str:
        return os.path.join(self.folder, f"{record.id}.content")

    def hold(self, record: T) -> None:
        """In memory only."""
        self._by_id[record.id] = self._by_key.setdefault(record.key_id, {})[record.id] = record

    def put(self, record: T) -> None:
        """It then outlasts the server, though not a power cut."""
        replace_file(self._path(record), msgspec.json.encode(record), is_flushed=False)
        self.hold(record)

    async def put_for_good(self, record: T) -> None:
        self.put(record)
        await asyncio.to_thread(_flush, self._path(record), self.folder)

    def remove(self, record: T) -> None:
        self._by_id.pop(record.id, None)
        self._by_key.get(record.key_id, {}).pop(record.id, None)
        for path in (self._path(record), self.content_of(record)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def _path(self, record: T) -> str:
        return os.path.join(self.folder, f"{record.id}.json")

    def _read(self, name: str, kind: type[T]) -> T | None:
        if not name.endswith(".json"):
            return None
        try:
            with open(path := os.path.join(self.folder, name), "rb") as file:
                data = file.read()
            if (version := msgspec.json.decode(data, type=_Versioned).version) != VERSION:
                raise ValueError(f"it has format {version}, not {VERSION}. Upgrade Stockade")
            return msgspec.json.decode(data, type=kind)
        except (OSError, ValueError) as error:
            _logger.error("%s is passed over, and left as it is: %s.", path, error)
            return None


def replace_file(path: str, data: bytes, is_flushed: bool = True) -> None:
    """Readers see the old content or the new, and only the owner can read it."""
    folder, name = os.path.split(path)
    descriptor, temporary = tempfile.mkstemp(prefix=f".{name}.", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            if is_flushed:
                file.flush()
                os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
    if is_flushed:
        _flush(folder)


def _flush(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(OSError):  # Windows opens no folder
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def lock(path: str, waits: bool) -> int:
    """Held until the descriptor is closed."""
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_LOCK if waits else msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def claim_folder() -> str:
    """`server`, or for a further server with the same home the first free one of `server-2` and so on."""
    for number in itertools.count(1):
        folder = os.path.join(home.state_folder(), "server" if number == 1 else f"server-{number}")
        os.makedirs(home.state_folder(), mode=0o700, exist_ok=True)
        os.makedirs(folder, mode=0o700, exist_ok=True)
        try:
            lock(os.path.join(folder, "lock"), waits=False)
        except OSError as error:
            if error.filename or not isinstance(error, BlockingIOError | PermissionError):
                raise
            _logger.warning("Another server uses %s, so this one does not have the sandboxes that are there.", folder)
        else:
            return folder
    raise AssertionError
