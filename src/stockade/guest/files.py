"""File requests. They run in the supervisor, with the agent's own rights, and must never block it."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from stockade import wire
from stockade.guest.context import resolve
from stockade.guest.link import Message, Stream

# A write's temporary file is named with these, by which a watch knows it.
TEMPORARY, OF_A_NEW_FILE = ".stockade-", "-new"


def read(stream: Stream, request: Message) -> None:
    descriptor = _open_regular(resolve(request["path"]), os.O_RDONLY)
    stream.on_end = lambda: os.close(descriptor)
    info = os.fstat(descriptor)
    if info.st_size > request["limit"]:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    send_all(stream, iter(lambda: os.read(descriptor, wire.CHUNK), b""))


def list_entries(stream: Stream, request: Message) -> None:
    top = os.path.realpath(resolve(request["path"]))
    send_all(stream, batches(_walk(top, request["recursive"])))


def describe(stream: Stream, request: Message) -> None:
    path = resolve(request["path"])
    if request["follow"]:
        path = os.path.realpath(path)
    stream.end(_entry(path, path))


def locate(stream: Stream, request: Message) -> None:
    """Where a write, move or removal would really land, and whether something is there."""
    path = resolve(request["path"]).rstrip("/") or "/"
    folder, name = os.path.split(path)
    follow = request["follow"] or name in (".", "..")
    real = os.path.realpath(path) if follow else os.path.join(os.path.realpath(folder), name)
    holds = request["content"] is not None and _holds(real, request["content"].encode("latin-1"))
    stream.end(
        {"path": real, "exists": os.path.lexists(real), "is_folder": os.path.isdir(real), "holds_content": holds}
    )


def make_folder(stream: Stream, request: Message) -> None:
    _make_folders(resolve(request["path"]))
    stream.end()


def link(stream: Stream, request: Message) -> None:
    path = resolve(request["path"])
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    os.symlink(request["target"], path)
    stream.end()


def move(stream: Stream, request: Message) -> None:
    source, destination = resolve(request["path"]), resolve(request["to"])
    os.lstat(source)
    _make_folders(os.path.dirname(destination.rstrip("/")))
    try:
        os.replace(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _move_across_mounts(source, destination)
    stream.end()


def remove(stream: Stream, request: Message) -> None:
    _remove(resolve(request["path"]).rstrip("/") or "/")
    stream.end()


def ensure_content(path: str, content: bytes) -> None:
    """Leaves a file that already holds `content` alone: it may be the caller's own, in a mount."""
    if _holds(path, content):
        return
    _make_folders(os.path.dirname(path))
    with open(_open_regular(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
        file.write(content)


class Write:
    """Fills a temporary file and renames it, so that a write that fails leaves the old content whole."""

    def __init__(self, stream: Stream, request: Message) -> None:
        self._stream = stream
        self._path = os.path.realpath(resolve(request["path"]))
        self._executable = request["executable"]
        folder = os.path.dirname(self._path)
        _make_folders(folder)
        self._attributes: dict[str, str] = request.get("attributes", {})
        self._mode, suffix = 0o644, OF_A_NEW_FILE
        with contextlib.suppress(FileNotFoundError):
            existing = _open_regular(self._path, os.O_WRONLY)
            self._mode, suffix = os.fstat(existing).st_mode & 0o777, ""
            os.close(existing)
        self._temporary: str | None = f"{folder}/{TEMPORARY}{os.urandom(6).hex()}{suffix}"
        if _is_mounted_file(self._path):
            self._temporary = None
            self._descriptor = _open_regular(self._path, os.O_WRONLY | os.O_TRUNC)
        else:
            self._descriptor = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        stream.on_data = self._append
        stream.on_eof = self._commit
        stream.on_control = lambda _: stream.end()
        stream.on_end = self._clean_up

    def _append(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]
        self._stream.consumed(data)

    def _commit(self) -> None:
        try:
            for name, value in self._attributes.items():
                os.setxattr(self._descriptor, name, value.encode())
        except OSError as error:
            raise OSError(error.errno, f"Cannot keep metadata with the file: {error.strerror}") from None
        if self._executable is not None:
            self._mode = self._mode | 0o111 if self._executable else self._mode & ~0o111
        os.fchmod(self._descriptor, self._mode)
        if self._temporary:
            os.replace(self._temporary, self._path)
            self._temporary = None
        self._stream.end()

    def _clean_up(self) -> None:
        os.close(self._descriptor)
        if self._temporary:
            with contextlib.suppress(OSError):
                os.unlink(self._temporary)


def _holds(path: str, content: bytes) -> bool:
    with contextlib.suppress(FileNotFoundError), open(_open_regular(path, os.O_RDONLY), "rb") as file:
        return file.read(len(content) + 1) == content
    return False


def _is_mounted_file(path: str) -> bool:
    """A file that is a mount of its own cannot be renamed over."""

    def mount_id(of: str) -> bytes | int:
        descriptor = os.open(of, os.O_PATH)
        try:
            with open(f"/proc/self/fdinfo/{descriptor}", "rb") as info:
                # gVisor has no such line, but gives each mount a device number of its own.
                return next((line for line in info if line.startswith(b"mnt_id")), os.fstat(descriptor).st_dev)
        finally:
            os.close(descriptor)

    return os.path.exists(path) and mount_id(path) != mount_id(os.path.dirname(path))


def send_all(stream: Stream, chunks: Iterator[bytes]) -> None:
    def send_more() -> None:
        while stream.credit > 0:
            chunk = next(chunks, None)
            if chunk is None:
                stream.end()
                return
            stream.send(wire.DATA, chunk)

    stream.on_credit = send_more
    stream.on_control = lambda _: stream.end()
    send_more()


def _open_regular(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o644)
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISREG(mode):
        return descriptor
    os.close(descriptor)
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    raise OSError(errno.EINVAL, "Not a regular file")


def _make_folders(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
    except RecursionError:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG)) from None


def _entry(path: str, name: str, top: str = "") -> Message:
    info = os.lstat(path)
    kind = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "link"}.get(stat.S_IFMT(info.st_mode))
    entry = {"name": name, "kind": kind or "other", "size": info.st_size, "mode": info.st_mode & 0o7777}
    entry["modified"] = info.st_mtime
    if kind == "link":
        entry["target"] = os.readlink(path)
        if top and (real := os.path.realpath(path)).startswith(top + "/"):
            entry["leads_to"] = real[len(top) + 1 :]
    return entry


def _walk(top: str, recursive: bool) -> Iterator[Message]:
    """Parents come before their children."""
    pending = [""]
    while pending:
        prefix = pending.pop()
        for name in sorted(os.listdir(f"{top}/{prefix}")):
            try:
                entry = _entry(f"{top}/{prefix}{name}", prefix + name, top)
            except FileNotFoundError:
                continue
            if recursive and entry["kind"] == "dir":
                entry["unreadable"] = not os.access(f"{top}/{prefix}{name}", os.R_OK | os.X_OK)
            yield entry
            if entry.get("unreadable") is False:
                pending.append(f"{prefix}{name}/")


def batches(entries: Iterator[Message]) -> Iterator[bytes]:
    batch: list[bytes] = []
    size = 0
    for entry in entries:
        batch.append(wire.dumps(entry))
        size += len(batch[-1])
        if size > 65536:
            yield b"[" + b",".join(batch) + b"]"
            batch, size = [], 0
    yield b"[" + b",".join(batch) + b"]"


def _remove(path: str) -> None:
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
        return
    # Trying this first refuses a mount point or a read-only folder before anything in it is lost.
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY or os.path.basename(path) == "..":
            raise
        import shutil

        shutil.rmtree(path)


def _move_across_mounts(source: str, destination: str) -> None:
    import shutil

    if os.path.isdir(destination) and not os.path.islink(destination):
        if not os.path.isdir(source):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        os.rmdir(destination)
    shutil.move(source, destination)
