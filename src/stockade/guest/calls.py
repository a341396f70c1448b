"""Carries calls of the host's functions over the channel, unread.

An interpreter sends one end of a socket pair for each call, so there is no address that anything else could reach.
For a process that it forks, it first sends a door: a socket on which that process sends such ends.
"""

import contextlib
import socket

from stockade.guest.channel import Channel, Stream
from stockade.linux import descriptors
from stockade.linux.reactor import Reactor
from stockade.protocol import calls, messages, wire

_TO_THE_HOST = messages.Connect("functions")


class CallRelay:
    def __init__(self, reactor: Reactor, channel: Channel) -> None:
        self._reactor = reactor
        self._channel = channel
        self._waiting: dict[socket.socket, object] = {}  # each with its interpreter
        self._open: dict[Stream, object] = {}

    def take(self, owner: object, given: list[int]) -> None:
        for descriptor in given:
            try:
                line = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fileno=descriptor)
                line.setblocking(False)
                is_door = line.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_SEQPACKET
            except OSError:
                continue
            if is_door:
                self._watch(owner, line)
            else:
                self._waiting[line] = owner
        self._open_more()

    def cancel(self, owner: object) -> None:
        """Its threads get no interrupt, and would keep its cell from ending."""
        for line in [line for line, each in self._waiting.items() if each is owner]:
            del self._waiting[line]
            line.close()
        for stream in [stream for stream, each in self._open.items() if each is owner]:
            stream.end()

    def _watch(self, owner: object, door: socket.socket) -> None:
        def read() -> None:
            with contextlib.suppress(OSError):
                payload, given = descriptors.receive(door)
                self.take(owner, given)
                if payload:
                    return
            self._reactor.on_readable(door.fileno(), None)
            door.close()

        self._reactor.on_readable(door.fileno(), read)

    def _open_more(self) -> None:
        while self._waiting and len(self._open) < calls.MOST_AT_ONCE:
            line, stream = next(iter(self._waiting)), self._channel.open(_TO_THE_HOST)
            self._open[stream] = self._waiting.pop(line)
            self._join(line, stream)

    def _join(self, line: socket.socket, stream: Stream) -> None:
        """Until the caller hangs up, which before the answer cancels the call."""
        reactor, number, unsent, owed = self._reactor, line.fileno(), bytearray(), 0

        def resume() -> None:
            if not stream.ended:
                reactor.on_readable(number, read if stream.has_room(resume) else None)

        def read() -> None:
            try:
                data = line.recv(65536)
            except BlockingIOError:
                data = None
            except OSError:
                data = b""
            if data == b"":
                stream.end()
            elif data:
                stream.send(wire.DATA, data)
            resume()

        def add(data: bytes) -> None:
            nonlocal owed
            unsent.extend(data)
            owed += wire.cost(data)
            write()

        def write() -> None:
            nonlocal owed
            try:
                del unsent[: line.send(unsent, socket.MSG_NOSIGNAL)]
            except BlockingIOError:
                pass
            except OSError:
                stream.end()
                return
            reactor.on_writable(number, write if unsent else None)
            if not unsent and owed >= wire.CHUNK:  # credit for a small answer would only wake the host
                stream.send(wire.CREDIT, wire.COUNT.pack(owed))
                owed = 0

        def close() -> None:
            reactor.on_readable(number, None)
            reactor.on_writable(number, None)
            line.close()
            del self._open[stream]
            self._open_more()

        stream.on_data, stream.on_credit, stream.on_end = add, resume, close
        stream.on_control = lambda _: stream.end()
        read()
