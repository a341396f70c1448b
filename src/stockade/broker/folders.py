"""The folders on the host's disk in which a sandbox may write: what lies in them, and how much."""

import contextlib
import errno
import itertools
import os
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

from stockade.broker.calls import failure

_FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW
_MOST_TRIES = 20  # what is left then is swept away by a later warden
_QUICK = 0.002  # seconds
_FEW = 32


def path_to(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


class Folders:
    def __init__(self, writable: Sequence[str], room: int, most_files: int) -> None:
        self._writable, self._prefixes = writable, tuple(f"{each}/" for each in writable)
        self.room, self.most_files = room, most_files
        self.used = self.files = 0
        self.time_taken = 0.0  # by the last measure()
        self._measured_at = 0.0
        self._free = self._free_now()
        self._made_since = 0
        self._measuring = threading.Lock()

    def holds(self, descriptor: int) -> bool:
        """Landlock lets no file be linked or moved in from outside, so what lies here is the guest's own."""
        return f"{os.readlink(path_to(descriptor))}/".startswith(self._prefixes)

    @contextlib.contextmanager
    def own(self, path: str, flags: int = 0) -> Iterator[str]:
        """A path that goes on leading to the file that was checked, whatever the guest renames."""
        descriptor = os.open(path, os.O_PATH | flags)
        try:
            if not self.holds(descriptor):
                raise failure(errno.EROFS)
            yield path_to(descriptor)
        finally:
            os.close(descriptor)

    def is_full(self) -> bool:
        """Asked before each new file. They are counted again only if the whole disk has lost enough to fill ours."""
        self._made_since += 1
        grown = self._free[0] - self._free_now()[0]
        is_cheap = grown != 0 and self.files < _FEW  # and what others free on that disk would hide what it wrote
        if not is_cheap and self.used + max(0, grown) < self.room and self.files + self._made_since < self.most_files:
            return False
        if is_cheap or self.time_taken < _QUICK or time.monotonic() - self._measured_at > 4 * self.time_taken:
            self.measure()
        return self.used >= self.room or self.files >= self.most_files

    def may_have_changed(self) -> bool:
        return self._free != self._free_now() or bool(self._made_since)

    def measure(self, pids: Iterable[int] = ()) -> None:
        """It adds the deleted files that these processes keep open."""
        with self._measuring:
            began, self._free, self._made_since = time.monotonic(), self._free_now(), 0
            sizes: dict[int, int] = {}
            names = 0  # each hard link counts, as on a tmpfs
            try:
                disks = {os.lstat(each).st_dev for each in self._writable}  # a memfd is on none, and is memory
                deleted = (info for pid in pids for info in _deleted_files(pid) if info.st_dev in disks)
                for info in itertools.chain(self._entries(), deleted):
                    names += bool(info.st_nlink) or info.st_ino not in sizes
                    sizes[info.st_ino] = 0 if stat.S_ISDIR(info.st_mode) else info.st_blocks * 512
                self.used, self.files = sum(sizes.values()), names
            except OSError:  # nested too deeply to be seen
                self.used = max(self.used, self.room) + self.room
            self._measured_at = time.monotonic()
            self.time_taken = self._measured_at - began

    def _entries(self) -> Iterator[os.stat_result]:
        pending = [(each, os.lstat(each).st_mode) for each in self._writable]
        with contextlib.ExitStack() as locked:
            while pending:
                folder, mode = pending.pop()
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    if mode & 0o500 != 0o500:
                        os.chmod(held := locked.enter_context(self.own(folder, _FOLDER)), mode | 0o500)
                        locked.callback(os.chmod, held, mode)
                    for entry in os.scandir(folder):
                        with contextlib.suppress(FileNotFoundError):
                            yield (info := entry.stat(follow_symlinks=False))
                            pending += [(entry.path, info.st_mode)] * stat.S_ISDIR(info.st_mode)

    def _free_now(self) -> tuple[int, int]:
        """Bytes and inodes. On a tmpfs, a folder or a link takes only the second."""
        disk = os.statvfs(self._writable[0])
        return disk.f_bfree * disk.f_frsize, disk.f_ffree


def _deleted_files(pid: int) -> Iterator[os.stat_result]:
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((info := os.stat(f"/proc/{pid}/fd/{name}")).st_mode) and not info.st_nlink:
                    yield info


def remove_tree(top: str) -> None:
    """However deep or locked, and through no link. Another process may be removing it too."""
    for _ in range(_MOST_TRIES):
        with contextlib.suppress(OSError):
            empty(top)
            os.rmdir(top)
        if not os.path.lexists(top):
            return


def empty(top: str) -> None:
    """Inner folders are first moved up to the top."""
    pending, names = ["."], (f".{os.urandom(8).hex()}-{number}" for number in itertools.count())
    with _unlocked(top) as outer:
        while pending:
            with _unlocked(f"{outer}/{(name := pending.pop())}") as folder:
                for entry in list(os.scandir(folder)):
                    if not entry.is_dir(follow_symlinks=False):
                        os.unlink(entry.path)
                    elif name == ".":
                        pending.append(entry.name)
                    else:
                        pending.append(next(names))
                        with _unlocked(entry.path):
                            os.rename(entry.path, f"{outer}/{pending[-1]}")
            if name != ".":
                os.rmdir(f"{outer}/{name}")


@contextlib.contextmanager
def _unlocked(path: str) -> Iterator[str]:
    descriptor = os.open(path, os.O_PATH | _FOLDER)
    try:
        if os.fstat(descriptor).st_mode & 0o700 != 0o700:
            os.chmod(path_to(descriptor), 0o700)
        yield path_to(descriptor)
    finally:
        os.close(descriptor)
