"""Joins an attachment to the channel's socket, on the runtime's loop so that a round trip wakes no other thread.

The engine wraps output in frames: a stream number, three zeros and a length. Input goes as it is.
"""

import asyncio
import socket
import struct
from collections.abc import Callable
from typing import cast

from stockade.backends.shared import streams

_HEADER = struct.Struct(">BxxxI")
_STDOUT = 1
_MOST_STDERR = 2000
# Everything is read on one thread, and each read is consumed before the next.
_READ_BUFFER = memoryview(bytearray(128 << 10))


class Frames:
    def __init__(self) -> None:
        self.stderr = b""  # its tail, which says why a guest did not start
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
                    self.stderr = (self.stderr + piece)[-_MOST_STDERR:]
            elif len(header := self._header + piece) == _HEADER.size:
                self._header = b""
                self._stream, self._left = _HEADER.unpack(header)
            else:
                self._header = header
        return b"".join(pieces)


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


class Pump:
    """The channel does not see the container's end until `finish`, which leaves time to learn the cause."""

    def __init__(self, on_container_end: Callable[[], object]) -> None:
        self.frames = Frames()
        self._near = _Side(bytes, lambda: None)
        self._far = _Side(self.frames.stdout_in, on_container_end)
        self._near.other, self._far.other = self._far, self._near

    async def join(self, attachment: socket.socket) -> socket.socket:
        """Gives the channel's socket. Nothing may be written to it before this returns."""
        loop = asyncio.get_running_loop()
        stream, near = streams.pair()
        await loop.connect_accepted_socket(lambda: self._near, near)
        await loop.connect_accepted_socket(lambda: self._far, attachment)
        return stream

    def finish(self) -> None:
        if self._near.transport:
            self._near.transport.close()

    def abort(self) -> None:
        for side in (self._near, self._far):
            if side.transport:
                side.transport.abort()
