"""The host's end of the one byte stream to a guest. It multiplexes streams, and believes nothing that it is sent."""

import asyncio
import errno
import functools
import operator
import socket
from collections import deque
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, cast, get_args, get_origin

import msgspec

from stockade.errors import CloseReason, FileError, SandboxClosed, file_error
from stockade.protocol import calls, messages, wire
from stockade.protocol.messages import Bounds

T = TypeVar("T")
Listener = Callable[[int, bytes], None]

# Each byte that moves extends a stream's timeout, at this rate. A slower transfer times out.
_SLOWEST_BYTES_PER_SECOND = 100_000
_SMALLEST_USEFUL_FRAME = 1000
_CANCEL_TIMEOUT = wire.GRACE + 5
# All channels are read on one thread, and each read is consumed before the next.
_READ_BUFFER = memoryview(bytearray(wire.CHUNK + 4096))
_MOST_UNSENT = 4 * wire.MAX_FROM_HOST
# That a guest has open, by service. The proxy's one more is for looking up a name.
_MOST_STREAMS = {"proxy": wire.MOST_CONNECTIONS + 1, "functions": calls.MOST_AT_ONCE}


class Stream:
    def __init__(self, channel: "Channel", stream_id: int, timeout: float | None) -> None:
        """`timeout` is how long we wait for the guest, in all, before it counts as hung. With None we wait for ever."""
        self._channel = channel
        self.id = stream_id
        self._time_left = timeout
        self._changed = asyncio.Event()
        self._inbox: deque[tuple[int, bytes | None]] = deque()  # None for a mark of our own
        self._in_flight = 0
        self._owed = 0
        self._credit = wire.WINDOW
        self._deadline: asyncio.TimerHandle | None = None
        self._ending: tuple[int, bytes] | SandboxClosed | None = None
        self._at_eof = False
        self.is_queueing = True  # whether data is kept for receive()
        self.listener: Listener | None = None  # gets results and events as they arrive
        self.on_data: Listener = _drop  # sees all data as it arrives, whatever becomes of it
        self.on_eof: Callable[[], object] | None = None  # called once, when the guest can send no more

    @property
    def ended(self) -> bool:
        return self._ending is not None

    def send(self, kind: int, payload: bytes = b"") -> None:
        if not self.ended:
            self._channel.send(wire.frame(kind, self.id, payload))

    def control(self, message: messages.Control) -> None:
        self.send(wire.CONTROL, wire.encode(message))

    def narrow(self, window: int) -> None:
        """Has less of our data in flight than the protocol allows. Call it before the first write."""
        self._credit = window

    async def write(self, data: bytes | memoryview) -> None:
        """Waits for the guest to have room. What is left when the stream ends is dropped."""
        for start in range(0, len(data), wire.CHUNK):
            while not self.ended and (self._credit <= 0 or self._channel.congested):
                await self._wait()
            if self.ended:
                return
            chunk = bytes(data[start : start + wire.CHUNK])
            self._credit -= wire.cost(chunk)
            self._extend_timeout(len(chunk))
            self.send(wire.DATA, chunk)

    async def receive(self) -> tuple[int, bytes] | None:
        """The next DATA or STDERR, or None after the last."""
        while not self._inbox:
            if self._at_eof:
                return None
            await self._wait()
        kind, payload = self._inbox.popleft()
        self._consumed(payload)
        return kind, payload or b""

    def mark(self, kind: int) -> None:
        """Has receive() give an empty frame of this kind, after all that has arrived so far."""
        self._inbox.append((kind, None))
        self._changed.set()

    async def reply(self, shape: type[T], path: str | None = None) -> T:
        """Waits for the end. A failure is raised as a file error about `path`."""
        while self._ending is None:
            await self._wait()
        if isinstance(self._ending, SandboxClosed):
            raise self._ending.again()
        kind, payload = self._ending
        if kind == wire.END:
            return self.parse(payload, shape)
        raise self.failure(payload, path)

    def failure(self, payload: bytes, path: str | None) -> FileError:
        failure = self.parse(payload, messages.Failure)
        number = getattr(errno, failure.errno, None) if failure.errno.startswith("E") else None
        return file_error(number or errno.EIO, printable(failure.message), path)

    def parse(self, payload: bytes, shape: type[T]) -> T:
        try:
            return parse(payload, shape)
        except wire.WireError as error:
            raise self.violation(str(error)) from error

    def violation(self, what: str) -> SandboxClosed:
        return self._channel.close(CloseReason.PROTOCOL, what).again()

    def must_end_within(self, seconds: float) -> None:
        """The host's backstop: a guest that misses it is destroyed."""
        loop = asyncio.get_running_loop()
        if self.ended or (self._deadline and self._deadline.when() <= loop.time() + seconds):
            return
        if self._deadline:
            self._deadline.cancel()
        self._deadline = loop.call_later(seconds, self._channel.close, CloseReason.UNRESPONSIVE)

    def cancel(self) -> None:
        """Asks the guest to end the stream, and drops whatever else arrives on it."""
        if not self.ended:
            self.discard_input()
            self.control(messages.Cancel())
            self.must_end_within(_CANCEL_TIMEOUT)

    def discard_input(self) -> None:
        self.is_queueing = False
        while self._inbox:
            self._consumed(self._inbox.popleft()[1])

    def deliver(self, kind: int, payload: bytes) -> None:
        """Called by the channel. Raises WireError for a frame that the guest had no right to send."""
        if kind in (wire.DATA, wire.STDERR):
            self._in_flight += wire.cost(payload)
            # Only a process's stream has the overdraft, and a stream that the guest opened is not one.
            if self._in_flight > wire.WINDOW + (wire.OVERDRAFT if self.id % 2 else wire.CHUNK):
                raise wire.WireError("it sent more data than it had credit for")
            self._extend_timeout(len(payload) - _SMALLEST_USEFUL_FRAME)
            self.on_data(kind, payload)
            if not self.is_queueing:
                self._consumed(payload)
                return
            self._inbox.append((kind, payload))
        elif kind == wire.CREDIT and len(payload) == wire.COUNT.size:
            self._credit = min(wire.WINDOW, self._credit + wire.COUNT.unpack(payload)[0])
        elif kind == wire.EOF:
            self._reach_eof()
        elif kind in (wire.PART, wire.SHOWN, wire.EVENT) and self.listener:
            self.listener(kind, payload)
            return
        else:
            raise wire.WireError(f"a frame of kind {kind} was not expected")
        self._changed.set()

    def finish(self, ending: tuple[int, bytes] | SandboxClosed) -> None:
        self._ending = ending
        self.listener, self.on_data = None, _drop
        self._reach_eof()
        if self._deadline:
            self._deadline.cancel()
        self._changed.set()

    def wake(self) -> None:
        self._changed.set()

    def _reach_eof(self) -> None:
        if self.on_eof and not self._at_eof:
            self.on_eof()
        self._at_eof = True

    def _consumed(self, payload: bytes | None) -> None:
        self._owed += 0 if payload is None else wire.cost(payload)
        if self._owed >= wire.WINDOW // 4:
            self.send(wire.CREDIT, wire.COUNT.pack(self._owed))
            self._in_flight -= self._owed
            self._owed = 0

    def _extend_timeout(self, size: int) -> None:
        if self._time_left is None:
            return
        self._time_left = min(self._time_left + size / _SLOWEST_BYTES_PER_SECOND, self._channel.timeout)
        if self._time_left < 0:
            self._channel.close(CloseReason.UNRESPONSIVE)

    async def _wait(self) -> None:
        self._changed.clear()
        if self._time_left is None:
            await self._changed.wait()
            return
        loop = asyncio.get_running_loop()
        began = loop.time()
        timer = loop.call_later(self._time_left, self._channel.close, CloseReason.UNRESPONSIVE)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()
            self._time_left -= loop.time() - began


class Channel(asyncio.BufferedProtocol):
    # Seconds that a guest may leave a file or control request unanswered.
    timeout: float = 30

    def __init__(self) -> None:
        self._transport: asyncio.Transport | None = None
        self._decoder = wire.Decoder(wire.MAX_FROM_GUEST)
        self._last_opened = -1
        self.congested = False
        self.closed: SandboxClosed | None = None
        # Lets the owner put a better reason in place of the one that the channel can see.
        self.on_close: Callable[[SandboxClosed], SandboxClosed] = lambda closed: closed
        self.services: Mapping[str, Callable[[Stream, messages.Connect], None]] = {}  # what the guest may connect to
        self._last_accepted = 0
        self._accepted: dict[str, set[int]] = {service: set() for service in _MOST_STREAMS}
        self.greeting = Stream(self, 0, self.timeout)
        self._streams = {0: self.greeting}

    @classmethod
    async def over(cls, stream: socket.socket) -> "Channel":
        return (await asyncio.get_running_loop().connect_accepted_socket(cls, stream))[1]

    def open(self, request: bytes, *, may_idle: bool = False) -> Stream:
        """Sends an encoded request. A stream that `may_idle` has no timeout, unless it is given a deadline."""
        if self.closed:
            raise self.closed.again()
        self._last_opened += 2
        stream = Stream(self, self._last_opened, None if may_idle else self.timeout)
        self._streams[stream.id] = stream
        stream.send(wire.OPEN, request)
        return stream

    @property
    def has_streams(self) -> bool:
        return bool(self._streams)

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
            self.close(CloseReason.CRASHED, printable(parse(payload, messages.Failure).message))
        elif kind == wire.OPEN:
            self._accept(stream_id, payload)
        elif stream_id not in self._streams:
            raise wire.WireError(f"it sent a frame on stream {stream_id}, which is not open")
        elif kind in (wire.END, wire.FAIL):
            for streams in self._accepted.values():
                streams.discard(stream_id)
            self._streams.pop(stream_id).finish((kind, payload))
        else:
            self._streams[stream_id].deliver(kind, payload)

    def _accept(self, stream_id: int, payload: bytes) -> None:
        if not self.services or stream_id != self._last_accepted + 2:
            raise wire.WireError(f"it opened stream {stream_id} out of turn")
        request = parse(payload, messages.Connect)
        if (serve := self.services.get(request.service)) is None:
            raise wire.WireError("it asked for a service that it is not offered")
        if len(self._accepted[request.service]) >= _MOST_STREAMS[request.service]:
            raise wire.WireError("it opened too many connections at once")
        self._last_accepted = stream_id
        self._accepted[request.service].add(stream_id)
        self._streams[stream_id] = Stream(self, stream_id, timeout=None)
        serve(self._streams[stream_id], request)


def parse(payload: bytes, shape: type[T] | UnionType) -> T:
    """A guest's message, held to the types and bounds of `shape`."""
    try:
        return cast(T, _as_messages(msgspec.convert(wire.loads(payload), _schema(cast(Any, shape)))))
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise wire.WireError(f"a message has the wrong shape ({str(error)[:200]!a})") from error


@functools.cache
def _schema(shape: Any, is_tagged: bool = False) -> Any:
    """`shape` for msgspec, which the guest lacks: each message becomes a Struct, and Bounds become Meta."""
    origin, parts = get_origin(shape), get_args(shape)
    if origin is Annotated:
        return Annotated[_schema(parts[0]), msgspec.Meta(**Bounds._asdict(parts[1]))]
    if origin in (Union, UnionType):
        return functools.reduce(operator.or_, [_schema(part, type(None) not in parts) for part in parts])
    if origin in (list, tuple):
        return origin[tuple(map(_schema, parts))]
    if not hasattr(shape, "_fields"):
        return shape
    defaults = shape._field_defaults
    fields = [
        (name, _schema(kind), defaults.get(name, msgspec.NODEFAULT)) for name, kind in shape.__annotations__.items()
    ]
    tag: Any = {"tag_field": "op", "tag": shape.__name__.lower()} if is_tagged else {}
    return msgspec.defstruct(shape.__name__, fields, namespace={"shape": shape}, **tag)


_FLAT = frozenset({str, int, float, bool, type(None)})


def _as_messages(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.astuple(value)
        return cast(Any, value).shape(*[each if type(each) in _FLAT else _as_messages(each) for each in fields])
    return list(map(_as_messages, value)) if type(value) is list else value


def printable(text: str) -> str:
    """Guest text that goes into an exception's message, and from there perhaps to a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _drop(kind: int, payload: bytes) -> None:
    pass
