"""Folders that a key's sandboxes share. Guests write to them, so nothing here follows a link."""

import contextlib
import errno
import os
import posixpath
import stat
import sys
from collections.abc import Iterator
from secrets import token_hex
from typing import NamedTuple

import msgspec

from stockade import home
from stockade.sandbox.project import trees
from stockade.server.problems import Problem
from stockade.server.shelves import Owned

SIZE_OF_AN_ENTRY = 4096
_MOST_LISTED = 50_000


class VolumeRecord(Owned, kw_only=True):
    name: str
    token: str = msgspec.field(default_factory=lambda: token_hex(32))

    @property
    def folder(self) -> str:
        return os.path.join(home.volumes_folder(), self.key_id, self.id)


class Found(NamedTuple):
    path: str
    info: os.stat_result
    target: str | None


def make(volume: VolumeRecord) -> None:
    os.makedirs(home.volumes_folder(), mode=0o700, exist_ok=True)
    os.makedirs(volume.folder)


def destroy(volume: VolumeRecord) -> None:
    from stockade.broker.folders import remove_tree  # which needs Linux

    remove_tree(volume.folder)


def measure(volume: VolumeRecord) -> int:
    """One that is nested too deeply to be seen counts as larger than any quota."""
    from stockade.broker.folders import Folders

    with contextlib.suppress(FileNotFoundError):
        folders = Folders([volume.folder], sys.maxsize >> 8, sys.maxsize)
        folders.measure()
        return folders.used + folders.files * SIZE_OF_AN_ENTRY
    return 0


def plain(path: str) -> str:
    """From the volume's top, which `..` cannot leave."""
    if "\0" in path:
        raise Problem(400, "A path cannot hold a null character.")
    return posixpath.normpath("/" + path.lstrip("/"))


@contextlib.contextmanager
def beside(volume: VolumeRecord, path: str, makes_parents: bool = False) -> Iterator[tuple[int, str]]:
    """The folder that has the plain `path`, and its name there."""
    folder, name = posixpath.split(path)
    with trees.root_at(volume.folder) as root:
        if makes_parents:
            _make_folders(root, folder)
        with trees.folder_at(root, folder) as parent:
            yield parent, name or "."


def _make_folders(root: int, path: str) -> None:
    with contextlib.ExitStack() as opened:
        for name in filter(None, path.split("/")):
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o755, dir_fd=root)
            root = opened.enter_context(trees.folder_at(root, name))


def describe(volume: VolumeRecord, path: str) -> Found:
    with beside(volume, path) as (parent, name):
        return _found(parent, name, path)


def list_folder(volume: VolumeRecord, path: str, depth: int) -> list[Found]:
    entries, pending = list[Found](), [(path, depth)]
    with trees.root_at(volume.folder) as root:
        while pending:
            folder, left = pending.pop()
            with trees.folder_at(root, folder) as opened, os.scandir(opened) as listing:
                for each in listing:
                    if len(entries) == _MOST_LISTED:
                        raise Problem(400, f"The listing has over {_MOST_LISTED:,} entries. Ask for less depth.")
                    with contextlib.suppress(FileNotFoundError):
                        entries.append(found := _found(opened, each.name, posixpath.join(folder, each.name)))
                        pending += [(found.path, left - 1)] * (left > 1 and stat.S_ISDIR(found.info.st_mode))
    return sorted(entries, key=lambda each: each.path)


def make_folder(volume: VolumeRecord, path: str, mode: int, with_parents: bool) -> Found:
    with beside(volume, path, with_parents) as (parent, name):
        try:
            os.mkdir(name, 0o700, dir_fd=parent)
        except FileExistsError:
            if not (with_parents and stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)):
                raise
            return _found(parent, name, path)
    return set_mode(volume, path, mode)


def set_mode(volume: VolumeRecord, path: str, mode: int) -> Found:
    with beside(volume, path) as (parent, name), trees.opened(name, parent, os.O_PATH) as held:
        if stat.S_ISLNK(os.fstat(held).st_mode):
            raise OSError(errno.ELOOP, "A link has no mode")
        os.chmod(f"/proc/self/fd/{held}", mode)
        return _found(parent, name, path)


def open_file(volume: VolumeRecord, path: str) -> int:
    with beside(volume, path) as (parent, name), trees.opened(name, parent, os.O_PATH) as held:
        if not stat.S_ISREG(os.fstat(held).st_mode):
            raise OSError(errno.EINVAL, "It is not a plain file")
        return os.open(f"/proc/self/fd/{held}", os.O_RDONLY | os.O_NONBLOCK)


def remove(volume: VolumeRecord, path: str) -> None:
    from stockade.broker.folders import remove_tree

    if path == "/":
        raise Problem(400, "The top of a volume cannot be removed. Volume.destroy() removes all of it.")
    with beside(volume, path) as (parent, name):
        if stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
            remove_tree(f"/proc/self/fd/{parent}/{name}")
        else:
            os.unlink(name, dir_fd=parent)


def _found(parent: int, name: str, path: str) -> Found:
    info = os.lstat(name, dir_fd=parent)
    return Found(path, info, os.readlink(name, dir_fd=parent) if stat.S_ISLNK(info.st_mode) else None)
