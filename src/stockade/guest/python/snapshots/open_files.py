"""Describes this process's descriptors, and makes them again in another, under the same numbers."""

import contextlib
import fcntl
import os
import re
import socket
import stat
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stockade.linux import processes, syscalls_unsafe

_MOST_WAITING = 1 << 20
_LASTING_FLAGS = os.O_APPEND | os.O_NONBLOCK

# Its number, its flags, whether a program that is started gets it, its kind, and what that kind needs.
Entry = tuple[int, int, bool, str, Any]


def describe(roles: Mapping[str, tuple[int, int]], besides: int) -> tuple[list[Entry], list[str]]:
    """`roles` has the identity of each that Stockade gave the process. Also gives a line for each that is lost."""
    found = {}
    for number in sorted(set(map(int, os.listdir("/proc/self/fd"))) - {besides}):
        with contextlib.suppress(OSError):
            found[number] = os.fstat(number), os.readlink(f"/proc/self/fd/{number}"), fcntl.fcntl(number, fcntl.F_GETFL)
    ends = defaultdict(set)
    for info, _, flags in found.values():
        ends[info.st_ino].add(flags & os.O_ACCMODE if stat.S_ISFIFO(info.st_mode) else None)
    by_identity = {each: role for role, each in roles.items()}
    pairs = _socket_pairs(
        {
            info.st_ino: number
            for number, (info, _, _) in found.items()
            if stat.S_ISSOCK(info.st_mode) and (info.st_dev, info.st_ino) not in by_identity
        }
    )

    def kind_of(number: int, info: os.stat_result, path: str) -> tuple[str, Any]:
        if role := by_identity.get((info.st_dev, info.st_ino)):
            return "role", role
        if path.startswith("pipe:") and ends[info.st_ino] >= {os.O_RDONLY, os.O_WRONLY}:
            return "pipe", (info.st_ino, _in_pipe(number))
        if stat.S_ISSOCK(info.st_mode):
            return ("pair", pairs[info.st_ino]) if info.st_ino in pairs else ("lost", _socket_name(number))
        if path == "anon_inode:[eventfd]":
            text = _details(number)
            return "eventfd", (int(re.findall(r"eventfd-count:\s*(\w+)", text)[0], 16), "eventfd-semaphore: 1" in text)
        if path == "anon_inode:[eventpoll]":
            watched = re.findall(r"tfd:\s*(\d+) events:\s*(\w+) data:\s*(\w+)", _details(number))
            return "epoll", [(int(each), int(events, 16), int(data, 16)) for each, events, data in watched]
        is_plain = stat.S_IFMT(info.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFCHR)
        if (
            is_plain
            and info.st_nlink
            and path.startswith("/")
            and not path.startswith(("/dev/pts/", "/dev/ptmx", "/dev/tty"))
        ):
            offset = int(re.findall(r"pos:\s*(\d+)", _details(number))[0])
            return "file", (path.replace(f"/proc/{os.getpid()}/", "/proc/self/"), offset)
        return "lost", "a pipe to another process" if path.startswith("pipe:") else f"the open file {path}"

    entries: list[Entry] = []
    for number, (info, path, flags) in found.items():
        with contextlib.suppress(OSError):  # another thread has just closed it
            entries.append((number, flags, os.get_inheritable(number), *kind_of(number, info, path)))
    return entries, [f"{each[4]} (descriptor {each[0]})" for each in entries if each[3] == "lost" and each[4]]


def _details(number: int) -> str:
    with open(f"/proc/self/fdinfo/{number}") as file:
        return file.read()


def _in_pipe(number: int) -> str:
    """A pipe cannot be looked into, so this reads it and writes it back."""
    both = os.open(f"/proc/self/fd/{number}", os.O_RDWR | os.O_NONBLOCK)
    try:
        os.write(both, waiting := os.read(both, _MOST_WAITING))
    except BlockingIOError:
        waiting = b""
    finally:
        os.close(both)
    return waiting.decode("latin-1")


@contextlib.contextmanager
def _as_socket(number: int) -> Iterator[socket.socket]:
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # or looking at it would make it non-blocking
    try:
        each = socket.socket(fileno=number)
    finally:
        socket.setdefaulttimeout(timeout)
    try:
        yield each
    finally:
        each.detach()


def _socket_pairs(sockets: Mapping[int, int]) -> dict[int, tuple[int, int, int, str]]:
    """By inode: its pair, which end it is, its type, and what waits in it. Linux numbers the two ends in a row."""
    unnamed = {}
    for inode, number in sockets.items():
        with contextlib.suppress(OSError), _as_socket(number) as each:
            if each.family == socket.AF_UNIX and not each.getsockname() and not each.getpeername():
                maker = struct.unpack("3i", each.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
                waiting = b""
                with contextlib.suppress(BlockingIOError):
                    waiting = each.recv(_MOST_WAITING, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                if maker == os.getpid() and (each.type == socket.SOCK_STREAM or not waiting):
                    unnamed[inode] = int(each.type), waiting.decode("latin-1")
    pairs: dict[int, tuple[int, int, int, str]] = {}
    for first in sorted(unnamed):
        if first not in pairs and first + 1 in unnamed:
            pairs |= {first + end: (first, end, *unnamed[first + end]) for end in (0, 1)}
    return pairs


def _socket_name(number: int) -> str:
    """Empty for one that was never used, such as those that stand in for lost ones."""
    with _as_socket(number) as each:
        with contextlib.suppress(OSError):
            return f"a socket connected to {each.getpeername() or 'another process'}"
        name = each.getsockname()
        return f"a socket at {name}" if name and name[1:2] != (0,) else ""


def arrange(entries: Sequence[Entry], roles: Mapping[str, int], kept: Sequence[int]) -> tuple[list[int], list[str]]:
    """Afterwards only `entries` are open, and `kept` under the new numbers. Gives those, and what was lost."""
    above = max(each[0] for each in entries) + 1
    lost: list[str] = []
    made: dict[tuple[str, int], Sequence[int]] = {}

    def make(number: int, flags: int, kind: str, details: Any) -> int:
        if kind == "role":
            return roles[str(details)]
        if kind == "pipe":
            if (kind, details[0]) not in made:
                ends = made[kind, details[0]] = os.pipe2(os.O_NONBLOCK)
                if len(details[1]) > 65536:
                    fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, len(details[1]))
                os.write(ends[1], details[1].encode("latin-1"))
            return made[kind, details[0]][bool(flags & os.O_ACCMODE)]
        if kind == "pair":
            pair, end, socket_type, waiting = details
            if (kind, pair) not in made:
                made[kind, pair] = [
                    each.detach() for each in socket.socketpair(type=socket_type | socket.SOCK_NONBLOCK)
                ]
            if waiting:
                os.write(made[kind, pair][1 - end], waiting.encode("latin-1"))
            return made[kind, pair][int(end)]
        if kind == "eventfd":
            return syscalls_unsafe.eventfd(*details)
        if kind == "epoll":
            return syscalls_unsafe.epoll_open()
        if kind == "file":
            try:
                file = os.open(details[0], flags & ~(os.O_CREAT | os.O_TRUNC) | os.O_NONBLOCK)
                if details[1]:
                    os.lseek(file, details[1], os.SEEK_SET)
                return file
            except OSError as error:
                lost.append(f"the open file {details[0]} (descriptor {number}): {error.strerror}")
        # Every use of it is an error, and whoever waits for it wakes at once.
        return socket.socket(socket.AF_INET).detach()

    def aside(descriptor: int) -> int:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, above)

    waiting = [aside(make(number, flags, kind, details)) for number, flags, _, kind, details in entries]
    moved = [aside(each) for each in kept]
    for number in range(3):
        with contextlib.suppress(OSError):
            os.close(number)
    processes.close_others([*waiting, *moved])
    for file, (number, flags, is_inherited, kind, _) in zip(waiting, entries, strict=True):
        os.dup2(file, number, is_inherited)
        os.close(file)
        if kind != "role" and not flags & os.O_PATH:
            fcntl.fcntl(number, fcntl.F_SETFL, flags & _LASTING_FLAGS)
    for number, _, _, _, watched in (each for each in entries if each[3] == "epoll"):
        for each in watched:
            with contextlib.suppress(OSError):
                syscalls_unsafe.epoll_watch(number, *each)
    return moved, lost
