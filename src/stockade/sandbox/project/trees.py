"""Reads files below a folder that somebody else may be changing, and follows no link on the way."""

import contextlib
import errno
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from stockade import home

FILE, PROGRAM, LINK, FOLDER, OTHER = 0o100644, 0o100755, 0o120000, 0o040000, 0
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Version:
    """What is at a path, as far as git would keep it."""

    mode: int
    digest: str = ""
    permissions: int | None = field(default=None, compare=False)  # None leaves them to the umask


class Blobs:
    """Content by its digest, in a file with no name, which nothing else can change."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0, dir=home.state_folder())  # noqa: SIM115
        self._places: dict[str, range] = {}
        self.size = 0

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def add(self, chunks: Iterable[bytes]) -> str:
        digest, end = hashlib.sha256(), self.size
        for chunk in chunks:
            digest.update(chunk)
            rest = memoryview(chunk)
            while rest:
                rest, end = rest[(written := os.pwrite(self._file.fileno(), rest, end)) :], end + written
        if (name := digest.hexdigest()) not in self._places:
            self._places[name], self.size = range(self.size, end), end
        return name

    def size_of(self, digest: str) -> int:
        return len(self._places[digest])

    def chunks(self, digest: str) -> Iterator[bytes]:
        place = self._places[digest]
        return (os.pread(self._file.fileno(), min(_CHUNK, place.stop - at), at) for at in place[::_CHUNK])


def mode_of(st_mode: int) -> int:
    if stat.S_ISREG(st_mode):
        return PROGRAM if st_mode & stat.S_IXUSR else FILE
    return LINK if stat.S_ISLNK(st_mode) else FOLDER if stat.S_ISDIR(st_mode) else OTHER


def chunks_of(descriptor: int, size: int) -> Iterator[bytes]:
    """No more than `size`, since a file that is being written may never end."""
    while size > 0 and (chunk := os.read(descriptor, min(size, _CHUNK))):
        size -= len(chunk)
        yield chunk


@contextlib.contextmanager
def opened(name: str, folder: int | None, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def folder_at(root: int, path: str) -> Iterator[int]:
    """Raises NotADirectoryError if a link or a file is on the way."""
    descriptor = os.dup(root)
    try:
        for name in filter(None, path.split("/")):
            try:
                inner = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
            except OSError as error:
                raise (
                    NotADirectoryError(errno.ENOTDIR, error.strerror, path) if error.errno == errno.ELOOP else error
                ) from None
            os.close(descriptor)
            descriptor = inner
        yield descriptor
    finally:
        os.close(descriptor)


def read_version(name: str, folder: int, info: os.stat_result, blobs: Blobs | None) -> Version:
    """With no `blobs`, the content is not kept."""

    def digest(chunks: Iterable[bytes]) -> str:
        if blobs:
            return blobs.add(chunks)
        found = hashlib.sha256()
        for chunk in chunks:
            found.update(chunk)
        return found.hexdigest()

    if (mode := mode_of(info.st_mode)) == LINK:
        return Version(LINK, digest([os.fsencode(os.readlink(name, dir_fd=folder))]))
    if mode not in (FILE, PROGRAM):
        return Version(mode)
    with opened(name, folder) as file:
        if not os.path.samestat(now := os.fstat(file), info) or not stat.S_ISREG(now.st_mode):
            raise OSError(errno.ESTALE, "The file was replaced as it was read", name)
        return Version(mode, digest(chunks_of(file, info.st_size)), info.st_mode & 0o777)


def version_at(root: int, path: str) -> Version | None:
    folder, _, name = path.rpartition("/")
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), folder_at(root, folder) as parent:
        return read_version(name, parent, os.lstat(name, dir_fd=parent), None)
    return None


@contextlib.contextmanager
def root_at(path: str) -> Iterator[int]:
    with opened(path, None, os.O_DIRECTORY) as root:
        if os.path.realpath(path) != path or not os.path.samestat(os.lstat(path), os.fstat(root)):
            raise OSError(errno.ELOOP, "The way to the folder has become a link", path)
        yield root


def flock(descriptor: int, how: Literal["wait", "try", "release"]) -> None:
    import fcntl  # `Changes` is imported on Windows too

    fcntl.flock(
        descriptor, {"wait": fcntl.LOCK_EX, "try": fcntl.LOCK_EX | fcntl.LOCK_NB, "release": fcntl.LOCK_UN}[how]
    )
