"""A small private file of credentials, which commands change while a server reads it."""

import contextlib
import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Generic, TypeVar

import msgspec

from stockade import home
from stockade.errors import InvalidArgument, StockadeError
from stockade.policy.values import shown

FORMAT_VERSION = 1

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")

T = TypeVar("T")


class StateFileError(StockadeError):
    """A file of credentials cannot be trusted or read, so nobody is let in by it."""


class _Header(msgspec.Struct):
    version: int


class _Content(_Header, Generic[T]):
    entries: list[T]


class StateFile(Generic[T]):
    """Writers queue on a lock and replace the file whole, so readers need no lock and never see half of it."""

    def __init__(self, name: str, entry: type[T]) -> None:
        self.path = os.path.join(home.state_folder(), name)
        self._content = _Content[entry]  # type: ignore[valid-type]
        self._decoded: tuple[bytes, tuple[T, ...]] | None = None

    def read(self) -> tuple[T, ...]:
        """Reads the bytes each time: a time stamp can miss a change, and a missed revocation is a hole."""
        try:
            with open(self.path, "rb") as file:
                self._require_private(os.fstat(file.fileno()))
                data = file.read()
        except FileNotFoundError:
            return ()
        except OSError as error:
            raise StateFileError(f"Cannot read {self.path}: {error.strerror}.") from error
        decoded = self._decoded
        if decoded is None or decoded[0] != data:
            decoded = self._decoded = data, self._decode(data)
        return decoded[1]

    @contextlib.contextmanager
    def editing(self) -> Iterator[list[T]]:
        """The entries, to change in place. They are saved unless the block raises."""
        os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        with _locked(f"{self.path}.lock"):
            entries = list(before := self.read())
            yield entries
            if tuple(entries) != before:
                self._replace(msgspec.json.format(msgspec.json.encode(_Content(FORMAT_VERSION, entries))) + b"\n")

    def _decode(self, data: bytes) -> tuple[T, ...]:
        try:
            version = msgspec.json.decode(data, type=_Header).version
            if version != FORMAT_VERSION:
                raise StateFileError(f"{self.path} has format {version}, not {FORMAT_VERSION}. Upgrade Stockade.")
            return tuple(msgspec.json.decode(data, type=self._content).entries)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise StateFileError(f"{self.path} is damaged: {error}. Restore it, or move it away.") from None

    def _require_private(self, info: os.stat_result) -> None:
        if sys.platform == "win32":
            return
        if info.st_uid != os.geteuid():
            raise StateFileError(f"{self.path} belongs to another user. Run as that user, or set STOCKADE_HOME.")
        if stat.S_IMODE(info.st_mode) & 0o077:
            raise StateFileError(f"{self.path} is open to other users. Check it, then run: chmod 600 {self.path}")

    def _replace(self, data: bytes) -> None:
        folder, name = os.path.split(self.path)
        descriptor, temporary = tempfile.mkstemp(prefix=f".{name}.", dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            os.replace(temporary, self.path)
        except BaseException:
            os.unlink(temporary)
            raise
        _flush_folder(folder)


def checked_name(name: str, what: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidArgument(
            f"{shown(name)} cannot name {what}: use up to 64 ASCII letters, digits and . _ @ -, "
            "starting with a letter or a digit."
        )
    return name


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_LOCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _flush_folder(folder: str) -> None:
    """Or a power cut could bring back a revoked key."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
