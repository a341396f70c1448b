"""Copies guest files to the host. The guest supplies the names, so none is used until it is checked."""

import asyncio
import contextlib
import errno
import functools
import os
import posixpath
import re
import stat
from pathlib import Path

from stockade import runtime
from stockade.channel.messages import Entry
from stockade.errors import file_error
from stockade.policy.values import format_size
from stockade.results import Transfer
from stockade.sandbox.remote_files import RemoteFiles
from stockade.sandbox.upload import host_errors

# Separators and drives, a trailing dot or space (which is dropped), and the names of devices.
_ODD_ON_WINDOWS = re.compile(r'[\\:*?"<>|]|[. ]$|^(CON(IN\$|OUT\$)?|PRN|AUX|NUL|(COM|LPT).) *(\.|$)', re.IGNORECASE)


async def download(remote: RemoteFiles, guest: str, host: str, overwrite: bool, limit: int) -> Transfer:
    top = await remote.stat(guest)
    with host_errors():
        destination = Path(host).expanduser()
        if top.kind == "dir":
            return await _download_folder(remote, guest, destination.resolve(), overwrite, limit)
        if host.endswith(("/", os.sep)) or destination.is_dir():
            destination = inside(destination, posixpath.basename(guest))
        _check_free(destination, top, overwrite)
        destination.parent.mkdir(parents=True, exist_ok=True)
        return Transfer(1, await _fetch(remote, guest, destination, top, overwrite, limit))


def inside(root: Path, relative: str) -> Path:
    """`root` joined with a name from the guest, which must be a plain path downward."""
    parts = relative.split("/")
    try:
        os.fsencode(relative)
    except UnicodeEncodeError:
        parts = [""]
    if any(part in ("", ".", "..") or "\0" in part or _is_odd_on_windows(part) for part in parts):
        raise file_error(errno.EINVAL, "The sandbox gave a name that is not safe to use on the host", relative)
    return root.joinpath(*parts)


async def _download_folder(remote: RemoteFiles, guest: str, root: Path, overwrite: bool, limit: int) -> Transfer:
    entries = await remote.entries(guest, recursive=True)
    wanted = [entry for entry in entries if _can_be_copied(entry)]
    skipped = [entry.name for entry in entries if not _can_be_copied(entry)]
    if sum(entry.size for entry in wanted if entry.kind == "file") > limit:
        raise file_error(errno.EFBIG, f"More than {format_size(limit)} to fetch; pass a larger max_size", guest)
    await runtime.in_thread(lambda: _check_all_free(root, wanted, overwrite))

    root.mkdir(parents=True, exist_ok=True)
    files = size = 0
    # Links come last, so that nothing is ever written through one.
    for entry in sorted(wanted, key=lambda entry: entry.kind == "link"):
        path = inside(root, entry.name)
        if _passes_a_link(root, path.parent):
            raise file_error(errno.ELOOP, "A link on the host is in the way", str(path.parent))
        if entry.kind == "dir":
            path.mkdir(exist_ok=True)
        elif entry.kind == "file":
            size += await _fetch(remote, posixpath.join(guest, entry.name), path, entry, overwrite, limit - size)
            files += 1
        elif _link(root, path, inside(root, entry.leads_to or ""), overwrite):
            files += 1
        else:
            skipped.append(entry.name)
        await asyncio.sleep(0)  # other sandboxes share this thread
    return Transfer(files, size, tuple(skipped))


def _can_be_copied(entry: Entry) -> bool:
    return (entry.kind in ("file", "dir") and not entry.unreadable) or bool(entry.leads_to)


def _passes_a_link(root: Path, path: Path) -> bool:
    step = str(root)
    for part in path.parts[len(root.parts) :]:
        step = os.path.join(step, part)
        try:
            if stat.S_ISLNK(os.lstat(step).st_mode):
                return True
        except (FileNotFoundError, NotADirectoryError):
            break
    return False


def _check_all_free(root: Path, entries: list[Entry], overwrite: bool) -> None:
    for entry in entries:
        _check_free(inside(root, entry.name), entry, overwrite)


def _check_free(path: Path, entry: Entry, overwrite: bool) -> None:
    try:
        is_folder = stat.S_ISDIR(path.lstat().st_mode)
    except FileNotFoundError:
        return
    if is_folder != (entry.kind == "dir"):
        raise file_error(errno.EEXIST, "Something of another kind is in the way on the host", str(path))
    if not is_folder and not overwrite:
        raise file_error(errno.EEXIST, "It exists on the host; pass overwrite=True to replace it", str(path))


async def _fetch(remote: RemoteFiles, guest: str, path: Path, entry: Entry, overwrite: bool, limit: int) -> int:
    """The file appears whole or not at all, and replaces a link at `path` instead of following it."""
    temporary = path.with_name(f".stockade-{os.urandom(6).hex()}")
    mode = 0o777 if entry.mode & stat.S_IXUSR else 0o666
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            size = await remote.read(guest, limit, lambda data: runtime.in_thread(functools.partial(file.write, data)))
        _check_free(path, entry, overwrite)
        temporary.replace(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            temporary.unlink()
    return size


def _link(root: Path, path: Path, target: Path, overwrite: bool) -> bool:
    """An honest guest names the link's final target, so there is no other link on the way to it."""
    if _passes_a_link(root, target):
        return False
    if overwrite:
        path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return True


def _is_odd_on_windows(part: str) -> bool:
    return os.name == "nt" and _ODD_ON_WINDOWS.search(part) is not None
