"""Packs the sandbox's writable files for a snapshot, and unpacks them in another. The host stores this unread.

It is frames: OPEN describes an entry, and a file's content follows as DATA, with CREDIT for a hole, up to an END.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Generator, Iterator, Sequence

from stockade.guest import files
from stockade.guest.channel import Stream
from stockade.guest.executions import State
from stockade.protocol import messages, wire

_SCRATCH = ("/workspace", "/home/user", "/tmp", "/dev/shm")
_PIECE = 65536
_LARGEST_RELOCATED = 1 << 18
_ZEROS = bytes(_PIECE)


def pack(state: State, stream: Stream, request: messages.PackFiles) -> None:
    lost: list[str] = []
    frames = _frames(request, frozenset((*state.settings.unchanging, *request.mounts, *request.copies)), lost)
    stream.on_end = frames.close
    files.send_all(stream, wire.gathered(frames), lambda: messages.Carried(messages.as_lost(lost)))


def _frames(request: messages.PackFiles, skipped: frozenset[str], lost: list[str]) -> Generator[bytes, None, None]:
    for path in request.removed:
        yield wire.frame(wire.OPEN, 0, wire.dumps([path, 0, 0, None, {}]))
    names: dict[tuple[int, int], str] = {}
    mounts = tuple(f"{path}/" for path in request.mounts)
    pending = [(path, False) for path in reversed(request.changed) if not f"{path}/".startswith(mounts)] + [
        (path, True) for path in _SCRATCH if path not in skipped
    ]
    with contextlib.ExitStack() as relock:
        while pending:
            name, with_content = pending.pop()
            path = files.placed(name)
            try:
                info = os.lstat(path)
                kind, rights = stat.S_IFMT(info.st_mode), 0o500 if stat.S_ISDIR(info.st_mode) else 0o400
                if kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO):
                    lost += [f"the socket {name[:200]}"] * stat.S_ISSOCK(info.st_mode)
                    continue
                if with_content and _is_shown_from_outside(path, info):
                    continue
                if info.st_mode & rights != rights:
                    os.chmod(path, info.st_mode | rights)
                    relock.callback(_set_mode, path, info.st_mode)
                yield from _entry(path, info, names)
                if kind == stat.S_IFDIR and with_content:
                    pending += [
                        (inner, True) for each in os.listdir(path) if (inner := f"{name}/{each}") not in skipped
                    ]
            except FileNotFoundError:
                continue
            except OSError as error:
                lost.append(f"the file {path[:200]}: {error.strerror}")


def _is_shown_from_outside(path: str, info: os.stat_result) -> bool:
    """A read-only mount that an engine has put in the scratch space, such as a Python that lies in /tmp."""
    return (
        not stat.S_ISLNK(info.st_mode)
        and path not in _SCRATCH
        and info.st_dev != os.lstat(os.path.dirname(path)).st_dev
        and bool(os.statvfs(path).f_flag & os.ST_RDONLY)
    )


def _entry(path: str, info: os.stat_result, names: dict[tuple[int, int], str]) -> Iterator[bytes]:
    target = os.readlink(path) if stat.S_ISLNK(info.st_mode) else None
    if stat.S_ISREG(info.st_mode) and info.st_nlink > 1 and names.setdefault((info.st_dev, info.st_ino), path) != path:
        target = names[info.st_dev, info.st_ino]
    attributes = {} if target else files.attributes_of(path)
    header = wire.frame(
        wire.OPEN,
        0,
        wire.dumps([files.shown(path), info.st_mode, info.st_mtime_ns, target and files.shown(target), attributes]),
    )
    if target or not stat.S_ISREG(info.st_mode):
        yield header
        return
    with open(os.open(path, os.O_NONBLOCK | os.O_NOFOLLOW), "rb", buffering=0) as file:
        yield header
        left = info.st_size
        while left > 0 and (data := file.read(min(left, _PIECE))):
            left -= len(data)
            yield wire.frame(wire.CREDIT, 0) if data == _ZEROS else wire.frame(wire.DATA, 0, data)
    yield wire.frame(wire.END, 0)


def _set_mode(path: str, mode: int) -> None:
    with contextlib.suppress(OSError):
        os.chmod(path, mode & 0o1777)


def unpack(state: State, stream: Stream, request: messages.UnpackFiles) -> None:
    lost: list[str] = []
    decoder, writer = wire.Decoder(wire.CHUNK), _write_each(request.skipped, lost)

    def take(data: bytes) -> None:
        try:
            for kind, _, payload in decoder.feed(data):
                writer.send((kind, payload))
        except (ValueError, TypeError, AttributeError, OverflowError):
            raise OSError(errno.EINVAL, "its files are damaged") from None
        stream.consumed(data)

    def finish() -> None:
        writer.close()
        stream.end(messages.Carried(messages.as_lost(lost)))

    stream.on_data, stream.on_eof, stream.on_end = take, finish, writer.close
    stream.on_control = lambda _: stream.end()
    next(writer)


def _write_each(skipped: Sequence[str], lost: list[str]) -> Generator[None, tuple[int, bytes], None]:
    beneath, folders = tuple(f"{each}/" for each in skipped), []
    above = {each[:at] for each in skipped for at, letter in enumerate(each) if letter == "/"}
    try:
        while True:
            kind, payload = yield
            if kind != wire.OPEN:  # the content of a file that is passed over
                continue
            path, mode, modified, target, attributes = wire.loads(payload)
            if f"{path}/".startswith(beneath):
                continue
            try:
                if not stat.S_ISDIR(mode) and path in above:  # making way would empty the host's folder
                    raise OSError(errno.EBUSY, "a mount lies in its place")
                path = files.placed(path)
                _make_way(path, keep_folder=stat.S_ISDIR(mode))
                if stat.S_ISDIR(mode):
                    os.makedirs(path, exist_ok=True)
                    folders.append((path, mode, modified))
                elif target:
                    (os.symlink if stat.S_ISLNK(mode) else os.link)(files.placed(target), path)
                elif stat.S_ISFIFO(mode):
                    os.mkfifo(path, mode & 0o777)
                elif mode:
                    with open(path, "xb") as file:
                        while (frame := (yield))[0] != wire.END:
                            _ = file.write(frame[1]) if frame[0] == wire.DATA else file.seek(_PIECE, os.SEEK_CUR)
                        file.truncate()
                    if files.shown(path) != path:
                        _relocate(path)
                for name, value in attributes.items():
                    os.setxattr(path, name, value.encode())
                if stat.S_ISREG(mode):
                    _set_mode(path, mode)
                    os.utime(path, ns=(modified, modified))
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EFBIG):
                    raise OSError(error.errno, "its files do not fit `disk`, `memory` or `max_file_size`") from None
                lost.append(f"the file {path[:200]}: {error.strerror}")
    finally:
        for path, mode, modified in reversed(folders):
            _set_mode(path, mode)
            with contextlib.suppress(OSError):
                os.utime(path, ns=(modified, modified))


def _relocate(path: str) -> None:
    """Installers and git write down where things lie, and each sandbox's folders lie elsewhere."""
    folder, _, name = path.rpartition("/")
    is_for_imports = folder.endswith("/site-packages") and (name.endswith((".pth", ".egg-link")) or "editable" in name)
    if is_for_imports or folder.endswith(("/bin", "/.bin")) or name in ("pyvenv.cfg", ".git", "gitdir"):
        with open(path, "r+b") as file:
            text = file.read(_LARGEST_RELOCATED)
            if not (file.read(1) or b"\0" in text) and (moved := files.moved_here(text)) != text:
                file.seek(0)
                file.truncate(file.write(moved))


def _make_way(path: str, keep_folder: bool) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if not (keep_folder and stat.S_ISDIR(os.lstat(path).st_mode)):
            files.remove_path(path)
