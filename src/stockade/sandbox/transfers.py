"""Copies files and folders between the host and a guest.

No link leads an upload out of the folder that the caller named. A download's names come from the guest, so none is
used until it is checked.
"""

import asyncio
import contextlib
import errno
import fnmatch
import functools
import os
import posixpath
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stockade import runtime
from stockade.errors import StockadeError, file_error
from stockade.policy.values import format_size
from stockade.protocol import messages
from stockade.protocol.messages import Entry
from stockade.results import Transfer
from stockade.sandbox.remote_files import MOST_ENTRIES, RemoteFiles

# Separators and drives, a trailing dot or space (which is dropped), and the names of devices.
_ODD_ON_WINDOWS = re.compile(r'[\\:*?"<>|]|[. ]$|^(CON(IN\$|OUT\$)?|PRN|AUX|NUL|(COM|LPT).) *(\.|$)', re.IGNORECASE)


class _Item(NamedTuple):
    host: Path
    guest: str
    info: os.stat_result
    link_to: str | None = None

    def request(self) -> messages.Link | messages.Mkdir | messages.Write:
        if self.link_to is not None:
            return messages.Link(self.guest, self.link_to)
        if stat.S_ISDIR(self.info.st_mode):
            return messages.Mkdir(self.guest)
        return messages.Write(self.guest, executable=bool(self.info.st_mode & stat.S_IXUSR))


class Upload:
    """Planned before anything is sent, so that a file that cannot fit stops it at the start."""

    def __init__(self, items: list[_Item], skipped: list[str]) -> None:
        self._items = items
        self._skipped = skipped
        self.requests = [item.request() for item in items]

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

    async def carry_out(self, remote: RemoteFiles) -> Transfer:
        for item in self._items:
            if stat.S_ISREG(item.info.st_mode):
                remote.check_fits(str(item.host), item.info.st_size)
        size = 0
        for item, request in zip(self._items, self.requests, strict=True):
            if isinstance(request, messages.Write):
                size += await self._send_file(remote, item, request)
            else:
                await remote.change(request)
        files = sum(not isinstance(request, messages.Mkdir) for request in self.requests)
        return Transfer(files, size, tuple(self._skipped))

    async def _send_file(self, remote: RemoteFiles, item: _Item, request: messages.Write) -> int:
        with host_errors(), open(item.host, "rb", buffering=0, opener=_open_without_waiting) as file:
            # A sandbox that has this folder mounted could have swapped in a link since we looked.
            if not os.path.samestat(os.fstat(file.fileno()), item.info):
                raise file_error(errno.ESTALE, "The file was replaced during the upload", str(item.host))
            return await remote.write(request, file)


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


async def download(remote: RemoteFiles, guest: str, host: str, overwrite: bool, limit: int) -> Transfer:
    top = await remote.stat(messages.Stat(guest))
    with host_errors():
        destination = Path(host).expanduser()
        if top.kind == "dir":
            return await _download_folder(remote, guest, destination.resolve(), overwrite, limit)
        if host.endswith(("/", os.sep)) or destination.is_dir():
            destination = inside(destination, posixpath.basename(guest))
        _check_free(destination, top, overwrite)
        destination.parent.mkdir(parents=True, exist_ok=True)
        return Transfer(1, await _fetch(remote, guest, destination, top, overwrite, limit))


def inside(root: Path, relative: str) -> Path:
    """`root` joined with a name from the guest, which must be a plain path downward."""
    parts = relative.split("/")
    try:
        os.fsencode(relative)
    except UnicodeEncodeError:
        parts = [""]
    if any(part in ("", ".", "..") or "\0" in part or _is_odd_on_windows(part) for part in parts):
        raise file_error(errno.EINVAL, "The sandbox gave a name that is not safe to use on the host", relative)
    return root.joinpath(*parts)


async def _download_folder(remote: RemoteFiles, guest: str, root: Path, overwrite: bool, limit: int) -> Transfer:
    entries = await remote.entries(messages.List(guest, depth=None))
    wanted = [entry for entry in entries if _can_be_copied(entry)]
    skipped = [entry.name for entry in entries if not _can_be_copied(entry)]
    if sum(entry.size for entry in wanted if entry.kind == "file") > limit:
        raise file_error(errno.EFBIG, f"More than {format_size(limit)} to fetch; pass a larger max_size", guest)
    await runtime.in_thread(lambda: _check_all_free(root, wanted, overwrite))

    root.mkdir(parents=True, exist_ok=True)
    files = size = 0
    # Links come last, so that nothing is ever written through one.
    for entry in sorted(wanted, key=lambda entry: entry.kind == "link"):
        path = inside(root, entry.name)
        if _passes_a_link(root, path.parent):
            raise file_error(errno.ELOOP, "A link on the host is in the way", str(path.parent))
        if entry.kind == "dir":
            path.mkdir(exist_ok=True)
        elif entry.kind == "file":
            size += await _fetch(remote, posixpath.join(guest, entry.name), path, entry, overwrite, limit - size)
            files += 1
        elif _link(root, path, inside(root, entry.leads_to or ""), overwrite):
            files += 1
        else:
            skipped.append(entry.name)
        await asyncio.sleep(0)  # other sandboxes share this thread
    return Transfer(files, size, tuple(skipped))


def _can_be_copied(entry: Entry) -> bool:
    return (entry.kind in ("file", "dir") and not entry.unreadable) or bool(entry.leads_to)


def _passes_a_link(root: Path, path: Path) -> bool:
    step = str(root)
    for part in path.parts[len(root.parts) :]:
        step = os.path.join(step, part)
        try:
            if stat.S_ISLNK(os.lstat(step).st_mode):
                return True
        except (FileNotFoundError, NotADirectoryError):
            break
    return False


def _check_all_free(root: Path, entries: list[Entry], overwrite: bool) -> None:
    for entry in entries:
        _check_free(inside(root, entry.name), entry, overwrite)


def _check_free(path: Path, entry: Entry, overwrite: bool) -> None:
    try:
        is_folder = stat.S_ISDIR(path.lstat().st_mode)
    except FileNotFoundError:
        return
    if is_folder != (entry.kind == "dir"):
        raise file_error(errno.EEXIST, "Something of another kind is in the way on the host", str(path))
    if not is_folder and not overwrite:
        raise file_error(errno.EEXIST, "It exists on the host; pass overwrite=True to replace it", str(path))


async def _fetch(remote: RemoteFiles, guest: str, path: Path, entry: Entry, overwrite: bool, limit: int) -> int:
    """The file appears whole or not at all, and replaces a link at `path` instead of following it."""
    temporary = path.with_name(f".stockade-{os.urandom(6).hex()}")
    mode = 0o777 if entry.mode & stat.S_IXUSR else 0o666
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            request = messages.Read(guest, limit)
            size = await remote.read(request, lambda data: runtime.in_thread(functools.partial(file.write, data)))
        _check_free(path, entry, overwrite)
        temporary.replace(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            temporary.unlink()
    return size


def _link(root: Path, path: Path, target: Path, overwrite: bool) -> bool:
    """An honest guest names the link's final target, so there is no other link on the way to it."""
    if _passes_a_link(root, target):
        return False
    if overwrite:
        path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return True


def _is_odd_on_windows(part: str) -> bool:
    return os.name == "nt" and _ODD_ON_WINDOWS.search(part) is not None
