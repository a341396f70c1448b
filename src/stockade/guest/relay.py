"""Carries connections out of the sandbox and into it over the channel, unread. The host decides on each."""

import contextlib
import errno
import os
import socket

from stockade.guest.channel import Channel, Inlet, Outlet, Stream
from stockade.linux.reactor import Callback, Reactor
from stockade.protocol import messages, wire


class Relay:
    def __init__(self, reactor: Reactor, channel: Channel, address: str) -> None:
        self._reactor = reactor
        self._channel = channel
        self._open = 0
        try:
            self._listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM)
        except OSError as error:
            if error.errno == errno.EAFNOSUPPORT:  # a guest with no network of its own is denied IP sockets
                return
            raise
        self._listener.bind((address, wire.PROXY_PORT))
        self._listener.listen(1024)
        self._listener.setblocking(False)
        self._count(0)

    def dial(self, stream: Stream, request: messages.Dial) -> None:
        """It does not block, since a server whose queue is full keeps us waiting for seconds."""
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

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return
        self._count(1)
        _Joint(
            self._reactor, connection, self._channel.open(messages.Connect("proxy")), on_closed=lambda: self._count(-1)
        )

    def _count(self, change: int) -> None:
        """At the limit, new connections wait in the listener's queue."""
        self._open += change
        self._reactor.on_readable(self._listener.fileno(), self._accept if self._open < wire.MOST_CONNECTIONS else None)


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
