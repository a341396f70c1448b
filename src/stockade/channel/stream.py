"""One request to a guest, and the bytes that flow with it."""

import asyncio
import errno
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from stockade import wire
from stockade.channel import messages
from stockade.errors import CloseReason, SandboxClosed, file_error

if TYPE_CHECKING:
    from stockade.channel.connection import Channel

T = TypeVar("T")
Listener = Callable[[int, bytes], None]

# A transfer earns more waiting time as it goes, but one that only trickles runs out.
_SLOWEST_BYTES_PER_SECOND = 100_000
_SMALLEST_USEFUL_FRAME = 1000
_CANCEL_PATIENCE = wire.GRACE + 5


class Stream:
    def __init__(self, channel: "Channel", stream_id: int, patience: float | None) -> None:
        """`patience` is how long we may be kept waiting, in all, before the guest counts as hung."""
        self._channel = channel
        self.id = stream_id
        self._patience = patience
        self._changed = asyncio.Event()
        self._inbox: deque[tuple[int, bytes | None]] = deque()  # None for a mark of our own
        self._in_flight = 0
        self._owed = 0
        self._credit = wire.WINDOW
        self._deadline: asyncio.TimerHandle | None = None
        self._ending: tuple[int, bytes] | SandboxClosed | None = None
        self._at_eof = False
        # Both are called as a frame arrives. With a sink, data is taken at once instead of being queued.
        self.sink: Listener | None = None
        self.listener: Listener | None = None
        self.on_eof: Callable[[], None] | None = None  # called once, when the guest can send no more

    @property
    def ended(self) -> bool:
        return self._ending is not None

    def send(self, kind: int, payload: bytes = b"") -> None:
        if not self.ended:
            self._channel.send(wire.frame(kind, self.id, payload))

    def control(self, operation: str, **details: object) -> None:
        self.send(wire.CONTROL, wire.dumps({"op": operation, **details}))

    async def write(self, data: bytes | memoryview) -> None:
        """Waits for the guest to have room. What is left when the stream ends is dropped."""
        for start in range(0, len(data), wire.CHUNK):
            while not self.ended and (self._credit <= 0 or self._channel.congested):
                await self._wait()
            if self.ended:
                return
            chunk = bytes(data[start : start + wire.CHUNK])
            self._credit -= wire.cost(chunk)
            self._earn_patience(len(chunk))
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
        failure = self.parse(payload, messages.Failure)
        number = getattr(errno, failure.errno, None) if failure.errno.startswith("E") else None
        raise file_error(number or errno.EIO, printable(failure.message), path)

    def parse(self, payload: bytes, shape: type[T]) -> T:
        try:
            return messages.parse(payload, shape)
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
            self.control("cancel")
            self.must_end_within(_CANCEL_PATIENCE)

    def discard_input(self) -> None:
        self.sink = self.sink or _drop
        while self._inbox:
            self._consumed(self._inbox.popleft()[1])

    def deliver(self, kind: int, payload: bytes) -> None:
        """Called by the channel. Raises WireError for a frame that the guest had no right to send."""
        if kind in (wire.DATA, wire.STDERR):
            self._in_flight += wire.cost(payload)
            # A connection has no process whose last output could be due.
            if self._in_flight > wire.WINDOW + (wire.OVERDRAFT if self.id % 2 else wire.CHUNK):
                raise wire.WireError("it sent more data than it had credit for")
            self._earn_patience(len(payload) - _SMALLEST_USEFUL_FRAME)
            if self.sink:
                self.sink(kind, payload)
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
        self.sink = self.listener = None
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

    def _earn_patience(self, size: int) -> None:
        if self._patience is None:
            return
        self._patience = min(self._patience + size / _SLOWEST_BYTES_PER_SECOND, self._channel.patience)
        if self._patience < 0:
            self._channel.close(CloseReason.UNRESPONSIVE)

    async def _wait(self) -> None:
        self._changed.clear()
        if self._patience is None:
            await self._changed.wait()
            return
        loop = asyncio.get_running_loop()
        began = loop.time()
        timer = loop.call_later(self._patience, self._channel.close, CloseReason.UNRESPONSIVE)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()
            self._patience -= loop.time() - began


def printable(text: str) -> str:
    """Guest text that goes into an exception's message, and from there perhaps to a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _drop(kind: int, payload: bytes) -> None:
    pass
