"""What both ends share: their messages, and the multiplexer that carries many sockets over one stream."""

import asyncio
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, cast

from stockade.protocol import wire
from stockade.protocol.messages import Amount, Bounds, Name, Sentence

LONGEST_PROBLEM = 5000
# A peer is silent once this many heartbeats have passed unheard. Counting them, and not seconds, keeps a pause
# of our own from being blamed on the peer.
_BEATS = 8
_MOST_UNSENT = 256 << 20
_READ_BUFFER = memoryview(bytearray(wire.CHUNK))


class AgentOrder(NamedTuple):
    """To the node agent, with its code."""

    state_folder: str
    cache_folder: str
    silence: float
    if_abandoned: Sequence[str]


class SharedMount(NamedTuple):
    host: str
    guest: str
    writable: bool
    inode: int


class Start(NamedTuple):
    spec: Mapping[str, Any]  # the fields of a Spec, without its mounts
    mounts: list[SharedMount]


class Started(NamedTuple):
    limits: Annotated[dict[str, str], Bounds(max_length=20)]
    root: Name = ""
    weaknesses: Annotated[Sequence[Sentence], Bounds(max_length=20)] = ()


class Killed(NamedTuple):
    kills: Amount  # by the memory limit, so far
    is_over_disk: bool = False


class NotStarted(NamedTuple):
    kind: Literal["policy", "isolation", "other"]
    problem: Annotated[str, Bounds(max_length=LONGEST_PROBLEM)]


class Multiplexer:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._unheard = 0
        self._draining: asyncio.Task[None] | None = None
        self._held_up: list[Tunnel] = []

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.frame(kind, number, payload))
            if self._writer.transport.get_write_buffer_size() > _MOST_UNSENT:
                self.abort()

    async def listen(self, deliver: Callable[[int, int, bytes], None]) -> None:
        """Returns when the stream ends. Raises WireError, as `deliver` may, if the peer breaks the format."""
        decoder = wire.Decoder(wire.MAX_FROM_GUEST)
        while True:
            try:
                data = await self._reader.read(wire.WINDOW)
            except OSError:
                return
            if not data:
                return
            self._unheard = 0
            for frame in decoder.feed(data):
                deliver(*frame)

    async def wait_for_silence(self, seconds: float, each_beat: Callable[[], None] = lambda: None) -> None:
        while self._unheard < _BEATS:
            self._unheard += 1
            each_beat()
            await asyncio.sleep(seconds / _BEATS)

    def holds_up(self, tunnel: "Tunnel") -> bool:
        """Whether the tunnel must wait for the stream to drain. A peer can give credit and still not read."""
        if self._writer.transport.get_write_buffer_size() <= wire.WINDOW:
            return False
        if tunnel not in self._held_up:
            self._held_up.append(tunnel)
        self._draining = self._draining or asyncio.create_task(self._drain())
        return True

    def abort(self) -> None:
        self._writer.transport.abort()
        self._reader.set_exception(ConnectionAbortedError())

    async def _drain(self) -> None:
        try:
            await self._writer.drain()
        except OSError:
            return
        tunnels, self._held_up, self._draining = self._held_up, [], None
        for tunnel in tunnels:
            tunnel.regulate()


class Tunnel(asyncio.BufferedProtocol):
    """One sandbox's socket. Each direction has a window, so it holds up no other and its memory is bounded."""

    def __init__(self, mux: Multiplexer, number: int) -> None:
        self._mux = mux
        self._number = number
        self._transport: asyncio.Transport | None = None
        self._credit = wire.WINDOW
        self._owed = 0
        self._is_congested = False
        self.before_sending: Callable[[], None] = lambda: None
        self.on_hang_up: Callable[[], None] = lambda: None

    async def attach(self, end: socket.socket) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self, end)

    def deliver(self, kind: int, payload: bytes) -> None:
        if kind == wire.CREDIT and len(payload) == wire.COUNT.size:
            self._credit = min(wire.WINDOW, self._credit + wire.COUNT.unpack(payload)[0])
            self.regulate()
        elif kind == wire.DATA:
            if self._owed >= wire.WINDOW:
                raise wire.WireError("it sent more data than it had credit for")
            self._owed += wire.cost(payload)
            if self._transport and not self._transport.is_closing():
                self._transport.write(payload)
            self._repay()
        else:
            raise wire.WireError(f"a frame of kind {kind} was not expected")

    def regulate(self) -> None:
        if self._transport and not self._transport.is_closing():
            if self._credit > 0 and not self._mux.holds_up(self):
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()

    def close(self) -> None:
        """What has been delivered is still passed on."""
        if self._transport:
            self._transport.close()

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.on_hang_up()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        payload = bytes(_READ_BUFFER[:nbytes])
        self.before_sending()
        self._credit -= wire.cost(payload)
        self._mux.send(wire.DATA, self._number, payload)
        self.regulate()

    def pause_writing(self) -> None:
        self._is_congested = True

    def resume_writing(self) -> None:
        self._is_congested = False
        self._repay()

    def _repay(self) -> None:
        if self._owed >= wire.WINDOW // 4 and not self._is_congested:
            self._mux.send(wire.CREDIT, self._number, wire.COUNT.pack(self._owed))
            self._owed = 0
