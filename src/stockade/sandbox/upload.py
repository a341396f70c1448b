"""Copies host files into a guest. No link leads the copy out of the folder that the caller named."""

import contextlib
import errno
import fnmatch
import os
import posixpath
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stockade import runtime
from stockade.errors import StockadeError, file_error
from stockade.gate.actions import Effect
from stockade.results import Transfer
from stockade.sandbox.remote_files import MOST_ENTRIES, RemoteFiles


class _Item(NamedTuple):
    host: Path
    guest: str
    info: os.stat_result
    link_to: str | None = None


class Upload:
    """Planned before anything is sent, so that a file that cannot fit stops it at the start."""

    def __init__(self, items: list[_Item], skipped: list[str]) -> None:
        self._items = items
        self._skipped = skipped

    @classmethod
    async def plan(cls, host: str, guest: str, exclude: Sequence[str], guest_is_folder: bool) -> "Upload":
        with host_errors():
            top = Path(host).expanduser().resolve(strict=True)
            info = top.stat()
            skipped: list[str] = []
            if stat.S_ISDIR(info.st_mode):
                items = await runtime.in_thread(lambda: _walk(_Item(top, guest, info), exclude, skipped))
            elif not stat.S_ISREG(info.st_mode):
                raise file_error(errno.EINVAL, "Not a regular file or a folder", host)
            elif guest.endswith("/") or guest_is_folder:
                items = [_Item(top, posixpath.join(guest, Path(host).name), info)]
            else:
                items = [_Item(top, guest, info)]
        return cls(items, skipped)

    @property
    def effects(self) -> list[Effect]:
        written = [item for item in self._items if not stat.S_ISDIR(item.info.st_mode)]
        return [Effect("overwrite" if item.link_to is None else "replace", item.guest) for item in written]

    async def carry_out(self, remote: RemoteFiles) -> Transfer:
        for item in self._items:
            if stat.S_ISREG(item.info.st_mode):
                remote.check_fits(str(item.host), item.info.st_size)
        size = 0
        for item in self._items:
            if item.link_to is not None:
                await remote.change("link", item.guest, target=item.link_to)
            elif stat.S_ISDIR(item.info.st_mode):
                await remote.change("mkdir", item.guest)
            else:
                size += await self._send_file(remote, item)
        return Transfer(len(self.effects), size, tuple(self._skipped))

    async def _send_file(self, remote: RemoteFiles, item: _Item) -> int:
        with host_errors(), open(item.host, "rb", buffering=0, opener=_open_without_waiting) as file:
            # A sandbox that has this folder mounted could have swapped in a link since we looked.
            if not os.path.samestat(os.fstat(file.fileno()), item.info):
                raise file_error(errno.ESTALE, "The file was replaced during the upload", str(item.host))
            return await remote.write(item.guest, file, executable=bool(item.info.st_mode & stat.S_IXUSR))


@contextlib.contextmanager
def host_errors() -> Iterator[None]:
    """Makes an error about a host file one of ours too."""
    try:
        yield
    except OSError as error:
        if isinstance(error, StockadeError):
            raise
        raise file_error(error.errno or errno.EIO, f"{error.strerror or error} on the host", error.filename) from error


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0))


def _walk(top: _Item, exclude: Sequence[str], skipped: list[str]) -> list[_Item]:
    items, pending = [top], [top]
    while pending:
        folder = pending.pop()
        for path in sorted(folder.host.iterdir()):
            relative = path.relative_to(top.host).as_posix()
            if any(_matches(relative, pattern) for pattern in exclude):
                continue
            item = _Item(path, posixpath.join(top.guest, relative), path.lstat())
            if stat.S_ISLNK(item.info.st_mode) and (real := Path(os.path.realpath(path))).is_relative_to(top.host):
                items.append(item._replace(link_to=Path(os.path.relpath(real, folder.host)).as_posix()))
            elif stat.S_ISDIR(item.info.st_mode):
                items.append(item)
                pending.append(item)
            elif stat.S_ISREG(item.info.st_mode):
                items.append(item)
            else:
                skipped.append(relative)
        if os.path.realpath(folder.host) != str(folder.host):
            raise file_error(errno.ESTALE, "The folder was replaced during the upload", str(folder.host))
        if len(items) > MOST_ENTRIES:
            raise file_error(errno.E2BIG, f"Over {MOST_ENTRIES:,} entries; use `exclude` or a mount", str(top.host))
    return items


def _matches(relative: str, pattern: str) -> bool:
    pattern = pattern.removeprefix("./").rstrip("/")
    # A leading slash or **/ is how .gitignore says "at the top" and "anywhere".
    if pattern.startswith("/"):
        return fnmatch.fnmatchcase(relative, pattern[1:])
    pattern = pattern.removeprefix("**/")
    return fnmatch.fnmatchcase(relative, pattern) or fnmatch.fnmatchcase(relative, f"*/{pattern}")
