"""Copies files and folders between the host and a guest.

No link leads an upload out of the folder that the caller named. A download's names come from the guest, so none is
used until it is checked.
"""

import contextlib
import errno
import fnmatch
import functools
import os
import posixpath
import re
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stockade import runtime
from stockade.errors import FileError, StockadeError, file_error
from stockade.policy.values import format_size
from stockade.protocol import messages, wire
from stockade.protocol.messages import Entry
from stockade.results import Transfer
from stockade.sandbox.remote_files import MOST_ENTRIES, NAMES_PER_REQUEST, Piece, RemoteFiles

# Separators and drives, a trailing dot or space (which is dropped), and the names of devices.
_ODD_ON_WINDOWS = re.compile(r'[\\:*?"<>|]|[. ]$|^(CON(IN\$|OUT\$)?|PRN|AUX|NUL|(COM|LPT).) *(\.|$)', re.IGNORECASE)
_BINARY = getattr(os, "O_BINARY", 0)
_TO_READ = os.O_RDONLY | _BINARY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0)
_NEVER_NAMES = frozenset(("", ".", ".."))


class Item(NamedTuple):
    """An entry of a folder on the host."""

    name: str  # its path in that folder
    info: os.stat_result
    link_to: str | None = None
    content: bytes | None = None  # sent in place of the file's own


class Upload:
    """Planned before anything is sent, so that a file that cannot fit stops it at the start."""

    def __init__(
        self, host: str, guest: str, items: list[Item], skipped: Sequence[str] = (), keeps_times: bool = False
    ) -> None:
        """A lone file is an item with no name."""
        self._host = host
        self._items = items
        self._skipped = skipped
        self.requests: list[messages.Write | messages.Mkdir | messages.WriteMany]
        if items and not items[0].name:
            self.requests = [messages.Write(guest, executable=bool(items[0].info.st_mode & stat.S_IXUSR))]
            return
        listed = [(name, info.st_mode, to, info.st_mtime_ns if keeps_times else None) for name, info, to, _ in items]
        parts = (tuple(listed[at : at + NAMES_PER_REQUEST]) for at in range(0, len(listed), NAMES_PER_REQUEST))
        self.requests = [messages.Mkdir(guest), *(messages.WriteMany(guest, part) for part in parts)]

    @classmethod
    async def plan(cls, host: str, guest: str, exclude: Sequence[str], guest_is_folder: bool) -> "Upload":
        with host_errors():
            top = str(Path(host).expanduser().resolve(strict=True))
            info = os.stat(top)
            if stat.S_ISDIR(info.st_mode):
                return await runtime.in_thread(lambda: cls._of_folder(top, guest, exclude))
        if not stat.S_ISREG(info.st_mode):
            raise file_error(errno.EINVAL, "Not a regular file or a folder", host)
        is_inside = guest.endswith("/") or guest_is_folder
        return cls(top, posixpath.join(guest, Path(host).name) if is_inside else guest, [Item("", info)])

    @classmethod
    def _of_folder(cls, top: str, guest: str, exclude: Sequence[str]) -> "Upload":
        items, skipped = [], []
        for item in walk(top, lambda name: is_excluded(name, exclude)):
            if stat.S_ISREG(item.info.st_mode) or stat.S_ISDIR(item.info.st_mode):
                items.append(item)
            elif item.link_to and (real := Path(os.path.realpath(path := Path(top, item.name)))).is_relative_to(top):
                items.append(item._replace(link_to=Path(os.path.relpath(real, path.parent)).as_posix()))
            else:
                skipped.append(item.name)
        return cls(top, guest, items, skipped)

    def names(self) -> list[str]:
        return [item.name for item in self._items]

    async def carry_out(self, remote: RemoteFiles) -> Transfer:
        files = [item for item in self._items if stat.S_ISREG(item.info.st_mode)]
        if largest := max(files, key=lambda item: item.info.st_size, default=None):
            remote.check_fits(self._path(largest), largest.info.st_size)
        size, at = sum(item.info.st_size for item in files), 0
        for request in self.requests:
            if isinstance(request, messages.Write):
                with host_errors(), open(self._open(files[0]), "rb", buffering=0) as file:
                    size = await remote.write(request, file)
            elif isinstance(request, messages.WriteMany):
                await remote.write_many(request, self._frames(self._items[at : at + len(request.items)]))
                at += len(request.items)
            else:
                await remote.change(request)
        count = sum(not stat.S_ISDIR(item.info.st_mode) for item in self._items)
        return Transfer(count, size, tuple(self._skipped))

    def _frames(self, items: list[Item]) -> Iterator[bytes]:
        with host_errors():
            for item in items:
                if item.content is not None:
                    pieces = (item.content[at : at + 65536] for at in range(0, len(item.content), 65536))
                    yield from (wire.frame(wire.DATA, 0, piece) for piece in pieces)
                    yield wire.frame(wire.END, 0)
                elif stat.S_ISREG(item.info.st_mode):
                    descriptor = self._open(item)
                    try:
                        yield from wire.file_frames(descriptor)
                    finally:
                        os.close(descriptor)

    def _path(self, item: Item) -> str:
        return f"{self._host}/{item.name}" if item.name else self._host

    def _open(self, item: Item) -> int:
        descriptor = os.open(self._path(item), _TO_READ)
        try:
            # A sandbox that has this folder mounted could have swapped in a link since we looked.
            if not os.path.samestat(os.fstat(descriptor), item.info):
                raise file_error(errno.ESTALE, "The file was replaced during the upload", self._path(item))
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor


@contextlib.contextmanager
def host_errors() -> Iterator[None]:
    """Makes an error about a host file one of ours too."""
    try:
        yield
    except OSError as error:
        if isinstance(error, StockadeError):
            raise
        raise file_error(error.errno or errno.EIO, f"{error.strerror or error} on the host", error.filename) from error


def walk(top: str, is_left_out: Callable[[str], bool]) -> list[Item]:
    """Each folder comes before its content. No link is followed."""
    items, pending = [], [""]
    while pending:
        prefix = pending.pop()
        folder = os.path.normpath(os.path.join(top, prefix))
        for name in sorted(os.listdir(folder)):
            if is_left_out(prefix + name):
                continue
            info = os.lstat(path := f"{folder}/{name}")
            items.append(Item(prefix + name, info, os.readlink(path) if stat.S_ISLNK(info.st_mode) else None))
            if stat.S_ISDIR(info.st_mode):
                pending.append(f"{prefix}{name}/")
        if os.path.realpath(folder) != folder:
            raise file_error(errno.ESTALE, "The folder was replaced during the upload", folder)
        if len(items) > MOST_ENTRIES:
            raise file_error(errno.E2BIG, f"Over {MOST_ENTRIES:,} entries; leave some out, or use a mount", top)
    return items


def is_excluded(relative: str, exclude: Sequence[str]) -> bool:
    return bool(exclude) and any(_matches(relative, pattern) for pattern in exclude)


def _matches(relative: str, pattern: str) -> bool:
    pattern = pattern.removeprefix("./").rstrip("/")
    # A leading slash or **/ is how .gitignore says "at the top" and "anywhere".
    if pattern.startswith("/"):
        return fnmatch.fnmatchcase(relative, pattern[1:])
    pattern = pattern.removeprefix("**/")
    return fnmatch.fnmatchcase(relative, pattern) or fnmatch.fnmatchcase(relative, f"*/{pattern}")


async def download(
    remote: RemoteFiles, guest: str, host: str, overwrite: bool, limit: int, exclude: Sequence[str]
) -> Transfer:
    top = await remote.stat(messages.Stat(guest))
    with host_errors():
        destination = Path(host).expanduser()
        if top.kind == "dir":
            return await _download_folder(remote, guest, destination.resolve(), overwrite, limit, exclude)
        if host.endswith(("/", os.sep)) or destination.is_dir():
            destination = inside(destination, posixpath.basename(guest))
        _check_free(str(destination), top, overwrite)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(_Arrival(str(destination), top, overwrite)) as arrival:
            request = messages.Read(guest, limit)
            size = await remote.read(request, lambda data: runtime.in_thread(functools.partial(arrival.write, data)))
            arrival.finish()
        return Transfer(1, size)


def inside(root: Path, relative: str) -> Path:
    """`root` joined with a name from the guest, which must be a plain path downward."""
    return root.joinpath(*plain_parts(relative))


def plain_parts(relative: str) -> list[str]:
    parts = relative.split("/")
    try:
        os.fsencode(relative)
    except UnicodeEncodeError:
        parts = [""]
    is_odd_on_windows = os.name == "nt" and any(map(_ODD_ON_WINDOWS.search, parts))
    if not _NEVER_NAMES.isdisjoint(parts) or "\0" in relative or is_odd_on_windows:
        raise file_error(errno.EINVAL, "The sandbox gave a name that is not safe to use on the host", relative)
    return parts


async def _download_folder(
    remote: RemoteFiles, guest: str, root: Path, overwrite: bool, limit: int, exclude: Sequence[str]
) -> Transfer:
    entries = await remote.entries(messages.List(guest, depth=None, closed=[each.rstrip("/") for each in exclude]))
    entries = await runtime.in_thread(lambda: _without(entries, exclude)) if exclude else entries
    wanted = [entry for entry in entries if _can_be_copied(entry)]
    skipped = [entry.name for entry in entries if not _can_be_copied(entry)]
    files = {entry.name: entry for entry in wanted if stat.S_ISREG(entry.mode)}
    too_large = file_error(errno.EFBIG, f"More than {format_size(limit)} to fetch; pass a larger max_size", guest)
    if sum(entry.size for entry in files.values()) > limit:
        raise too_large
    await runtime.in_thread(lambda: _prepare(root, wanted, overwrite))

    size = 0
    arriving: dict[str, _Arrival] = {}
    turn = threading.Lock()  # a cancelled download must not close a file under the thread that writes it

    def store(pieces: list[Piece]) -> None:
        nonlocal size
        with turn:
            for folder in {name.rpartition("/")[0] for name, _ in pieces}:
                _refuse_links(root, folder)
            for name, piece in pieces if files else ():
                if isinstance(piece, FileError):
                    raise piece
                if (size := size + len(piece or b"")) > limit:
                    raise too_large
                if name not in arriving:
                    arriving[name] = _Arrival(f"{root}/{name}", files[name], overwrite)
                if piece:
                    arriving[name].write(piece)
                else:
                    arriving[name].finish()
                    del arriving[name]

    count = len(files)
    try:
        async with contextlib.aclosing(remote.read_many(guest, list(files))) as batches:
            async for pieces in batches:
                await runtime.in_thread(functools.partial(store, pieces))
    finally:
        with turn:
            files.clear()
            for arrival in arriving.values():
                arrival.close()
    # Links come last, so that nothing is ever written through one.
    links = [entry for entry in wanted if entry.kind == "link"]
    unmade = await runtime.in_thread(lambda: [each.name for each in links if not _link(root, each, overwrite)])
    return Transfer(count + len(links) - len(unmade), size, (*skipped, *unmade))


def _without(entries: list[Entry], exclude: Sequence[str]) -> list[Entry]:
    gone: set[str] = set()
    for entry in entries:
        if entry.name.rpartition("/")[0] in gone or is_excluded(entry.name, exclude):
            gone.add(entry.name)
    return [entry for entry in entries if entry.name not in gone]


def _can_be_copied(entry: Entry) -> bool:
    return (stat.S_IFMT(entry.mode) in (stat.S_IFREG, stat.S_IFDIR) and not entry.unreadable) or bool(entry.leads_to)


def _passes_a_link(root: Path, relative: str) -> bool:
    step = str(root)
    for part in filter(None, relative.split("/")):
        step = f"{step}/{part}"
        try:
            if stat.S_ISLNK(os.lstat(step).st_mode):
                return True
        except (FileNotFoundError, NotADirectoryError):
            break
    return False


def _refuse_links(root: Path, folder: str) -> None:
    if _passes_a_link(root, folder):
        raise file_error(errno.ELOOP, "A link on the host is in the way", str(root / folder))


def _prepare(root: Path, entries: list[Entry], overwrite: bool) -> None:
    """Checks every name, and only then makes the folders."""
    absent = set()  # nothing can be in the way below these
    for entry in entries:
        plain_parts(entry.name)
        if entry.name.rpartition("/")[0] in absent or not _check_free(f"{root}/{entry.name}", entry, overwrite):
            absent.add(entry.name)
    root.mkdir(parents=True, exist_ok=True)
    for name in (entry.name for entry in entries if stat.S_ISDIR(entry.mode)):
        _refuse_links(root, name.rpartition("/")[0])
        (root / name).mkdir(exist_ok=True)


def _check_free(path: str, entry: Entry, overwrite: bool) -> bool:
    """Gives whether something is there already, which may be used or replaced."""
    try:
        is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
    except FileNotFoundError:
        return False
    if is_folder != (entry.kind == "dir"):
        raise file_error(errno.EEXIST, "Something of another kind is in the way on the host", path)
    if not is_folder and not overwrite:
        raise file_error(errno.EEXIST, "It exists on the host; pass overwrite=True to replace it", path)
    return True


class _Arrival:
    """The file appears whole or not at all, and replaces a link at `path` instead of following it."""

    def __init__(self, path: str, entry: Entry, overwrite: bool) -> None:
        self._path, self._entry, self._overwrite = path, entry, overwrite
        folder = path[: max(path.rfind("/"), path.rfind(os.sep)) + 1]
        self._temporary = f"{folder}.stockade-{os.urandom(6).hex()}"
        mode = 0o777 if entry.mode & stat.S_IXUSR else 0o666
        self._descriptor = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, mode)
        self._turn = threading.Lock()  # once it is closed, a late write would go to whichever file got its number

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._turn:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]

    def finish(self) -> None:
        self._close_file()
        _check_free(self._path, self._entry, self._overwrite)
        os.replace(self._temporary, self._path)

    def close(self) -> None:
        self._close_file()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._temporary)

    def _close_file(self) -> None:
        with self._turn:
            descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def _link(root: Path, entry: Entry, overwrite: bool) -> bool:
    """An honest guest names the link's final target, so there is no other link on the way to it."""
    path, target = root / entry.name, inside(root, entry.leads_to or "")
    _refuse_links(root, entry.name.rpartition("/")[0])
    if _passes_a_link(root, entry.leads_to or ""):
        return False
    if overwrite:
        path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return True
