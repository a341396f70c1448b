"""Moves bytes between descriptors and streams, never faster than the receiver takes them."""

import fcntl
import os
import sys
import termios
from collections import deque
from collections.abc import Callable

from stockade import wire
from stockade.guest.link import Stream
from stockade.guest.reactor import Reactor

_READ_SIZE = 65536
_BACKLOG = 65536


class Outlet:
    """Reads a descriptor, which it owns, into a stream.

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
            has_room = self._stream is None or self._stream.credit > 0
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
            if self._stream.credit <= 0:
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


def _waiting_in(descriptor: int) -> int:
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, b"\0\0\0\0"), sys.byteorder)
