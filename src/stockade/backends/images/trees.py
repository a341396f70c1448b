"""Root filesystems as folders. A link in one means a path inside it, and is never followed out to the host."""

import errno
import os
import shutil
import stat
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from stockade.backends.images import definition
from stockade.protocol.wire import GUEST_ID

_MOST_LINKS = 40


def inside(root: Path, path: str) -> Path:
    """Where `path` leads for a process whose root is `root`."""
    reached: list[str] = []
    ahead = path.split("/")[::-1]
    links = 0
    while ahead:
        part = ahead.pop()
        if part == "..":
            del reached[-1:]
        elif part not in ("", "."):
            if not os.path.islink(here := os.path.join(root, *reached, part)):
                reached.append(part)
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            target = os.readlink(here)
            reached = [] if target.startswith("/") else reached
            ahead += target.split("/")[::-1]
    return root.joinpath(*reached)


def entry(root: Path, path: str) -> Path:
    """Like inside(), but if `path` is itself a link, the link."""
    folder, _, name = path.rstrip("/").rpartition("/")
    return inside(root, path) if name in ("", ".", "..") else inside(root, folder) / name


def unpack(archive: IO[bytes], root: Path) -> None:
    """Needs no privilege: owners, devices and set-id bits are dropped, and everything is readable by all."""
    make_folder(root)
    folder_times: dict[Path, float] = {}
    with tarfile.open(fileobj=archive, mode="r|") as members:
        for member in members:
            path = entry(root, member.name)
            if path == root or member.isdev():
                continue
            make_folder(path.parent)
            if member.isdir():
                make_folder(folder := inside(root, member.name))
                folder_times[folder] = member.mtime
                continue
            path.unlink(missing_ok=True)
            if member.issym():
                path.symlink_to(member.linkname)
            elif member.islnk():
                os.link(entry(root, member.linkname), path, follow_symlinks=False)
            elif content := members.extractfile(member):
                with path.open("xb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(_plain_mode(member.mode))
                os.utime(path, (member.mtime, member.mtime))  # bytecode is checked against it
    _set_times(folder_times)


def pack(root: Path, archive: IO[bytes]) -> None:
    def with_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = GUEST_ID if f"/{member.name}" in definition.GUEST_OWNS else 0
        member.uname = member.gname = ""
        member.mtime = int(member.mtime)
        if sys.platform == "win32":  # which shows every file as writable by all, and cannot say which are programs
            member.mode = 0o755
        return member

    with tarfile.open(fileobj=archive, mode="w") as members:
        for path in sorted(root.iterdir()):
            members.add(path, path.name, filter=with_owner)


def add_standard_files(root: Path) -> None:
    """Empties or makes the mount points, and replaces the files that a builder copied from its host."""
    remove(entry(root, "/.dockerenv"))
    remove(entry(root, "/run/.containerenv"))
    for name, mode in definition.FOLDERS.items():
        remove(folder := entry(root, name))
        make_folder(folder)
        folder.chmod(mode)
    for name, text in definition.FILES.items():
        remove(file := entry(root, name))
        make_folder(file.parent)
        file.write_text(text)
        file.chmod(0o644)


def clone(source: Path, root: Path, *, share: bool, without: Path | None = None) -> None:
    """With `share` the files are hard links, so change the clone only by replacing them."""
    make_folder(root)
    folder_times: dict[Path, float] = {}
    for found in walk(source, without):
        path = root / os.path.relpath(found.path, source)
        if found.is_symlink():
            path.symlink_to(os.readlink(found.path))
        elif found.is_dir():
            make_folder(path)
            folder_times[path] = found.stat().st_mtime
            if share:
                shutil.copymode(found.path, path)
        elif found.is_file() and not (share and _linked(found.path, path)):
            status = found.stat()
            shutil.copyfile(found.path, path)
            path.chmod(_plain_mode(status.st_mode))
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    _set_times(folder_times)


def walk(folder: Path | str, without: Path | None = None) -> Iterator[os.DirEntry[str]]:
    """Each folder comes before what it holds."""
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda found: found.name)
    for found in entries:
        if without is None or found.path != str(without):
            yield found
            if found.is_dir(follow_symlinks=False):
                yield from walk(found.path, without)


def make_folder(path: Path) -> None:
    """With its parents, and open to all whatever the umask."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        path.chmod(0o755)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _set_times(folder_times: dict[Path, float]) -> None:
    """Last, since filling a folder changes its time. The font cache is checked against these."""
    for folder, modified in folder_times.items():
        os.utime(folder, (modified, modified))


def _plain_mode(mode: int) -> int:
    return 0o755 if mode & stat.S_IXUSR else 0o644


def _linked(source: str, path: Path) -> bool:
    try:
        os.link(source, path)
    except OSError:  # not every filesystem has hard links
        return False
    return True
