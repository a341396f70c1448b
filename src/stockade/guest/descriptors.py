"""Passing descriptors between processes."""

import array
import os
import socket
from collections.abc import Iterable, Sequence

_MOST_PER_MESSAGE = 250
_ANCILLARY_SIZE = socket.CMSG_SPACE(_MOST_PER_MESSAGE * 4)


def message_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(through: socket.socket, payload: bytes, descriptors: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
    through.sendmsg([payload], rights, socket.MSG_NOSIGNAL)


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
