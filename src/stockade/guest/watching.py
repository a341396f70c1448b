"""Reports what changes in a folder. Imported at the first request to watch one."""

import contextlib
import errno
import os
import stat
from collections import deque

from stockade.guest import files
from stockade.guest.channel import Stream
from stockade.guest.files import resolve
from stockade.linux import syscalls_unsafe
from stockade.linux.reactor import Reactor
from stockade.protocol import messages, wire

_MOVED_FROM, _MOVED_TO, _CREATED = 0x40, 0x80, 0x100
_KINDS: dict[int, messages.WatchedKind] = {
    0x2: "write",
    0x4: "chmod",
    _MOVED_FROM: "rename",
    _MOVED_TO: "create",
    _CREATED: "create",
    0x200: "remove",
}
_OVERFLOW, _GONE, _ONLY_FOLDERS, _IS_FOLDER = 0x4000, 0x8000, 0x0100_0000, 0x4000_0000
_MOST_UNSENT = 4 << 20
_READS_PER_TURN = 16


class Watches:
    """All of a sandbox's watches share one inotify instance, since those are scarce."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._inotify = -1
        self._open: list[_OpenWatch] = []

    def serve(self, stream: Stream, request: messages.Watch) -> None:
        if self._inotify < 0:
            self._inotify = syscalls_unsafe.inotify_open()
            self._reactor.on_readable(self._inotify, self.read)
        self.read()  # what happened before is not the new watch's
        watch = _OpenWatch(self, stream, request)
        self._open.append(watch)
        stream.on_end = lambda: self._forget(watch)
        watch.follow("", announce=False)

    def add(self, folder: str) -> int:
        try:
            return syscalls_unsafe.inotify_watch(self._inotify, folder, sum(_KINDS) | _ONLY_FOLDERS)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise OSError(errno.E2BIG, "Too many folders to watch; name a smaller one") from None
            raise OSError(error.errno, os.strerror(error.errno or errno.EIO)) from None

    def read(self) -> None:
        for _ in range(_READS_PER_TURN):
            try:
                data = os.read(self._inotify, 65536)
            except OSError:  # nothing more, or the last watch has just ended
                return
            events = list(syscalls_unsafe.inotify_events(data))
            for watch in list(self._open):
                watch.take(events)

    def _forget(self, watch: "_OpenWatch") -> None:
        self._open.remove(watch)
        if not self._open:
            self._reactor.on_readable(self._inotify, None)
            os.close(self._inotify)
            self._inotify = -1


class _OpenWatch:
    def __init__(self, watches: Watches, stream: Stream, request: messages.Watch) -> None:
        self._watches = watches
        self._stream = stream
        self._top = resolve(request.path).rstrip("/")
        self._is_recursive, self._wants_entries = request.recursive, request.entries
        self._folders: dict[int, str] = {}  # each one's prefix, by its watch descriptor
        self._own_write = (0, False)  # the cookie of our last rename into place, and whether the file is new
        self._unsent: deque[bytes] = deque()
        self._unsent_size = 0
        stream.on_credit = self._send
        stream.on_control = self._control

    def follow(self, prefix: str, announce: bool) -> None:
        """With `announce`, what a new folder holds already is reported, since it came too early to be seen."""
        pending = [prefix]
        while pending:
            prefix = pending.pop()
            try:
                self._folders[self._watches.add(f"{self._top}/{prefix}")] = prefix
                names = sorted(os.listdir(f"{self._top}/{prefix}")) if self._is_recursive else []
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                if prefix:
                    continue
                raise
            for name in (prefix + each for each in names if not each.startswith(files.TEMPORARY)):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    info = os.lstat(f"{self._top}/{name}")
                    if stat.S_ISDIR(info.st_mode):
                        pending.append(f"{name}/")
                    if announce:
                        self._report(name, "create")
                    if announce and stat.S_ISREG(info.st_mode) and info.st_size:
                        self._report(name, "write")

    def take(self, events: list[tuple[int, int, int, str]]) -> None:
        try:
            for number, mask, cookie, name in events:
                if mask & _OVERFLOW:
                    raise _fell_behind()
                if mask & _GONE:
                    self._folders.pop(number, None)
                elif name and number in self._folders:
                    self._take_one(self._folders[number], name, mask, cookie)
            self._send()
        except OSError as error:
            self._stream.fail(error)

    def _take_one(self, prefix: str, name: str, mask: int, cookie: int) -> None:
        path = prefix + name
        # A write of ours fills a temporary file. It is told as what happened to that file, under its final name.
        if name.startswith(files.TEMPORARY):
            if mask & _MOVED_FROM:
                self._own_write = cookie, name.endswith(files.OF_A_NEW_FILE)
        elif mask & _MOVED_TO and cookie == self._own_write[0]:
            if self._own_write[1]:
                self._report(path, "create")
            self._report(path, "write", "chmod")
        else:
            self._report(path, *(kind for bit, kind in _KINDS.items() if mask & bit))
            if mask & _IS_FOLDER and mask & _MOVED_FROM:
                self._folders = {n: each for n, each in self._folders.items() if not each.startswith(f"{path}/")}
            elif mask & _IS_FOLDER and mask & (_CREATED | _MOVED_TO) and self._is_recursive:
                self.follow(f"{path}/", announce=True)

    def _report(self, name: str, *kinds: messages.WatchedKind) -> None:
        for kind in kinds:
            entry = None
            if self._wants_entries and kind not in ("remove", "rename"):
                with contextlib.suppress(OSError):
                    entry = files.entry_at(f"{self._top}/{name}", name, detailed=True)
            self._queue(messages.Change(kind, name, entry))

    def _queue(self, change: messages.Change) -> None:
        self._unsent.append(wire.dumps(wire.to_plain(change)))
        self._unsent_size += len(self._unsent[-1])
        if self._unsent_size > _MOST_UNSENT:
            raise _fell_behind()

    def _control(self, message: messages.Control) -> None:
        if not isinstance(message, messages.Mark):
            self._stream.end()
            return
        self._watches.read()
        self._queue(messages.Change("mark", message.name))
        self._send()

    def _send(self) -> None:
        while self._unsent and self._stream.credit > 0:
            batch, size_after = [], self._unsent_size - 65536
            while self._unsent and self._unsent_size > size_after:
                batch.append(self._unsent.popleft())
                self._unsent_size -= len(batch[-1])
            self._stream.send(wire.DATA, b"[" + b",".join(batch) + b"]")


def _fell_behind() -> OSError:
    return OSError(errno.EOVERFLOW, "Changes came faster than they were fetched, so some are lost; watch again")
