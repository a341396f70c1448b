"""What the proxy reads and writes: a stream to the guest, or a socket to the outside."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol

from stockade.protocol import messages, wire
from stockade.protocol.channel import Stream
from stockade.results import Denial

# Seconds that a server may go on after its client has stopped sending.
LINGER = 10


class Refused(Exception):
    """A rule of the policy ends this connection."""

    def __init__(self, target: object, why: str, rule: str = "allowed_domains", missing: Sequence[str] = ()) -> None:
        self.denial = Denial(rule, str(target), f"The policy's `{rule}` rule refuses {target}: {why}.", list(missing))


class Unsafe(ConnectionError):
    """It cannot go on without risk to a secret. The message is our own words, and quotes nothing."""


class Endpoint(Protocol):
    async def read(self) -> bytes:
        """Empty at the end."""

    async def write(self, data: bytes) -> None: ...

    def write_eof(self) -> None: ...

    def close(self) -> None: ...


class GuestEndpoint:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._unread = b""

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def read(self) -> bytes:
        data, self._unread = self._unread, b""
        while not data and (received := await self._stream.receive()):
            data = received[1]
            await asyncio.sleep(0)  # receive() does not yield while data is queued, and others share this thread
        return data

    async def write(self, data: bytes) -> None:
        if self._stream.ended:
            raise ConnectionResetError("the sandbox hung up")
        await self._stream.write(data)

    def write_eof(self) -> None:
        self._stream.send(wire.EOF)

    def close(self) -> None:
        self._stream.discard_input()
        self._stream.control(messages.Finish())


class SocketEndpoint:
    """`charge` is told of every byte before it is passed on, and raises Refused once there have been too many."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, charge: Callable[[int], None]
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._charge = charge
        self.sent = self.received = 0

    async def read(self) -> bytes:
        data = await self._reader.read(wire.CHUNK)
        self._charge(len(data))
        self.received += len(data)
        return data

    async def write(self, data: bytes) -> None:
        self._charge(len(data))
        self.sent += len(data)
        self._writer.write(data)
        await self._writer.drain()

    def write_eof(self) -> None:
        if self._writer.can_write_eof():
            with contextlib.suppress(OSError):
                self._writer.write_eof()

    def close(self) -> None:
        # An end of file would pass for the end of an answer, and let out the start of a secret that was held back.
        self._reader.set_exception(ConnectionAbortedError("the connection was cut"))
        self._writer.transport.abort()


async def splice(client: Endpoint, server: Endpoint) -> None:
    """Copies both ways until the server is done, or for a short while after the client is."""

    async def copy(source: Endpoint, destination: Endpoint) -> None:
        while data := await source.read():
            await destination.write(data)
        destination.write_eof()

    upward, downward = asyncio.create_task(copy(client, server)), asyncio.create_task(copy(server, client))
    try:
        await asyncio.wait([upward, downward], return_when=asyncio.FIRST_COMPLETED)
        if not downward.done() and not isinstance(upward.exception(), Refused):
            await asyncio.wait([downward], timeout=LINGER)
    finally:
        upward.cancel()
        downward.cancel()
        results = await asyncio.gather(downward, upward, return_exceptions=True)
    for result in results:
        if isinstance(result, Refused):
            raise result
