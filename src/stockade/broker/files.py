"""Changes to modes, owners and times, which Landlock lets pass; and a /proc, /dev and /etc of the guest's own."""

import contextlib
import errno
import fcntl
import functools
import os
import re
import stat
import struct
from collections.abc import Callable, Iterator, Mapping

from stockade.broker.calls import AT_FDCWD, GO_ON, Call, Handler, as_int, failure
from stockade.broker.family import Family
from stockade.broker.folders import Folders, path_to
from stockade.linux import descriptors, syscalls_unsafe

_NO_FOLLOW, _EMPTY_PATH = 0x100, 0x1000
_TIOCGPTN = 0x80045430
_MOST_TERMINALS = 64
_MOST_INOTIFY_INSTANCES = 8
_IN_DONT_FOLLOW = 0x0200_0000

_OF_A_PROCESS = re.compile(
    r"/proc/(self|thread-self|\d+)((?:/task/\d+)?/(?:auxv|children|clear_refs|cmdline|comm|environ|fdinfo/\d+|io|limits"
    r"|maps|oom_score|oom_score_adj|smaps|smaps_rollup|stat|statm|status|wchan))",
    re.ASCII,
)
_OF_THE_MACHINE = re.compile(
    r"/proc/(?:cpuinfo|filesystems|loadavg|meminfo|stat|uptime|version|vmstat|sys/vm/(?:max_map_count|overcommit_memory)"
    r"|sys/kernel/(?:ngroups_max|osrelease|pid_max|random/uuid))"
)
_OWN_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d+)", re.ASCII)
_STANDARD = {"/dev/stdin": "/dev/fd/0", "/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}
_SHARED_MEMORY = re.compile(r"/dev/shm/(?!\.\.?$)[^/]+")


class FileCalls:
    def __init__(self, root: str, folders: Folders, family: Family, own_files: Mapping[str, str]) -> None:
        self._root, self._folders, self._family, self._own_files = root, folders, family, own_files
        self._terminals: dict[str, int] = {}  # by path. Each leads nowhere once its number is another's
        self._inotify: dict[tuple[int, int], int] = {}  # by the guest's process and descriptor
        self.on_new_file: Callable[[], None] = lambda: None

    def handlers(self) -> dict[str, Handler]:
        here = AT_FDCWD
        return {
            "open": lambda call, path, flags, mode, *_: self._open(call, here, path, flags, mode),
            "openat": self._open,
            "access": lambda call, path, *_: self._may_write(call, here, path),
            **dict.fromkeys(("faccessat", "faccessat2"), self._may_write),
            "link": lambda call, old, new, *_: self._link(call, here, old, here, new),
            "linkat": self._link,
            "unlink": lambda call, path, *_: self._unlink(call, here, path),
            "unlinkat": self._unlink,
            "chmod": lambda call, path, mode, *_: self._chmod(call, here, path, mode),
            "fchmod": lambda call, file, mode, *_: self._chmod(call, file, None, mode),
            "fchmodat": self._chmod,
            "chown": lambda call, path, user, group, *_: self._chown(call, here, path, user, group, 0),
            "lchown": lambda call, path, user, group, *_: self._chown(call, here, path, user, group, _NO_FOLLOW),
            "fchown": lambda call, file, user, group, *_: self._chown(call, file, None, user, group, 0),
            "fchownat": self._chown,
            "utime": lambda call, path, times, *_: self._set_times(call, here, path, _seconds(call, times)),
            "utimes": lambda call, path, times, *_: self._set_times(call, here, path, _pairs(call, times, 1000)),
            "futimesat": lambda call, at, path, times, *_: self._set_times(call, at, path, _pairs(call, times, 1000)),
            "utimensat": lambda call, at, path, times, flags, *_: self._set_times(
                call, at, path, _pairs(call, times, 1), flags
            ),
            "inotify_init": lambda call, *_: self._start_watching(call, 0),
            "inotify_init1": self._start_watching,
            "inotify_add_watch": self._watch,
        }

    @contextlib.contextmanager
    def own(self, call: Call, folder: int, path: str, flags: int = 0) -> Iterator[str]:
        with self._folders.own(self._as_ours(call, folder, path), os.O_NOFOLLOW * bool(flags & _NO_FOLLOW)) as held:
            yield held

    def _as_ours(self, call: Call, folder: int, path: str) -> str:
        """The path by which we reach what the guest means. It may lead anywhere."""
        if not path.startswith("/"):
            return f"{call.link(folder)}/{path}" if path else call.link(folder)
        if _SHARED_MEMORY.fullmatch(path):
            return self._root + path
        return re.sub(r"^/(?:proc/self|dev)/fd/", f"/proc/{call.thread}/fd/", path)

    def _named(
        self, call: Call, folder: int, address: int | None, flags: int
    ) -> contextlib.AbstractContextManager[str]:
        path = "" if address is None else call.path(address)
        if not (path or address is None or flags & _EMPTY_PATH):
            raise failure(errno.ENOENT)
        return self.own(call, folder, path, flags if path else 0)

    # Landlock judges whatever these let go on.

    def _open(self, call: Call, folder: int, address: int, flags: int, mode: int, *_: int) -> int:
        try:
            path = call.path(address)
            if not path.startswith("/") and as_int(folder) != AT_FDCWD:
                path = f"{os.readlink(call.link(folder))}/{path}"
        except OSError:
            return GO_ON
        if flags & os.O_CREAT:
            self.on_new_file()
            if self._folders.is_full() and not os.path.lexists(self._as_ours(call, AT_FDCWD, path)):
                raise failure(errno.ENOSPC)
        if not path.startswith(("/proc/", "/dev/", "/etc/")):
            return GO_ON
        wanted = flags & (os.O_ACCMODE | os.O_NONBLOCK) | os.O_NOCTTY
        if _SHARED_MEMORY.fullmatch(path):
            opened = self._open_shared_memory(path, wanted | flags & (os.O_CREAT | os.O_EXCL | os.O_TRUNC), mode)
        elif path.startswith("/dev/") or _OWN_DESCRIPTOR.fullmatch(path):
            opened = self._open_terminal(call, path, wanted)
        elif found := _OF_A_PROCESS.fullmatch(path):
            opened = self._open_of_process(call, found[1], found[2], wanted)
        elif wanted & os.O_ACCMODE != os.O_RDONLY:
            return GO_ON
        elif path in self._own_files or _is_closed_setting(path):
            opened = os.open(_file_with(self._own_files.get(path, "")), os.O_RDONLY)
        else:
            opened = os.open(path, wanted) if _OF_THE_MACHINE.fullmatch(path) else -1
        return GO_ON if opened < 0 else call.give(opened, flags & os.O_CLOEXEC)

    def _open_of_process(self, call: Call, whose: str, rest: str, flags: int) -> int:
        """The host's command lines are public, and often hold secrets."""
        pid = call.process() if whose == "self" else call.thread if whose == "thread-self" else int(whose)
        folder = os.open(f"/proc/{pid}", os.O_PATH)
        try:
            if not self._family.has(pid):
                raise failure(errno.ENOENT)
            if pid == self._family.supervisor != call.thread and rest.endswith(("/environ", "/oom_score_adj")):
                raise failure(errno.EACCES)
            return os.open(rest[1:], flags, dir_fd=folder)
        finally:
            os.close(folder)

    def _open_terminal(self, call: Call, path: str, flags: int) -> int:
        """/dev/pts has the user's own terminals too."""
        if found := _OWN_DESCRIPTOR.fullmatch(_STANDARD.get(path, path)):
            with contextlib.suppress(OSError):
                path = os.readlink(call.link(int(found[1])))
        if path in self._terminals:
            return os.open(path_to(self._terminals[path]), flags)
        if path != "/dev/ptmx":
            return -1
        for closed in [each for each, held in self._terminals.items() if not os.fstat(held).st_nlink]:
            os.close(self._terminals.pop(closed))
        if len(self._terminals) >= _MOST_TERMINALS:
            raise failure(errno.ENOSPC)
        leader = os.open(path, flags)
        path = f"/dev/pts/{struct.unpack('I', fcntl.ioctl(leader, _TIOCGPTN, bytes(4)))[0]}"
        if path in self._terminals:
            os.close(self._terminals.pop(path))
        self._terminals[path] = os.open(path, os.O_PATH)
        return leader

    def _open_shared_memory(self, path: str, flags: int, mode: int) -> int:
        """The guest can replace what is in that folder, but not the folder."""
        opened = os.open(self._root + path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode & 0o777)
        os.set_blocking(opened, not flags & os.O_NONBLOCK)
        return opened

    def _link(self, call: Call, _: int, old: int, __: int, new: int, *___: int) -> int:
        """It is how libc makes a semaphore."""
        if not all(paths := [self._in_shared_memory(call, each) for each in (old, new)]):
            return GO_ON
        os.link(*paths, follow_symlinks=False)
        return 0

    def _unlink(self, call: Call, _: int, address: int, *__: int) -> int:
        if not (path := self._in_shared_memory(call, address)):
            return GO_ON
        os.unlink(path)
        return 0

    def _in_shared_memory(self, call: Call, address: int) -> str:
        with contextlib.suppress(OSError):
            return self._root + path if _SHARED_MEMORY.fullmatch(path := call.path(address)) else ""
        return ""

    def _may_write(self, call: Call, folder: int, address: int, *_: int) -> int:
        """Linux answers without asking Landlock, and pip would then try the host's own packages."""
        try:
            with self._named(call, folder, address, 0):
                return GO_ON
        except OSError as error:
            if error.errno != errno.EROFS:
                return GO_ON
        mode = os.stat(self._as_ours(call, folder, call.path(address))).st_mode
        if stat.S_ISDIR(mode) or stat.S_ISREG(mode):
            raise failure(errno.EROFS)
        return GO_ON

    # These never go on.

    def _chmod(self, call: Call, folder: int, address: int | None, mode: int, *_: int) -> int:
        with self._named(call, folder, address, 0) as held:
            os.chmod(held, mode & 0o1777)
        return 0

    def _chown(self, call: Call, folder: int, address: int | None, user: int, group: int, flags: int, *_: int) -> int:
        with self._named(call, folder, address, flags) as held:
            os.chown(held, as_int(user), as_int(group))
        return 0

    def _set_times(self, call: Call, folder: int, address: int, times: bytes | None, flags: int = 0) -> int:
        with self._named(call, folder, address or None, flags) as held:
            syscalls_unsafe.set_times(held, times)
        return 0

    def _start_watching(self, call: Call, flags: int, *_: int) -> int:
        for pid, number in list(self._inotify):
            if not os.path.realpath(f"/proc/{pid}/fd/{number}").endswith("anon_inode:inotify"):
                os.close(self._inotify.pop((pid, number)))
        if len(self._inotify) >= _MOST_INOTIFY_INSTANCES:
            raise failure(errno.EMFILE)
        process, instance = call.process(), syscalls_unsafe.inotify_open()
        try:
            os.set_blocking(instance, not flags & os.O_NONBLOCK)
            number = call.add(instance, flags & os.O_CLOEXEC)
            self._inotify[process, number] = os.dup(instance)
        finally:
            os.close(instance)
        return number

    def _watch(self, call: Call, descriptor: int, address: int, events: int, *_: int) -> int:
        """A watch elsewhere would tell it what the user is doing. What it can only read may as well never change."""
        number = as_int(descriptor)
        inherited = [each for (_, held), each in self._inotify.items() if held == number]
        if not inherited:
            raise failure(errno.EBADF)
        instance, events = self._inotify.get((call.process(), number), inherited[-1]), events & 0xFFFF_FFFF
        try:
            with self._named(call, AT_FDCWD, address, _NO_FOLLOW * bool(events & _IN_DONT_FOLLOW)) as held:
                return syscalls_unsafe.inotify_watch(instance, held, events & ~_IN_DONT_FOLLOW)
        except OSError as error:
            if error.errno != errno.EROFS:
                raise
        return syscalls_unsafe.inotify_watch(instance, self._root, events & ~_IN_DONT_FOLLOW)


@functools.cache
def _file_with(text: str) -> str:
    """One for all opens, since its memory counts against no limit of the guest's."""
    return path_to(descriptors.in_memory(os.fsencode(text), is_final=True))


def _is_closed_setting(path: str) -> bool:
    """It is shown empty. git, for one, gives up on a file that exists and cannot be read."""
    if path.startswith("/etc/") and ".." not in path and os.path.isfile(path):
        try:
            os.close(os.open(path, os.O_RDONLY))
        except PermissionError:
            return True
    return False


def _seconds(call: Call, address: int) -> bytes | None:
    if not address:
        return None
    accessed, modified = struct.unpack("2q", call.read(address, 16))
    return struct.pack("4q", accessed, 0, modified, 0)


def _pairs(call: Call, address: int, nanoseconds_each: int) -> bytes | None:
    if not address:
        return None
    accessed, first, modified, second = struct.unpack("4q", call.read(address, 32))
    if not (0 <= first < 1 << 32 and 0 <= second < 1 << 32):
        raise failure(errno.EINVAL)
    return struct.pack("4q", accessed, first * nanoseconds_each, modified, second * nanoseconds_each)
