"""The guest's end of the channel."""

import errno
import os
from collections.abc import Callable
from typing import Any

from stockade import wire
from stockade.guest.reactor import Reactor

Message = dict[str, Any]


class Stream:
    """One request. Whoever serves it sets the callbacks that it needs."""

    def __init__(self, link: "Link", stream_id: int) -> None:
        self._link = link
        self.id = stream_id
        self.credit = wire.WINDOW
        self.ended = False
        self.on_data: Callable[[bytes], object] = _ignore
        self.on_eof: Callable[[], object] = _ignore
        self.on_credit: Callable[[], object] = _ignore
        self.on_control: Callable[[Message], object] = _ignore
        self.on_end: Callable[[], object] = _ignore

    def send(self, kind: int, payload: bytes = b"") -> None:
        if self.ended:
            return
        if kind in (wire.DATA, wire.STDERR):
            self.credit -= wire.cost(payload)
        self._link.write(wire.frame(kind, self.id, payload))

    def consumed(self, data: bytes) -> None:
        self.send(wire.CREDIT, wire.COUNT.pack(wire.cost(data)))

    def end(self, reply: Message | None = None) -> None:
        self._finish(wire.END, reply or {})

    def fail(self, error: OSError) -> None:
        name = errno.errorcode.get(error.errno or errno.EIO, "EIO")
        self._finish(wire.FAIL, {"errno": name, "message": (error.strerror or str(error))[:2000]})

    def _finish(self, kind: int, reply: Message) -> None:
        if self.ended:
            return
        self.send(kind, wire.dumps(reply))
        self.ended = True
        del self._link.streams[self.id]
        self.on_end()


class Link:
    def __init__(self, reactor: Reactor, channel: tuple[int, int], serve: Callable[[Stream, Message], None]) -> None:
        self._reactor = reactor
        self._incoming, self._outgoing = channel
        self._serve = serve
        self._decoder = wire.Decoder(wire.MAX_FROM_HOST)
        self._unsent = bytearray()
        self._last_opened = 0
        self.greeting = Stream(self, 0)
        self.streams = {0: self.greeting}
        os.set_blocking(self._incoming, False)
        os.set_blocking(self._outgoing, False)
        reactor.on_readable(self._incoming, self._read)

    def open(self, request: Message) -> Stream:
        self._last_opened += 2
        stream = self.streams[self._last_opened] = Stream(self, self._last_opened)
        stream.send(wire.OPEN, wire.dumps(request))
        return stream

    def write(self, data: bytes) -> None:
        self._unsent += data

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
            self._serve(stream, wire.loads(payload))
        elif kind == wire.DATA:
            stream.on_data(payload)
        elif kind == wire.EOF:
            stream.on_eof()
        elif kind == wire.CREDIT:
            stream.credit += wire.COUNT.unpack(payload)[0]
            stream.on_credit()
        elif kind == wire.CONTROL:
            stream.on_control(wire.loads(payload))


def _ignore(*_: object) -> None:
    pass
