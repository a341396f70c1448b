"""The guest's end of the channel, and the pipes that join its streams to descriptors."""

import errno
import fcntl
import os
import sys
import termios
from collections import deque
from collections.abc import Callable

from stockade.linux.reactor import Reactor
from stockade.protocol import messages, wire

_READ_SIZE = 65536
_BACKLOG = 65536
# Many streams' windows together would fill our memory, and every other answer would wait behind them.
_MOST_UNSENT = 2 * wire.WINDOW
_REQUESTS = wire.Reader[messages.Request](messages.Request)
_CONTROLS = wire.Reader[messages.Control](messages.Control)
_DONE = messages.Done()


def failure(error: OSError) -> messages.Failure:
    return messages.Failure(errno.errorcode.get(error.errno or errno.EIO, "EIO"), (error.strerror or str(error))[:2000])


class Stream:
    """One request. Whoever serves it sets the callbacks that it needs."""

    def __init__(self, channel: "Channel", stream_id: int) -> None:
        self._channel = channel
        self.id = stream_id
        self.credit = wire.WINDOW
        self.ended = False
        self.on_data: Callable[[bytes], object] = _ignore
        self.on_eof: Callable[[], object] = _ignore
        self.on_credit: Callable[[], object] = _ignore
        self.on_control: Callable[[messages.Control], object] = _ignore
        self.on_end: Callable[[], object] = _ignore

    def send(self, kind: int, payload: bytes = b"") -> None:
        if self.ended:
            return
        if kind in (wire.DATA, wire.STDERR):
            self.credit -= wire.cost(payload)
        self._channel.write(wire.frame(kind, self.id, payload))

    def has_room(self, retry: Callable[[], object]) -> bool:
        """If it is the whole channel that has none, `retry` is called once it has."""
        return self.credit > 0 and self._channel.has_room(retry)

    def consumed(self, data: bytes) -> None:
        self.send(wire.CREDIT, wire.COUNT.pack(wire.cost(data)))

    def end(self, reply: wire.Message = _DONE) -> None:
        self._finish(wire.END, reply)

    def fail(self, error: OSError) -> None:
        self._finish(wire.FAIL, failure(error))

    def _finish(self, kind: int, reply: wire.Message) -> None:
        if self.ended:
            return
        self.send(kind, wire.encode(reply))
        self.ended = True
        del self._channel.streams[self.id]
        self.on_end()


class Channel:
    def __init__(
        self, reactor: Reactor, ends: tuple[int, int], serve: Callable[[Stream, messages.Request], None]
    ) -> None:
        self._reactor = reactor
        self._incoming, self._outgoing = ends
        self._serve = serve
        self._decoder = wire.Decoder(wire.MAX_FROM_HOST)
        self._unsent = bytearray()
        self._held_up: dict[Callable[[], object], None] = {}  # in the order of their turns
        self._last_opened = 0
        self.greeting = Stream(self, 0)
        self.streams = {0: self.greeting}
        os.set_blocking(self._incoming, False)
        os.set_blocking(self._outgoing, False)
        reactor.on_readable(self._incoming, self._read)

    def open(self, request: messages.Connect) -> Stream:
        self._last_opened += 2
        stream = self.streams[self._last_opened] = Stream(self, self._last_opened)
        stream.send(wire.OPEN, wire.encode(request))
        return stream

    def write(self, data: bytes) -> None:
        self._unsent += data

    def has_room(self, retry: Callable[[], object]) -> bool:
        if is_full := len(self._unsent) > _MOST_UNSENT:
            self._held_up[retry] = None
        return not is_full

    def flush(self) -> None:
        """Called once per turn of the reactor, so that frames that are ready together wake the host once."""
        if not self._unsent:
            return
        try:
            del self._unsent[: os.write(self._outgoing, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            os._exit(0)
        self._reactor.on_writable(self._outgoing, self.flush if self._unsent else None)
        if self._held_up and len(self._unsent) <= _MOST_UNSENT // 2:
            held_up, self._held_up = self._held_up, {}
            for retry in held_up:
                retry()

    def _read(self) -> None:
        try:
            data = os.read(self._incoming, 120_000)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            os._exit(0)
        for kind, stream_id, payload in self._decoder.feed(data):
            if kind == wire.OPEN:
                self.streams[stream_id] = Stream(self, stream_id)
            if stream := self.streams.get(stream_id):
                try:
                    self._deliver(stream, kind, payload)
                except OSError as error:
                    stream.fail(error)

    def _deliver(self, stream: Stream, kind: int, payload: bytes) -> None:
        if kind == wire.OPEN:
            self._serve(stream, _REQUESTS.decode(payload))
        elif kind == wire.DATA:
            stream.on_data(payload)
        elif kind == wire.EOF:
            stream.on_eof()
        elif kind == wire.CREDIT:
            stream.credit += wire.COUNT.unpack(payload)[0]
            stream.on_credit()
        elif kind == wire.CONTROL:
            stream.on_control(_CONTROLS.decode(payload))


def _ignore(*_: object) -> None:
    pass


class Outlet:
    """Reads a descriptor, which it owns, into a stream, no faster than the host takes it.

    With no stream attached it keeps reading and holds on to the latest bytes, so that a background job neither
    blocks nor dies of a closed pipe.
    """

    def __init__(self, reactor: Reactor, descriptor: int, kind: int, is_terminal: bool = False) -> None:
        self._reactor = reactor
        self._descriptor = descriptor
        self._kind = kind
        self._is_terminal = is_terminal
        self._stream: Stream | None = None
        self.backlog = b""
        self.on_eof: Callable[[], object] | None = None
        os.set_blocking(descriptor, False)
        self.resume()

    def attach(self, stream: Stream) -> None:
        self._stream = stream
        if self.backlog:
            stream.send(self._kind, self.backlog)
            self.backlog = b""

    def detach(self) -> None:
        """Sends what has been written so far, then lets go of the stream."""
        if self._descriptor >= 0:
            # A terminal under-reports what it holds. Either way the bound stops a busy writer from holding us.
            waiting = 4 * _READ_SIZE if self._is_terminal else _waiting_in(self._descriptor)
            waiting = min(waiting, wire.OVERDRAFT // 3)
            while waiting > 0 and (data := self._read()):
                waiting -= len(data)
        self._stream = None
        self.resume()

    def resume(self) -> None:
        if self._descriptor >= 0:
            has_room = self._stream is None or self._stream.has_room(self.resume)
            self._reactor.on_readable(self._descriptor, self._read if has_room else None)

    def close(self) -> None:
        if self._descriptor >= 0:
            self._reactor.on_readable(self._descriptor, None)
            os.close(self._descriptor)
            self._descriptor = -1

    def _read(self) -> bytes:
        try:
            data = os.read(self._descriptor, _READ_SIZE)
        except BlockingIOError:
            return b""
        except OSError:  # how a terminal or a reset connection ends
            data = b""
        if not data:
            self.close()
            if self.on_eof:
                self.on_eof()
        elif self._stream is None:
            self.backlog = (self.backlog + data)[-_BACKLOG:]
        else:
            self._stream.send(self._kind, data)
            if not self._stream.has_room(self.resume):
                self.resume()
        return data


class Inlet:
    """Writes a stream's data to a descriptor, which it owns."""

    def __init__(self, reactor: Reactor, descriptor: int, stream: Stream) -> None:
        self._reactor = reactor
        self._descriptor = descriptor
        self._stream = stream
        self._queue: deque[bytes] = deque()
        self._written = 0
        self._at_eof = False
        self.end_of_file = b""  # typed after the last of the data, where closing the descriptor would not do
        self.on_drained: Callable[[], object] = self.close
        self.on_broken: Callable[[], object] = lambda: None
        os.set_blocking(descriptor, False)
        stream.on_data = self._add
        stream.on_eof = self._finish

    def close(self) -> None:
        if self._descriptor >= 0:
            self._reactor.on_writable(self._descriptor, None)
            os.close(self._descriptor)
            self._descriptor = -1

    def _add(self, data: bytes) -> None:
        self._queue.append(data)
        self._write()

    def _finish(self) -> None:
        self._at_eof = True
        self._queue += [self.end_of_file] if self.end_of_file else []
        self._write()

    def _write(self) -> None:
        while self._queue:
            data = self._queue[0]
            try:
                self._written += os.write(self._descriptor, memoryview(data)[self._written :])
            except BlockingIOError:
                self._reactor.on_writable(self._descriptor, self._write)
                return
            except OSError:  # nobody reads any more, so the rest is dropped
                self._written = len(data)
                self.on_broken()
            if self._written == len(data):
                self._written = 0
                self._stream.consumed(self._queue.popleft())
        self._reactor.on_writable(self._descriptor, None)
        if self._at_eof:
            self._at_eof = False
            self.on_drained()


def open_outputs(reactor: Reactor) -> tuple[list[Outlet], list[int]]:
    """A process's stdout and stderr: our ends, and its own."""
    stdout, stderr = os.pipe(), os.pipe()
    return [Outlet(reactor, stdout[0], wire.DATA), Outlet(reactor, stderr[0], wire.STDERR)], [stdout[1], stderr[1]]


def _waiting_in(descriptor: int) -> int:
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, b"\0\0\0\0"), sys.byteorder)
