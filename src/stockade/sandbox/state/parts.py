"""The bytes of snapshots. Each file is freed, and leaves its quota, when the last part in it is dropped."""

import contextlib
import errno
import functools
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from stockade import home, open_files
from stockade.errors import SnapshotError
from stockade.policy import values

PAGE = 4096
_CHUNK = 1 << 20
_MEMORY, _DISK = "STOCKADE_SNAPSHOT_MEMORY", "STOCKADE_SNAPSHOT_DISK"
_USUAL_DISK = 20 << 30
_ADD_SEALS, _NO_MORE_SEALS, _NO_SHRINKING, _NO_GROWING, _NO_WRITING = 1033, 1, 2, 4, 8

# Not a WeakSet, which cannot be listed while another thread adds to it.
_open: "set[weakref.ref[Holder]]" = set()
_seeking = threading.Lock()  # Windows has no pread, and several children read one snapshot at once


class Holder:
    """An open file that holds parts."""

    def __init__(self, descriptor: int, path: str | None = None) -> None:
        self.descriptor = descriptor
        self.path = path  # while it has one
        self.in_memory = self.in_no_folder = 0  # what it counts for in each quota
        self.for_guests: Holder | None = None  # the same file, open in a way that lets no guest change it
        self.is_sealed = False
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._unlink: Callable[[], object] = lambda: None
        _open.add(weakref.ref(self, _open.discard))

    def make_temporary(self) -> None:
        self._unlink = weakref.finalize(self, _unlink, str(self.path), os.getpid())

    def unlink(self) -> None:
        self._unlink()
        self.path = None

    @classmethod
    def new(cls) -> "Holder":
        """In memory, where the system has such files."""
        if sys.platform != "linux":
            with tempfile.TemporaryFile(dir=folder()) as file:
                descriptor = os.dup(file.fileno())
        else:
            from stockade.linux import syscalls_unsafe

            descriptor = syscalls_unsafe.memfd_create("stockade-snapshot", may_seal=True)
        open_files.make_room(descriptor)
        return cls(descriptor)

    def claim(self, size: int) -> None:
        """Room in the quota for a file of this size."""
        others, limit = (
            sum(each.in_memory for each in _holders()) - self.in_memory,
            _quota(_MEMORY, _quarter_of_memory()),
        )
        if others + size > limit:
            raise SnapshotError(
                f"Snapshots would take {values.format_size(others + size)} of memory, and {_MEMORY} allows "
                f"{values.format_size(limit)}. Close some, and the sandboxes that came from them, or raise it."
            )
        self.in_memory = size

    def append(self, data: bytes) -> None:
        with _seeking if sys.platform == "win32" else contextlib.nullcontext():
            end = os.lseek(self.descriptor, 0, os.SEEK_END) + len(data)
            if end > self.in_memory:
                self.claim(end + end // 64)
            write_all(self.descriptor, data)

    def reserve(self, size: int) -> None:
        """For a guest to fill. We take the pages, so they count against the quota and not against its `memory`."""
        import fcntl

        os.posix_fallocate(self.descriptor, 0, size)
        fcntl.fcntl(self.descriptor, _ADD_SEALS, _NO_GROWING)

    def seal(self, size: int) -> None:
        """Linux refuses while anyone has it mapped for writing, and afterwards nobody can change it."""
        import fcntl

        os.ftruncate(self.descriptor, size)
        fcntl.fcntl(self.descriptor, _ADD_SEALS, _NO_SHRINKING | _NO_GROWING | _NO_WRITING | _NO_MORE_SEALS)
        self.is_sealed, self.in_memory = True, size


@dataclass(frozen=True)
class Part:
    holder: Holder
    start: int
    size: int
    name: str = field(default_factory=lambda: os.urandom(8).hex())

    def chunks(self) -> Iterator[bytes]:
        for at in range(0, self.size, _CHUNK):
            wanted = min(_CHUNK, self.size - at)
            if len(chunk := _read_at(self.holder.descriptor, wanted, self.start + at)) != wanted:
                raise OSError(errno.EIO, "its file has been cut short")
            yield chunk


def _holders() -> list[Holder]:
    return [holder for each in list(_open) if (holder := each())]


def _unlink(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.unlink(path)


def _read_at(descriptor: int, size: int, offset: int) -> bytes:
    if sys.platform == "win32":
        with _seeking:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, size)
    return os.pread(descriptor, size, offset)


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def folder() -> str:
    os.makedirs(path := os.path.join(home.state_folder(), "snapshots"), mode=0o700, exist_ok=True)
    return path


def require_disk(size: int, replacing: str | None = None) -> None:
    used = sum(each.in_no_folder for each in _holders())
    for entry in os.scandir(folder()):
        with contextlib.suppress(FileNotFoundError):
            used += entry.stat().st_size * (entry.path != replacing)
    if used + size > (limit := _quota(_DISK, _USUAL_DISK)):
        raise SnapshotError(
            f"Snapshots would take {values.format_size(used + size)} of the disk, and {_DISK} allows "
            f"{values.format_size(limit)}. Remove some with `stockade snapshots remove`, or raise it."
        )


def require_within_disk_quota(path: str, size: int) -> None:
    if size > (limit := _quota(_DISK, _USUAL_DISK)):
        raise SnapshotError(
            f"{path} has {values.format_size(size)}, and {_DISK} allows {values.format_size(limit)}. Raise it."
        )


def _quota(variable: str, default: int) -> int:
    try:
        return values.size(os.environ.get(variable) or default)
    except ValueError as error:
        raise SnapshotError(f"{variable}: {error}.") from None


@functools.cache
def _quarter_of_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4 if hasattr(os, "sysconf") else 4 << 30
