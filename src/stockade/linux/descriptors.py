"""Open files: reading the kernel's small ones, and passing any of them to another process."""

import array
import contextlib
import os
import socket
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TypeVar

from stockade.protocol import wire

if sys.platform == "linux":  # this module also loads on other systems
    from stockade.linux import syscalls_unsafe

T = TypeVar("T")

_MOST_PER_MESSAGE = 250
_ANCILLARY_SIZE = socket.CMSG_SPACE(_MOST_PER_MESSAGE * 4) if sys.platform == "linux" else 0


def message_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(through: socket.socket, payload: bytes, descriptors: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
    through.sendmsg([payload], rights, socket.MSG_NOSIGNAL)


def send_message(through: socket.socket, message: wire.Message) -> None:
    carried: list[int] = []
    send(through, wire.encode(message, carried), carried)


def receive_message(through: socket.socket, reader: wire.Reader[T]) -> T | None:
    """None once the other side is gone."""
    payload, carried = receive(through)
    return reader.decode(payload, carried) if payload else None


def receive(through: socket.socket, limit: int = 65536) -> tuple[bytes, list[int]]:
    """One message and its descriptors. The message is empty once the other side is gone."""
    try:
        payload, ancillary, flags, _ = through.recvmsg(limit, _ANCILLARY_SIZE, socket.MSG_CMSG_CLOEXEC)
    except ConnectionResetError:
        return b"", []
    descriptors = array.array("i")
    for _, _, data in ancillary:
        descriptors.frombytes(data)
    if flags & int(socket.MSG_CTRUNC):
        close_all(descriptors)
        raise OSError(24, "Too many open files")
    return payload, list(descriptors)


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def read_file(path: str, folder: int | None = None) -> bytes:
    """For the kernel's own small files, which come in one read."""
    descriptor = os.open(path, os.O_RDONLY, dir_fd=folder)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def write_file(path: str, content: bytes, folder: int | None = None) -> None:
    descriptor = os.open(path, os.O_WRONLY, dir_fd=folder)
    try:
        os.write(descriptor, content)
    finally:
        os.close(descriptor)


def in_memory(content: bytes, is_final: bool = False) -> int:
    """A descriptor from which another process can read `content`."""
    descriptor = syscalls_unsafe.memfd_create("stockade", may_seal=is_final)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    os.lseek(descriptor, 0, os.SEEK_SET)
    if is_final:
        syscalls_unsafe.seal(descriptor)
    return descriptor


def read_whole(descriptor: int) -> bytes:
    with open(descriptor, "rb") as file:
        return file.read()


def remove_cgroup_tree(tree: str, timeout: float = 0) -> None:
    """A cgroup can go only once its last process has, which may take a moment after a kill."""
    deadline = time.monotonic() + timeout
    while True:
        for folder, _, _ in os.walk(tree, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        if not os.path.exists(tree) or time.monotonic() >= deadline:
            return
        time.sleep(0.01)


def join_cgroups(cgroups: Sequence[int]) -> None:
    for cgroup in cgroups:
        os.write(cgroup, b"0")
