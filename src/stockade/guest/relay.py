"""Carries connections out of the sandbox and into it over the channel, unread. The host decides on each."""

import contextlib
import errno
import functools
import os
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stockade.guest.channel import Channel, Inlet, Outlet, Stream
from stockade.linux.reactor import Callback, Reactor
from stockade.protocol import messages, wire

if TYPE_CHECKING:
    from stockade.guest.names import Names


class Relay:
    def __init__(self, reactor: Reactor, channel: Channel, address: str) -> None:
        self._reactor = reactor
        self._channel = channel
        self._open = 0
        self._listeners: dict[socket.socket, Callback] = {}
        self._names: Names | None = None
        self._has_own_loopback = False
        try:
            listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM)
        except OSError as error:
            if error.errno == errno.EAFNOSUPPORT:  # a guest with no network of its own is denied IP sockets
                return
            raise
        listener.bind((address, wire.PROXY_PORT))
        listener.listen(1024)
        listener.setblocking(False)
        self._watch(listener, messages.Connect("proxy"))
        self._has_own_loopback = address == "127.0.0.1"  # a backend that may share it gives another address

    def stand_in(self, places: Sequence[messages.Place] | None) -> None:
        if self._names is None and places is not None and self._has_own_loopback:
            from stockade.guest.names import Names  # most sandboxes have no network

            self._names = Names(self._reactor, self._channel, self._watch)
        if self._names:
            self._names.replace(places or ())

    def dial(self, stream: Stream, request: messages.Dial) -> None:
        """It does not block, since a server whose queue is full keeps us waiting for seconds."""
        if self._names and self._names.listens_on(request.host, request.port):  # that would lead out again
            raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        connection = socket.socket(socket.AF_INET6 if ":" in request.host else socket.AF_INET)

        def close() -> None:
            self._reactor.on_writable(connection.fileno(), None)
            connection.close()

        def join() -> None:
            try:
                if number := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    raise OSError(number, os.strerror(number))
                if connection.getsockname() == connection.getpeername():  # Linux chose that very port for our end
                    raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
                self._reactor.on_writable(connection.fileno(), None)
                stream.send(wire.DATA)  # says that it is connected
                _Joint(self._reactor, connection, stream, on_closed=lambda: None)
            except OSError as error:
                stream.fail(error)

        stream.on_end, stream.on_control = close, lambda message: stream.end()
        connection.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            connection.connect((request.host, request.port))
        self._reactor.on_writable(connection.fileno(), join)

    def _watch(self, listener: socket.socket, request: messages.Connect | None) -> None:
        if request:
            self._listeners[listener] = functools.partial(self._accept, listener, request)
        else:
            del self._listeners[listener]
        has_room = self._open < wire.MOST_CONNECTIONS
        self._reactor.on_readable(listener.fileno(), self._listeners.get(listener) if has_room else None)

    def _accept(self, listener: socket.socket, request: messages.Connect) -> None:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        self._count(1)
        _Joint(self._reactor, connection, self._channel.open(request), on_closed=lambda: self._count(-1))

    def _count(self, change: int) -> None:
        """At the limit, new connections wait in their listener's queue."""
        was_full = self._open == wire.MOST_CONNECTIONS
        self._open += change
        if was_full or self._open == wire.MOST_CONNECTIONS:
            for listener, accept in self._listeners.items():
                self._reactor.on_readable(listener.fileno(), accept if was_full else None)


class _Joint:
    """Ties a connection to a stream until the host hangs up."""

    def __init__(self, reactor: Reactor, connection: socket.socket, stream: Stream, on_closed: Callback) -> None:
        self._stream = stream
        self._on_closed = on_closed
        self._connection = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._outlet = Outlet(reactor, os.dup(connection.fileno()), wire.DATA)
        self._outlet.attach(stream)
        self._outlet.on_eof = lambda: stream.send(wire.EOF)
        self._inlet = Inlet(reactor, os.dup(connection.fileno()), stream)
        self._inlet.on_drained = self._pass_on_eof
        self._inlet.on_broken = stream.end  # or the host would fetch the rest for nobody
        stream.on_credit = self._outlet.resume
        stream.on_control = self._hang_up
        stream.on_end = self._close

    def _close(self) -> None:
        self._outlet.close()
        self._inlet.close()
        self._connection.close()
        self._on_closed()

    def _pass_on_eof(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def _hang_up(self, message: messages.Control) -> None:
        if isinstance(message, messages.Cancel):
            self._stream.end()
            return
        # What the host sent before it finished must still reach the client, however slowly that reads.
        self._inlet.on_drained = self._stream.end
        self._stream.on_eof()
