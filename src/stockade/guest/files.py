"""File requests. They run in the supervisor, with the agent's own rights, and must never block it."""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Generator, Iterator, Sequence

from stockade.guest.channel import Stream, failure
from stockade.protocol import messages, wire
from stockade.protocol.messages import Entry

WORKSPACE = "/workspace"
OWN_FOLDER = "/tmp/.stockade"
# A write's temporary file is named with these, by which a watch knows it.
TEMPORARY, OF_A_NEW_FILE = ".stockade-", "-new"
_ROOM_FOR_ATTRIBUTES = 8192

workdir = WORKSPACE  # where relative paths start
_root, _rooted = "", tuple[str, ...]()


def set_root(root: str, folders: Sequence[str]) -> None:
    """Where the guest has no root of its own: in requests and replies, `folders` stand for those under `root`."""
    global _root, _rooted
    _root, _rooted = root, tuple(f"{each}/" for each in folders)
    set_workdir(WORKSPACE)


def placed(path: str) -> str:
    """Where the guest's programs find it."""
    return _root + path if f"{path}/".startswith(_rooted) and not f"{path}/".startswith(f"{_root}/") else path


def shown(path: str) -> str:
    """The other way round."""
    return path[len(_root) :] if path.startswith(f"{_root}/") else path


def moved_here(text: bytes) -> bytes:
    """With our own root and Python, in place of those of any other sandbox that had no root of its own."""
    import re

    walls, ours = os.path.split(os.fsencode(_root))
    any_walls = re.escape(os.path.dirname(walls)) + rb"/stockade-walls-\w+/(python|\d+)(?=/)"
    return re.sub(any_walls, lambda found: b"%s/%s" % (walls, ours if found[1].isdigit() else found[1]), text)


def resolve(path: str) -> str:
    if path == "~" or path.startswith("~/"):
        path = "/home/user" + path[1:]
    return os.path.join(workdir, placed(path))


def set_workdir(path: str) -> None:
    global workdir
    workdir = placed(path)


def read(stream: Stream, request: messages.Read) -> None:
    descriptor = _open_regular(resolve(request.path), os.O_RDONLY)
    stream.on_end = lambda: os.close(descriptor)
    info = os.fstat(descriptor)
    if info.st_size > request.limit:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    send_all(stream, iter(lambda: os.read(descriptor, wire.CHUNK), b""))


def read_many(stream: Stream, request: messages.ReadMany) -> None:
    send_all(stream, wire.gathered(_framed(resolve(request.path), request.names)))


def _framed(top: str, names: Sequence[str]) -> Iterator[bytes]:
    for name in names:
        try:
            descriptor = _open_regular(f"{top}/{name}", os.O_RDONLY)
            try:
                yield from wire.file_frames(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            yield wire.frame(wire.FAIL, 0, wire.encode(failure(error)))


def list_entries(stream: Stream, request: messages.List) -> None:
    send_all(stream, _batches(_walk(os.path.realpath(resolve(request.path)), request)))


def describe(stream: Stream, request: messages.Stat) -> None:
    path = resolve(request.path) if request.detailed else os.path.realpath(resolve(request.path))
    stream.end(entry_at(path, shown(path), request.detailed))


def locate(stream: Stream, request: messages.Locate) -> None:
    path = resolve(request.path).rstrip("/") or "/"
    folder, name = os.path.split(path)
    follow = request.follow or name in (".", "..")
    real = os.path.realpath(path) if follow else os.path.join(os.path.realpath(folder), name)
    holds = request.content is not None and _holds(real, request.content.encode("latin-1"))
    stream.end(messages.Location(shown(real), os.path.lexists(real), os.path.isdir(real), holds))


def make_folder(stream: Stream, request: messages.Mkdir) -> None:
    _make_folders(resolve(request.path))
    stream.end()


def move(stream: Stream, request: messages.Move) -> None:
    source, destination = resolve(request.path), resolve(request.to)
    os.lstat(source)
    _make_folders(os.path.dirname(destination.rstrip("/")))
    try:
        os.replace(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _move_across_mounts(source, destination)
    stream.end()


def remove(stream: Stream, request: messages.Remove) -> None:
    remove_path(resolve(request.path).rstrip("/") or "/")
    stream.end()


def ensure_content(path: str, content: bytes) -> None:
    """Leaves a file that already holds `content` alone: it may be the caller's own, in a mount."""
    if _holds(path, content):
        return
    _make_folders(os.path.dirname(path))
    with open(_open_regular(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
        file.write(content)


class _Draft:
    """Fills a temporary file and renames it, so that a write that fails leaves the old content whole."""

    def __init__(self, path: str, is_new: bool = False) -> None:
        """`is_new` says that nothing is at `path` and that its folder exists, which saves looking."""
        self._path = path if is_new else os.path.realpath(path)
        folder = self._path.rpartition("/")[0]
        self._mode, suffix = 0o644, OF_A_NEW_FILE
        if not is_new:
            _make_folders(folder or "/")
            with contextlib.suppress(FileNotFoundError):
                existing = _open_regular(self._path, os.O_WRONLY)
                self._mode, suffix = os.fstat(existing).st_mode & 0o777, ""
                os.close(existing)
        self._temporary: str | None = f"{folder}/{TEMPORARY}{os.urandom(6).hex()}{suffix}"
        if not is_new and _is_mounted_file(self._path):
            self._temporary = None
            self.descriptor = _open_regular(self._path, os.O_WRONLY | os.O_TRUNC)
        else:
            self.descriptor = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def append(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self.descriptor, rest) :]

    def commit(self, executable: bool | None) -> None:
        if executable is not None:
            self._mode = self._mode | 0o111 if executable else self._mode & ~0o111
        os.fchmod(self.descriptor, self._mode)
        if self._temporary:
            os.replace(self._temporary, self._path)
            self._temporary = None

    def close(self) -> None:
        os.close(self.descriptor)
        if self._temporary:
            with contextlib.suppress(OSError):
                os.unlink(self._temporary)


def write(stream: Stream, request: messages.Write) -> None:
    draft = _Draft(resolve(request.path))

    def append(data: bytes) -> None:
        draft.append(data)
        stream.consumed(data)

    def commit() -> None:
        try:
            for name, value in (request.attributes or {}).items():
                os.setxattr(draft.descriptor, name, value.encode())
        except OSError as error:
            raise OSError(error.errno, f"Cannot keep metadata with the file: {error.strerror}") from None
        draft.commit(request.executable)
        stream.end()

    stream.on_data, stream.on_eof, stream.on_end = append, commit, draft.close
    stream.on_control = lambda _: stream.end()


def write_many(stream: Stream, request: messages.WriteMany) -> None:
    decoder, writer = wire.Decoder(wire.CHUNK), _write_each(resolve(request.path), request)

    def take(data: bytes) -> None:
        for kind, _, payload in decoder.feed(data):
            writer.send(payload if kind == wire.DATA else b"")
        stream.consumed(data)

    stream.on_data, stream.on_eof, stream.on_end = take, stream.end, writer.close
    stream.on_control = lambda _: stream.end()
    next(writer)


def _write_each(top: str, request: messages.WriteMany) -> Generator[None, bytes, None]:
    """It is sent each file's content in pieces, and then an empty one."""
    made = set()  # folders that were empty a moment ago, which saves a look for each of their files
    for name, mode, target, modified in request.items:
        path = f"{top}/{name}"
        try:
            if target is not None:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
                os.symlink(target, path)
            elif stat.S_ISDIR(mode):
                try:
                    os.mkdir(path)
                    made.add(name)
                except OSError:
                    _make_folders(path)
            else:
                draft = _Draft(path, is_new=name.rpartition("/")[0] in made or not os.path.lexists(path))
                try:
                    while data := (yield):
                        draft.append(data)
                    if modified is not None:
                        os.utime(draft.descriptor, ns=(modified, modified))
                    draft.commit(bool(mode & stat.S_IXUSR))
                finally:
                    draft.close()
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror}, for {name}") from None
    yield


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


def send_all(stream: Stream, chunks: Iterator[bytes], reply: Callable[[], wire.Message] = messages.Done) -> None:
    def send_more() -> None:
        while stream.credit > 0:
            chunk = next(chunks, None)
            if chunk is None:
                stream.end(reply())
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


def entry_at(path: str, name: str, detailed: bool) -> Entry:
    info, target = os.lstat(path), None
    if stat.S_ISLNK(info.st_mode):
        target = shown(os.path.realpath(path)) if detailed else os.readlink(path)
    if not detailed:
        return Entry(name, info.st_mode, info.st_size, info.st_mtime, target, changed=info.st_ctime)
    with contextlib.suppress(OSError):
        info = os.stat(path) if target else info
    (owner, group), attributes = _names(info.st_uid, info.st_gid), attributes_of(path)
    return Entry(name, info.st_mode, info.st_size, info.st_mtime, target, None, False, owner, group, attributes)


def _walk(top: str, request: messages.List) -> Iterator[Entry]:
    """A download needs a plain listing to be whole. A detailed one leaves out whatever cannot be read."""
    depth, detailed, closed = request.depth, request.detailed, frozenset(request.closed)
    pending = sorted(os.listdir(top), reverse=True)
    while pending:
        name = pending.pop()
        path = f"{top}/{name}"
        try:
            entry = entry_at(path, name, detailed)
            if stat.S_ISREG(entry.mode) and not entry.target:
                yield entry
                continue
            goes_deeper = entry.kind == "dir" and not entry.target and (depth is None or name.count("/") + 1 < depth)
            goes_deeper = goes_deeper and closed.isdisjoint((f"/{name}", name.rpartition("/")[2]))
            if entry.target and (real := os.path.realpath(path)).startswith(top + "/"):
                entry = entry._replace(leads_to=real[len(top) + 1 :])
            elif goes_deeper and not os.access(path, os.R_OK | os.X_OK):
                entry = entry._replace(unreadable=True)
            yield entry
            if goes_deeper and not entry.unreadable:
                pending += [f"{name}/{each}" for each in sorted(os.listdir(path), reverse=True)]
        except OSError as error:
            if not detailed and error.errno != errno.ENOENT:
                raise


def _batches(entries: Iterator[Entry]) -> Iterator[bytes]:
    """Each fits in a frame, even if every character takes twelve bytes of JSON."""
    batch: list[Entry] = []
    characters = 0
    for entry in entries:
        batch.append(entry)
        characters += 32 + len(entry.name)
        if entry.target or entry.attributes:
            characters += len(f"{entry.target}{entry.leads_to}{entry.attributes}")
        if characters > 8192:
            yield wire.dumps(wire.to_plain(batch))
            batch, characters = [], 0
    yield wire.dumps(wire.to_plain(batch))


def remove_path(path: str) -> None:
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


def attributes_of(path: str) -> dict[str, str]:
    found, room = {}, _ROOM_FOR_ATTRIBUTES
    with contextlib.suppress(OSError):
        for name in os.listxattr(path):
            if name.startswith("user."):
                value = os.getxattr(path, name)
                if (size := len(name) + len(value)) <= room:
                    room -= size
                    found[name] = value.decode(errors="replace")
    return found


@functools.lru_cache(maxsize=64)
def _names(uid: int, gid: int) -> tuple[str, str]:
    import grp  # only the server asks for names, so these two are not part of every start
    import pwd

    owner, group = str(uid), str(gid)
    with contextlib.suppress(KeyError):
        owner = pwd.getpwuid(uid).pw_name
    with contextlib.suppress(KeyError):
        group = grp.getgrgid(gid).gr_name
    return owner, group
