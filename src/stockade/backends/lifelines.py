"""Connections whose closing ends a guest. A forked child's copy would keep it alive after its owner's death."""

import os
import socket
import weakref

_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_from_forks(connection: socket.socket) -> None:
    _open.add(connection)


def _let_go_in_child() -> None:
    for connection in list(_open):
        if connection.fileno() >= 0:
            os.close(connection.detach())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
