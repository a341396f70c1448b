"""Multiplexes streams over a guest's socket."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from typing import cast

from stockade import wire
from stockade.channel import messages
from stockade.channel.stream import Stream, printable
from stockade.errors import CloseReason, SandboxClosed

# All channels are read on one thread, and each read is consumed before the next.
_READ_BUFFER = memoryview(bytearray(wire.CHUNK + 4096))
_MOST_UNSENT = 4 * wire.MAX_FROM_HOST


class Channel(asyncio.BufferedProtocol):
    # Seconds that a guest may leave a file or control request unanswered.
    patience: float = 30

    def __init__(self) -> None:
        self._transport: asyncio.Transport | None = None
        self._decoder = wire.Decoder(wire.MAX_FROM_GUEST)
        self._last_opened = -1
        self.congested = False
        self.closed: SandboxClosed | None = None
        # Lets the owner put a better reason in place of the one that the channel can see.
        self.on_close: Callable[[SandboxClosed], SandboxClosed] = lambda closed: closed
        self.on_connection: Callable[[Stream], None] | None = None
        self._last_accepted = 0
        self._connections = 0
        self.greeting = Stream(self, 0, self.patience)
        self._streams = {0: self.greeting}

    @classmethod
    async def over(cls, stream: socket.socket) -> "Channel":
        return (await asyncio.get_running_loop().connect_accepted_socket(cls, stream))[1]

    def open(self, request: Mapping[str, object], *, patient: bool = False) -> Stream:
        """A patient stream may stay quiet for ever, unless it is given a deadline of its own."""
        if self.closed:
            raise self.closed.again()
        payload = wire.dumps(request)
        self._last_opened += 2
        stream = Stream(self, self._last_opened, None if patient else self.patience)
        self._streams[stream.id] = stream
        stream.send(wire.OPEN, payload)
        return stream

    def send(self, frame: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(frame)
            if self.congested and self._transport.get_write_buffer_size() > _MOST_UNSENT:
                self.close(CloseReason.UNRESPONSIVE, "it does not read what it is sent")

    def close(self, reason: CloseReason, detail: str = "") -> SandboxClosed:
        """The first reason stands."""
        if self.closed is None:
            self.closed = SandboxClosed(reason, detail)
            self.closed = self.on_close(self.closed)
            if self._transport:
                self._transport.abort()
            for stream in self._streams.values():
                stream.finish(self.closed)
            self._streams.clear()
        return self.closed

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(CloseReason.CRASHED)

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        for stream in self._streams.values():
            stream.wake()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        try:
            for kind, stream_id, payload in self._decoder.feed(_READ_BUFFER[:nbytes]):
                if self.closed:
                    return
                self._deliver(kind, stream_id, payload)
        except wire.WireError as error:
            self.close(CloseReason.PROTOCOL, str(error))

    def _deliver(self, kind: int, stream_id: int, payload: bytes) -> None:
        if (kind, stream_id) == (wire.FAIL, 0):
            self.close(CloseReason.CRASHED, printable(messages.parse(payload, messages.Failure).message))
        elif kind == wire.OPEN:
            self._accept(stream_id)
        elif stream_id not in self._streams:
            raise wire.WireError(f"it sent a frame on stream {stream_id}, which is not open")
        elif kind in (wire.END, wire.FAIL):
            self._connections -= stream_id > 0 and stream_id % 2 == 0
            self._streams.pop(stream_id).finish((kind, payload))
        else:
            self._streams[stream_id].deliver(kind, payload)

    def _accept(self, stream_id: int) -> None:
        if self.on_connection is None or stream_id != self._last_accepted + 2:
            raise wire.WireError(f"it opened stream {stream_id} out of turn")
        if self._connections >= wire.MOST_CONNECTIONS:
            raise wire.WireError("it opened too many connections at once")
        self._last_accepted = stream_id
        self._connections += 1
        self._streams[stream_id] = Stream(self, stream_id, patience=None)
        self.on_connection(self._streams[stream_id])
