"""The channel's socket, for a backend that carries its bytes to the guest by some other way.

Connections whose closing ends a guest. A forked child's copy would keep it alive after its owner's death.
"""

import os
import socket
import sys
import weakref

from stockade.errors import BackendUnavailable


def pair() -> tuple[socket.socket, socket.socket]:
    """The channel's end and the backend's. Neither blocks."""
    try:
        stream, near = socket.socketpair()
    except OSError as error:
        raise BackendUnavailable(f"The sandbox could not be started: {error}. Check `ulimit -n`.") from error
    stream.setblocking(False)
    near.setblocking(False)
    if sys.platform == "linux":
        from stockade.linux.host import make_room_for_descriptors

        make_room_for_descriptors(near.fileno())
    return stream, near


_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_from_forks(connection: socket.socket) -> None:
    _open.add(connection)


def _let_go_in_child() -> None:
    for connection in list(_open):
        if connection.fileno() >= 0:
            os.close(connection.detach())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
