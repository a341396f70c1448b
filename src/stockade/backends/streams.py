"""The channel's socket, for a backend that carries its bytes to the guest by some other way."""

import socket
import sys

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
        from stockade.backends.native.host import make_room_for_descriptors

        make_room_for_descriptors(near.fileno())
    return stream, near
