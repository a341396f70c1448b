"""Entries with their owners, attributes and link targets. Imported at the first request for one."""

import contextlib
import functools
import grp
import os
import pwd
import stat
from collections.abc import Iterator

from stockade.guest import files
from stockade.guest.context import resolve
from stockade.guest.link import Message, Stream

_ROOM_FOR_ATTRIBUTES = 8192


def inspect(stream: Stream, request: Message) -> None:
    path = resolve(request["path"])
    stream.end(described(path, path))


def survey(stream: Stream, request: Message) -> None:
    top = resolve(request["path"]).rstrip("/")
    files.send_all(stream, files.batches(_walk(top, request["depth"])))


def described(path: str, name: str) -> Message:
    """A link is described as its target, if it has one."""
    info = os.lstat(path)
    entry: Message = {"name": name}
    if stat.S_ISLNK(info.st_mode):
        entry["target"] = os.path.realpath(path)
        with contextlib.suppress(OSError):
            info = os.stat(path)
    entry.update(mode=info.st_mode, size=info.st_size, modified=info.st_mtime, attributes=_attributes(path))
    entry["owner"], entry["group"] = _names(info.st_uid, info.st_gid)
    return entry


def _walk(top: str, depth: int) -> Iterator[Message]:
    """In the order of the names, with a folder's content right after it."""
    pending = sorted(os.listdir(top + "/"), reverse=True)
    while pending:
        name = pending.pop()
        with contextlib.suppress(OSError):  # gone meanwhile, or a folder that cannot be read
            entry = described(f"{top}/{name}", name)
            yield entry
            if stat.S_ISDIR(entry["mode"]) and "target" not in entry and name.count("/") + 1 < depth:
                pending += [f"{name}/{each}" for each in sorted(os.listdir(f"{top}/{name}"), reverse=True)]


def _attributes(path: str) -> dict[str, str]:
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
    owner, group = str(uid), str(gid)
    with contextlib.suppress(KeyError):
        owner = pwd.getpwuid(uid).pw_name
    with contextlib.suppress(KeyError):
        group = grp.getgrgid(gid).gr_name
    return owner, group
