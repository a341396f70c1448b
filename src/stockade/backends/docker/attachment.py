"""Attaches to a container's stdin, stdout and stderr, and gives one plain socket whatever the transport.

The engine wraps output in frames: a stream number, three zeros and a length. Input goes as it is.
"""

import contextlib
import selectors
import socket
import ssl
import struct
import threading
from collections.abc import Callable
from typing import Any

from stockade.backends.shared.streams import keep_from_forks

_CHUNK = 65536
_HEADER = struct.Struct(">BxxxI")
_STDOUT = 1


def attach(client: Any, container: str, is_podman: bool) -> socket.socket:
    """Blocks. Call it before the start, so that no output can be left behind in the HTTP library's buffer."""
    streams: dict[str, object] = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
    if is_podman:
        streams["detachKeys"] = ""  # it looks for them even without a terminal
    hijacked = client.attach_socket(container, streams)
    response, connection = hijacked._response, getattr(hijacked, "_sock", hijacked)
    if isinstance(connection, socket.socket) and connection.family != getattr(socket, "AF_UNIX", None):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if isinstance(connection, ssl.SSLSocket):
        keep_from_forks(connection)
        ours = bridge(_carry_tls, connection, response.close)
    elif isinstance(connection, socket.socket):
        ours = connection.dup()
        response.close()
    else:
        ours = bridge(carry_pipe, connection, response.close)
    keep_from_forks(ours)
    return ours


def bridge(carry: Callable[[Any, socket.socket], None], connection: Any, close: Callable[[], None]) -> socket.socket:
    ours, theirs = socket.socketpair()

    def run() -> None:
        with contextlib.suppress(OSError), theirs:
            try:
                carry(connection, theirs)
            finally:
                close()

    threading.Thread(target=run, name="stockade-attach", daemon=True).start()
    return ours


def _carry_tls(remote: ssl.SSLSocket, local: socket.socket) -> None:
    """One thread serves both directions, since a TLS connection cannot be used by two at once."""
    would_block = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError
    unsent = {remote: b"", local: b""}
    directions = (remote, local), (local, remote)
    remote.setblocking(False)
    local.setblocking(False)
    while True:
        has_moved = False
        for source, sink in directions:
            with contextlib.suppress(*would_block):
                unsent[sink] = unsent[sink] or source.recv(_CHUNK)
                if not unsent[sink]:
                    return
                unsent[sink] = unsent[sink][sink.send(unsent[sink]) :]
                has_moved = True
        if not has_moved:
            with selectors.DefaultSelector() as selector:
                for one, other in directions:
                    if events := selectors.EVENT_READ * (not unsent[other]) | selectors.EVENT_WRITE * bool(unsent[one]):
                        selector.register(one, events)
                selector.select()


def carry_pipe(pipe: Any, local: socket.socket) -> None:
    """A Windows named pipe cannot be polled, so each direction blocks a thread. Once closed, it raises RuntimeError."""

    def receive() -> None:
        buffer = bytearray(_CHUNK)
        with contextlib.suppress(Exception):
            while size := pipe.recv_into(buffer):
                local.sendall(buffer[:size])
        with contextlib.suppress(OSError):
            local.shutdown(socket.SHUT_RDWR)

    pipe.settimeout(None)
    threading.Thread(target=receive, name="stockade-attach", daemon=True).start()
    with contextlib.suppress(Exception):
        while data := local.recv(_CHUNK):
            pipe.sendall(data)


class Frames:
    def __init__(self, on_stderr: Callable[[bytes], object]) -> None:
        self._on_stderr = on_stderr
        self._header = b""
        self._stream = self._left = 0

    def stdout_in(self, data: bytes) -> bytes:
        pieces, at = [], 0
        while at < len(data):
            piece = data[at : at + (self._left or _HEADER.size - len(self._header))]
            at += len(piece)
            if self._left:
                self._left -= len(piece)
                if self._stream == _STDOUT:
                    pieces.append(piece)
                else:
                    self._on_stderr(piece)
            elif len(header := self._header + piece) == _HEADER.size:
                self._header = b""
                self._stream, self._left = _HEADER.unpack(header)
            else:
                self._header = header
        return b"".join(pieces)
