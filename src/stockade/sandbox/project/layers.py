"""What a guest wrote to a copy-on-write folder. It may still be writing, and chose every name, mode and size here."""

import contextlib
import errno
import functools
import math
import os
import stat
from collections.abc import Iterator

from stockade.policy.values import format_size
from stockade.sandbox.project import trees
from stockade.sandbox.project.baseline import Baseline
from stockade.sandbox.project.marks import is_git_name
from stockade.sandbox.project.store import Store
from stockade.sandbox.project.trees import Blobs, Version

MOST_CHANGES = 200_000
DEEPEST = 200
_LONGEST_PATH = 3500
_LEAST_ROOM = 4096  # what any entry counts for, so that empty ones are not free
_SILENT, _IGNORED = "", "ignored"

Written = dict[str, Version | None]  # None for a path that it deleted
_Found = tuple[str, int, os.stat_result | None]  # a path, its open folder, and what is there


class Selection:
    """Which paths count as changes, and why the others do not."""

    def __init__(self, start: Baseline) -> None:
        self.start = start
        self.ignored: set[str] = set()
        self.left_out: dict[str, str] = {}
        self._hidden = frozenset([*start.hidden, *start.replaced])
        self._git_dirs = frozenset(start.git_dirs)
        self._refusal = functools.cache(self._find_refusal)

    def wants(self, path: str, is_folder: bool, is_deleted: bool = False) -> bool:
        if len(path) > _LONGEST_PATH or path.count("/") >= DEEPEST:
            self.left_out[path[:200]] = "its path is too long"
            return False
        where, why = self._refusal(path, is_folder) or ("", None)
        if why == _IGNORED:
            self.ignored.add(where)
        elif why and not is_deleted:
            self.left_out[where] = why
        return why is None

    def deleted_at(self, path: str) -> Iterator[str]:
        if self.start.has(path) and self.wants(path, path in self.start.folders, is_deleted=True):
            yield from (each for each in self.start.files_at(path) if self.wants(each, False, is_deleted=True))

    def _find_refusal(self, path: str, is_folder: bool) -> tuple[str, str] | None:
        start, (folder, _, name) = self.start, path.rpartition("/")
        if folder and (inherited := self._refusal(folder, True)):
            return inherited
        is_bare = "" in self._git_dirs and not start.has(".git")
        if is_bare or is_git_name(name) or (path in self._git_dirs and not start.is_tracked(path)):
            return path, _SILENT if start.has(path) else "git's own files are never applied"
        if start.is_ignored(path, is_folder) and not (start.has(path) and start.is_tracked(path)):
            return path, _IGNORED
        if path in self._hidden:
            return path, "the host's own was hidden from the sandbox"
        return None


def read(store: Store, selection: Selection, blobs: Blobs) -> Written:
    """Copies the changed files' content into `blobs`."""
    if store.has("copied.json"):
        return _read_copied(store, selection, blobs)
    written: Written = {}
    room = store.origin.limit
    for path, folder, info in scan(store, selection):
        if len(written) >= MOST_CHANGES:
            selection.left_out[path] = f"it and all later paths come after {MOST_CHANGES:,} changes"
            break
        if info is None:
            written[path] = None
        elif trees.mode_of(info.st_mode) == trees.OTHER:
            selection.left_out[path] = "it is a socket or a pipe"
        elif info.st_size > room:  # holes and hard links take less of the disk than this
            selection.left_out[path] = f"with it the changes come to over `disk` ({format_size(store.origin.limit)})"
        else:
            try:
                name = path.rpartition("/")[2]
                with _unlocked(name, folder, info, stat.S_IRUSR):
                    written[path] = trees.read_version(name, folder, info, blobs)
                room -= info.st_size
            except OSError as error:
                selection.left_out[path] = f"it could not be read ({error.strerror})"
    return written


def _read_copied(store: Store, selection: Selection, blobs: Blobs) -> Written:
    written, left_out, ignored = store.read(
        "copied.json", tuple[dict[str, tuple[int, str] | None], dict[str, str], list[str]]
    )
    selection.left_out |= left_out
    selection.ignored.update(ignored)
    versions: Written = dict.fromkeys(written)
    for path, (mode, name) in ((path, each) for path, each in written.items() if each):
        with trees.opened(f"{store.folder}/objects/{name}", None) as file:
            versions[path] = Version(mode, blobs.add(trees.chunks_of(file, store.origin.limit)))
    return versions


def scan(store: Store, selection: Selection, every_file: bool = False) -> Iterator[_Found]:
    """An upper layer's files, links and deletions. `every_file` adds the unwanted files of a folder that is wanted."""
    start = selection.start

    def below(prefix: str, folder: int, is_replaced: bool) -> Iterator[_Found]:
        names = sorted(os.listdir(folder))
        is_replaced = is_replaced or _is_opaque(folder)
        for name in sorted(start.names(prefix[:-1]).difference(names)) if is_replaced else ():
            yield from ((each, folder, None) for each in selection.deleted_at(prefix + name))
        for name in names:
            path = prefix + name
            try:
                info = os.lstat(name, dir_fd=folder)
                is_folder, is_whiteout = stat.S_ISDIR(info.st_mode), stat.S_ISCHR(info.st_mode)
                if is_whiteout or is_folder != (path in start.folders):
                    yield from ((each, folder, None) for each in selection.deleted_at(path))
                if is_folder and selection.wants(path, True):
                    with _entered(name, folder, info) as inner:
                        yield from below(f"{path}/", inner, is_replaced)
                elif not (is_folder or is_whiteout) and (every_file or selection.wants(path, False)):
                    yield path, folder, info
            except OSError as error:
                selection.left_out[path] = f"it could not be read ({error.strerror})"

    if os.path.isdir(upper := f"{store.folder}/0/upper"):
        with _entered(upper, None, os.lstat(upper)) as top:
            yield from below("", top, False)


def everything(upper: str, guest: str) -> tuple[list[str], list[str]]:
    """For a snapshot: the guest's paths of all that the layer holds, and of what it removes from below."""
    changed, removed = list[str](), list[str]()

    def below(path: str, folder: int, depth: int) -> None:
        for name in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):
                info, inner = os.lstat(name, dir_fd=folder), f"{path}/{name}"
                (removed if stat.S_ISCHR(info.st_mode) else changed).append(inner)
                if stat.S_ISDIR(info.st_mode):
                    if depth > 2 * DEEPEST:
                        raise OSError(errno.ELOOP, "its folders are nested too deeply", guest)
                    with _entered(name, folder, info) as opened:
                        removed.extend([inner] * _is_opaque(opened))
                        below(inner, opened, depth + 1)

    with _entered(upper, None, os.lstat(upper)) as top:
        below(guest, top, 0)
    return changed, removed


def _is_opaque(folder: int) -> bool:
    """Whether it was made in place of one that was removed."""
    with contextlib.suppress(OSError):
        return os.getxattr(folder, "user.overlay.opaque") == b"y"
    return False


def room_used(upper: str) -> float:
    """In bytes. Folders that are nested too deeply to measure count as endless."""

    def below(name: str, folder: int | None, info: os.stat_result, depth: int) -> float:
        used = float(
            max(_LEAST_ROOM, info.st_blocks * 512 // (1 if stat.S_ISDIR(info.st_mode) else info.st_nlink or 1))
        )
        if not stat.S_ISDIR(info.st_mode):
            return used
        if depth > 2 * DEEPEST:
            return math.inf
        with contextlib.suppress(OSError), _entered(name, folder, info) as inner:
            for each in os.listdir(inner):
                with contextlib.suppress(FileNotFoundError):
                    used += below(each, inner, os.lstat(each, dir_fd=inner), depth + 1)
        return used

    return below(upper, None, os.lstat(upper), 0)


@contextlib.contextmanager
def _entered(name: str, folder: int | None, info: os.stat_result) -> Iterator[int]:
    with (
        _unlocked(name, folder, info, stat.S_IRUSR | stat.S_IXUSR),
        trees.opened(name, folder, os.O_DIRECTORY) as inner,
    ):
        yield inner


@contextlib.contextmanager
def _unlocked(name: str, folder: int | None, info: os.stat_result, rights: int) -> Iterator[None]:
    """A plain user is the guest's user too, and so is locked out of whatever the guest locks."""
    if info.st_mode & rights == rights or os.geteuid() == 0:
        yield
        return
    with trees.opened(name, folder, os.O_PATH) as locked:  # Linux refuses to chmod a link that is reached this way
        mode = stat.S_IMODE(os.fstat(locked).st_mode)
        if mode & rights == rights:  # another thread has unlocked it, and will lock it again
            yield
            return
        os.chmod(f"/proc/self/fd/{locked}", mode | rights)
        try:
            yield
        finally:
            os.chmod(f"/proc/self/fd/{locked}", mode)
