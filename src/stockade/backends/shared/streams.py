"""The channel's socket, and the pump that carries its bytes to a guest over an engine's own transport."""

import asyncio
import contextlib
import os
import socket
import weakref
from collections.abc import Awaitable, Callable
from typing import cast

from stockade import open_files
from stockade.errors import BackendUnavailable

_MOST_STDERR = 2000
# Everything is read on one thread, and each read is consumed before the next.
_READ_BUFFER = memoryview(bytearray(128 << 10))
_closed_in_forks: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def pair() -> tuple[socket.socket, socket.socket]:
    """The channel's end and the backend's. Neither blocks."""
    try:
        stream, near = socket.socketpair()
    except OSError as error:
        raise BackendUnavailable(f"The sandbox could not be started: {error}. Check `ulimit -n`.") from error
    stream.setblocking(False)
    near.setblocking(False)
    open_files.make_room(near.fileno())
    return stream, near


class Pump:
    """Carries bytes between `stream` and a transport. A side that does not read holds the other back.

    The channel does not see the guest's end until `finish`, which leaves time to learn the cause.
    """

    def __init__(self) -> None:
        self.stream, self._near = pair()
        self.stderr = b""  # its tail, which says why a guest did not start
        self._spliced: list[asyncio.Transport] = []  # the near one first

    def keep_stderr(self, data: bytes) -> None:
        self.stderr = (self.stderr + data)[-_MOST_STDERR:]

    async def forward(self, send: Callable[[bytes], Awaitable[object]], most: int) -> None:
        """Gives `send` what the channel writes, one call at a time, until the channel ends."""
        while data := await asyncio.get_running_loop().sock_recv(self._near, most):
            await send(data)

    async def deliver(self, data: bytes) -> None:
        """Gives the channel what the guest wrote."""
        await asyncio.get_running_loop().sock_sendall(self._near, data)

    async def splice(self, far: socket.socket, unwrap: Callable[[bytes], bytes], on_end: Callable[[], object]) -> None:
        """Does both for a transport that is a socket, with no task to wake for a round trip."""
        ours, theirs = _Side(bytes, lambda: None), _Side(unwrap, on_end)
        ours.other, theirs.other = theirs, ours
        for side, connection in ((ours, self._near), (theirs, far)):
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(lambda: side, connection)  # noqa: B023
            self._spliced.append(transport)

    def finish(self) -> None:
        """Ends the channel, after all that has been delivered."""
        if self._spliced:
            self._spliced[0].close()
        else:
            with contextlib.suppress(OSError):
                self._near.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Call it once `forward` and `deliver` have ended."""
        for transport in self._spliced:
            transport.abort()
        if not self._spliced:
            self._near.close()


class _Side(asyncio.BufferedProtocol):
    """Passes what it reads to the other side, and stops that one reading while its own socket is full."""

    other: "_Side"

    def __init__(self, convert: Callable[[bytes], bytes], on_end: Callable[[], object]) -> None:
        self.transport: asyncio.Transport | None = None
        self._convert = convert
        self._on_end = on_end

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        data = self._convert(bytes(_READ_BUFFER[:nbytes]))
        if data and self.other.transport and not self.other.transport.is_closing():
            self.other.transport.write(data)

    def pause_writing(self) -> None:
        if self.other.transport:
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.other.transport:
            self.other.transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_end()


def keep_from_forks(connection: socket.socket) -> None:
    """For a connection whose closing ends a guest. A forked child's copy would keep that alive after its owner."""
    _closed_in_forks.add(connection)


def _close_in_child() -> None:
    for connection in list(_closed_in_forks):
        if connection.fileno() >= 0:
            os.close(connection.detach())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
