"""Tells which entries of the workspace and the writable mounts an execution changed.

We keep an index of them and bring it up to date before and after each execution. A small tree is
simply read again. A large one is followed with inotify, whose instances are too scarce to give every sandbox one.
"""

import contextlib
import os
import stat
import time
from collections.abc import Sequence

from stockade.guest import files
from stockade.linux import syscalls_unsafe
from stockade.protocol.messages import ChangeKind

_SMALL = 64
_MOST_INDEXED = 100_000
_MOST_READ_AGAIN = 10_000
_SECONDS_PER_REFRESH = 0.5
_MOST_REPORTED = 1000
_MOST_REPORTED_BYTES = 60_000

_FOLDER = 0  # a folder's signature; a file's is never 0
_WATCHED = 0x3CE | 0x0300_0000  # modify, attrib, close-write, moves, create, delete; folders only, no links
_OVERFLOW = 0x4000
_CLOCK_REALTIME_COARSE = 5

# Before Linux 6.13 timestamps move in ticks, so two writes within one tick look like one.
_release = os.uname().release.split(".")
_COARSE_TIMESTAMPS = (int(_release[0]), int(_release[1].partition("-")[0])) < (6, 13)

Journal = dict[str, int | None]  # each touched path's signature when the execution began
Changes = tuple[list[tuple[str, ChangeKind, bool]], bool]  # path, kind and whether a folder; whether there may be more


def report(parts: list[Changes]) -> Changes:
    """As much as a reply holds. Paths in the working folder start from there."""
    listed = list(dict.fromkeys(change for changes, _ in parts for change in changes))  # two indexes may overlap
    reported, room = [], _MOST_REPORTED_BYTES
    for path, kind, is_folder in listed[:_MOST_REPORTED]:
        room -= len(os.fsencode(path))
        if room < 0:
            break
        reported.append((files.shown(path.removeprefix(f"{files.workdir}/")), kind, is_folder))
    return reported, any(may_be_more for _, may_be_more in parts) or len(reported) < len(listed)


class Index:
    def __init__(self, roots: Sequence[str], unchanging: Sequence[str]) -> None:
        self._roots = [path for path in roots if not os.path.isfile(path)]  # a copy's folder may be made later
        self._lone_files = [path.rpartition("/")[::2] for path in roots if path not in self._roots]
        self._unchanging = frozenset(unchanging)
        self._folders: dict[str, dict[str, int]] = {}
        self._size = 0
        self._incomplete = False
        self._unread: set[str] = set()  # folders that a refresh ran out of time for
        self._deadline = 0.0
        self._newest = 0
        self._has_other_names = False  # a changed file is hard-linked, and events name only one of its paths
        self._journals: dict[int, Journal] = {}
        self._inotify = -1
        self._can_watch = True
        self._watches: dict[int, str] = {}

    def open_journal(self) -> Journal:
        self._refresh()
        for folder in sorted(self._unread):
            if folder in self._unread and time.monotonic() < self._deadline:
                self._read_tree(folder)
        while _COARSE_TIMESTAMPS and 0 <= self._newest - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) < 10**7:
            time.sleep(time.clock_getres(_CLOCK_REALTIME_COARSE))
        journal: Journal = {}
        self._journals[id(journal)] = journal
        return journal

    def forget(self, journal: Journal) -> None:
        del self._journals[id(journal)]

    def changes(self, journal: Journal) -> Changes:
        self._refresh()
        may_be_more = self._incomplete or bool(self._unread)
        if not journal:
            return [], may_be_more
        found: list[tuple[str, ChangeKind, bool]] = []
        for path, before in journal.items():
            folder, _, name = path.rpartition("/")
            after = self._folders.get(folder, {}).get(name)
            if before != after:
                kind: ChangeKind = "created" if before is None else "deleted" if after is None else "modified"
                found.append((path, kind, (before if after is None else after) == _FOLDER))
        # A folder is not listed when something in it is.
        implied = {path.rpartition("/")[0] for path, _, _ in found}
        return sorted(change for change in found if not (change[2] and change[0] in implied)), may_be_more

    def _refresh(self) -> None:
        self._deadline = time.monotonic() + _SECONDS_PER_REFRESH
        for folder, name in self._lone_files:
            self._folders.setdefault(folder, {})
            self._look_at(folder, name)
        if self._inotify < 0 or not self._apply_events():
            self._read_tree(*self._roots)

    def _read_tree(self, *tops: str) -> None:
        pending = list(tops)
        while pending:
            folder = pending.pop()
            self._watch(folder)
            known = self._folders.setdefault(folder, {})
            try:
                names = os.listdir(folder)
            except OSError:
                names = []
            for name in known.keys() - names:
                self._remove(folder, name)
            # What an earlier refresh did not reach comes first.
            for name in sorted(names, key=known.__contains__) if folder in self._unread else names:
                if time.monotonic() > self._deadline:
                    self._unread.update([folder, *pending])
                    return
                if self._look_at(folder, name):
                    pending.append(f"{folder}/{name}")
                    if folder in self._unread and pending[-1] not in self._folders:
                        self._unread.add(pending[-1])
            self._unread.discard(folder)
            if self._size > _SMALL and self._inotify < 0 and self._can_watch:
                self._start_watching()
                pending = list(self._roots)

    def _look_at(self, folder: str, name: str) -> bool:
        """Updates one entry, and says whether it is a folder to look into."""
        known, path = self._folders[folder], f"{folder}/{name}"
        if path in self._unchanging:
            return False
        if name not in known and self._size >= (_MOST_INDEXED if self._can_watch else _MOST_READ_AGAIN):
            self._incomplete = True
            return False
        try:
            info = os.lstat(path)
        except OSError:
            self._remove(folder, name)
            return False
        signature = _FOLDER
        if not stat.S_ISDIR(info.st_mode):
            signature = hash((info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_mode)) or 1
            self._newest = max(self._newest, info.st_ctime_ns)
        if known.get(name) != signature:
            self._has_other_names |= signature != _FOLDER and info.st_nlink > 1
            # In a folder that was never read to the end, a new name need not be a new file.
            if name in known or folder not in self._unread:
                self._remove(folder, name)
                self._note(path, None)
            known[name] = signature
            self._size += 1
        return signature == _FOLDER

    def _remove(self, folder: str, name: str) -> None:
        if name not in self._folders[folder]:
            return
        pending = [(f"{folder}/{name}", self._folders[folder].pop(name))]
        while pending:
            path, signature = pending.pop()
            self._note(path, signature)
            self._size -= 1
            self._unread.discard(path)
            pending += [(f"{path}/{inner}", each) for inner, each in self._folders.pop(path, {}).items()]

    def _note(self, path: str, before: int | None) -> None:
        for journal in self._journals.values():
            if len(journal) < 2 * _MOST_INDEXED:
                journal.setdefault(path, before)

    def _start_watching(self) -> None:
        try:
            self._inotify = syscalls_unsafe.inotify_open()
        except OSError:
            self._can_watch = False

    def _watch(self, folder: str) -> None:
        if self._inotify < 0:
            return
        try:
            self._watches[syscalls_unsafe.inotify_watch(self._inotify, folder, _WATCHED)] = folder
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass
        except OSError:  # out of watches
            os.close(self._inotify)
            self._inotify, self._can_watch = -1, False

    def _apply_events(self) -> bool:
        """False if the events do not tell all, so that everything has to be read again."""
        events = bytearray()
        with contextlib.suppress(BlockingIOError):
            while len(events) < 4 << 20:
                events += os.read(self._inotify, 65536)
        touched = {}
        for watch, mask, _, name in syscalls_unsafe.inotify_events(bytes(events)):
            if mask & _OVERFLOW:
                return False
            if name and watch in self._watches:
                touched[self._watches[watch], name] = True
            elif mask & 0x8000:  # the watch is gone
                self._watches.pop(watch, None)
        self._has_other_names = False
        for folder, name in touched:
            if folder in self._folders and self._look_at(folder, name):
                self._read_tree(f"{folder}/{name}")
        return not self._has_other_names
