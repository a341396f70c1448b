"""A TCP port of the sandbox on the host's loopback. The bytes go over the channel, unread."""

import asyncio
import contextlib
import errno
import os
import socket
import struct
import sys

from stockade import runtime
from stockade.errors import BackendUnavailable, InvalidArgument, StockadeError
from stockade.gate.actions import Action
from stockade.gate.gate import Permit
from stockade.protocol import messages, wire
from stockade.protocol.channel import Stream
from stockade.sandbox import arguments
from stockade.sandbox.session import Session

_LOOPBACK = ("127.0.0.1", "::1")
_BACKLOG = 1024
_MOST_FORWARDED = 64
_TRIES_FOR_A_FREE_PORT = 20
# Seconds that a connection waits for a server that is starting.
_PATIENCE, _BETWEEN_DIALS = 3.0, 0.1
# Seconds that a connection may stay silent once one side has finished. A client that has gone looks the same.
_HALF_CLOSED = 300.0
# What a server has not read lies in the supervisor, within the sandbox's `memory`.
_WINDOW, _PIECE = 192 << 10, 64 << 10
_RESET = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)


async def expose(session: Session, port: int, host_port: int = 0) -> "Exposed":
    for name, value, least in (("port", port, 1), ("host_port", host_port, 0)):
        if type(value) is not int or not least <= value <= 65535:
            arguments.refuse(name, f"a whole number from {least} to 65535", value)
    if port in wire.OWN_PORTS:
        raise InvalidArgument(f"Port {port} is Stockade's own {wire.OWN_PORTS[port]}. Have the server use another.")
    gate = await session.gate()
    if why := session.instance.no_ports:
        raise BackendUnavailable(why)
    with contextlib.ExitStack() as bound:
        listeners = [bound.enter_context(each) for each in _bind(host_port)]
        host_port = listeners[0].getsockname()[1]
        action = Action(
            code=f"expose port {port} at {_LOOPBACK[0]}:{host_port}",
            dials=[messages.Dial(address, port) for address in _LOOPBACK],
            details={"port": port, "host_port": host_port},
        )
        exposed = Exposed(session, await gate.admit(action), listeners, host_port)
        bound.pop_all()
    if session.closed:
        await exposed.close()
        raise session.closed.again()
    return exposed


class Forwarded:
    """The ports that the server reaches for its clients. Each is recorded once, at its first connection."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._admitting = asyncio.Lock()
        self.ports: dict[int, Exposed] = {}  # the longest unused first

    async def connect(self, port: int) -> socket.socket | None:
        """None where no server of the agent's listens."""
        session, stream, dials = self._session, None, [messages.Dial(address, port) for address in _LOOPBACK]
        await session.places_for_connections.acquire()
        try:
            gate = await session.gate()
            if port not in wire.OWN_PORTS and (stream := await gate.find_server(dials)):
                async with self._admitting:
                    action = Action(code=f"forward requests to port {port}", dials=dials, details={"port": port})
                    exposed = self.ports.pop(port, None) or Exposed(session, await gate.admit(action), [], 0)
                    self.ports[port] = exposed
                    if len(self.ports) > _MOST_FORWARDED:
                        await self.ports.pop(next(iter(self.ports))).close()
                ours, theirs = socket.socketpair()
                ours.setblocking(False)
                exposed.start(ours, stream)
                return theirs
        except BaseException:
            if stream:
                stream.cancel()
            session.places_for_connections.release()
            raise
        session.places_for_connections.release()
        return None


class Exposed:
    def __init__(self, session: Session, permit: Permit, listeners: list[socket.socket], host_port: int) -> None:
        self.port = host_port
        self.url = f"http://{_LOOPBACK[0]}:{self.port}"
        self._session = session
        self._permit, permit.is_background = permit, True
        self._totals = permit.result = {"connections": 0, "sent": 0, "received": 0}  # as the sandbox sees them
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = asyncio.Event()
        self._serving = runtime.current().spawn(self._serve(listeners))
        session.dependants.append(self.close)

    async def close(self) -> None:
        """Frees the host's port and ends its connections. The server inside runs on. Closing again does nothing."""
        if self._serving.get_loop() is asyncio.get_running_loop():  # otherwise this is a forked child
            self._closing.set()
            await asyncio.shield(self._serving)

    async def _serve(self, listeners: list[socket.socket]) -> None:
        async with self._permit:
            self._tasks.update(asyncio.create_task(self._accept(each)) for each in listeners)
            await self._closing.wait()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            for listener in listeners:
                _let_go(listener)
        self._session.dependants.remove(self.close)

    async def _accept(self, listener: socket.socket) -> None:
        """At the limit, new connections wait in the listener's queue."""
        places = self._session.places_for_connections
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # it has gone already, or we are out of descriptors
                await asyncio.sleep(_BETWEEN_DIALS)
                continue
            try:
                await places.acquire()
            except asyncio.CancelledError:
                client.close()
                raise
            self.start(client)

    def start(self, client: socket.socket, stream: Stream | None = None) -> None:
        """The caller has taken a place for it. `stream` is given where it has dialled too."""

        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            client.close()
            self._session.places_for_connections.release()

        self._totals["connections"] += 1
        task = runtime.current().spawn(self._carry(client, stream))
        self._tasks.add(task)
        task.add_done_callback(forget)

    async def _carry(self, client: socket.socket, stream: Stream | None) -> None:
        async with self._session.in_use():
            await _Connection(client, self._totals).carry(self._permit, stream)


class _Connection:
    def __init__(self, client: socket.socket, totals: dict[str, int]) -> None:
        self._client = client
        self._totals = totals
        self._loop = asyncio.get_running_loop()
        self._last_moved = self._loop.time()

    async def carry(self, permit: Permit, stream: Stream | None) -> None:
        is_whole = False
        try:
            with contextlib.suppress(OSError):
                self._client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.suppress(OSError):
                if stream := stream or await self._dial(permit):
                    is_whole = await self._copy_both_ways(stream)
        finally:
            if is_whole:
                _let_go(self._client)
            else:  # so that the client does not take a part for the whole
                with self._client, contextlib.suppress(OSError):
                    self._client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            if stream:
                await _end(stream, is_whole)

    async def _dial(self, permit: Permit) -> Stream | None:
        due = self._loop.time() + _PATIENCE
        while not (stream := await permit.dial()) and self._loop.time() < due:
            await asyncio.sleep(_BETWEEN_DIALS)
        return stream

    async def _copy_both_ways(self, stream: Stream) -> bool:
        """Whether both directions came to their end."""
        stream.narrow(_WINDOW)
        copies = inward, outward = asyncio.create_task(self._inward(stream)), asyncio.create_task(self._outward(stream))
        try:
            await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
            first, last = copies if inward.done() else (outward, inward)
            if first.exception():
                return False
            self._last_moved = self._loop.time()
            while not last.done() and (left := self._last_moved + _HALF_CLOSED - self._loop.time()) > 0:
                await asyncio.wait([last], timeout=left)
            return last.done() and not last.exception()
        finally:
            inward.cancel()
            outward.cancel()
            await asyncio.gather(*copies, return_exceptions=True)

    async def _inward(self, stream: Stream) -> None:
        while not stream.ended and (data := await self._loop.sock_recv(self._client, _PIECE)):
            await stream.write(data)
            await self._count("received", data)
        stream.send(wire.EOF)

    async def _outward(self, stream: Stream) -> None:
        while received := await stream.receive():
            await self._loop.sock_sendall(self._client, received[1])
            await self._count("sent", received[1])
        if stream.ended:
            await stream.reply(messages.Done)  # raises if the instance is gone
        self._client.shutdown(socket.SHUT_WR)

    async def _count(self, direction: str, data: bytes) -> None:
        self._totals[direction] += len(data)
        self._last_moved = self._loop.time()
        await asyncio.sleep(0)  # nothing above yields while data is waiting, and other sandboxes share this thread


async def _end(stream: Stream, is_whole: bool) -> None:
    """The connection keeps its place until the guest has let go of it, so a guest cannot make streams pile up."""
    stream.discard_input()
    try:
        if is_whole:
            stream.control(messages.Finish())
            with contextlib.suppress(TimeoutError, StockadeError):
                await asyncio.wait_for(stream.reply(messages.Done), _HALF_CLOSED)
    finally:
        stream.control(messages.Cancel())
    if (task := asyncio.current_task()) and not task.cancelling():
        with contextlib.suppress(StockadeError):
            await stream.reply(messages.Done)


def _let_go(end: socket.socket) -> None:
    """Closing alone would not do, since a process that the caller forked may hold a copy."""
    with end, contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def _bind(wanted: int) -> list[socket.socket]:
    for _ in range(1 if wanted else _TRIES_FOR_A_FREE_PORT):
        try:
            return _bind_both(wanted)
        except OSError as error:
            number = error.errno or errno.EIO
    if not wanted:
        raise StockadeError(f"No port of the host's loopback can be had: {os.strerror(number)}.")
    why = "another program has it" if number == errno.EADDRINUSE else os.strerror(number).lower()
    raise InvalidArgument(f"The host's port {wanted} cannot be used: {why}. Choose another, or 0 for any free one.")


def _bind_both(port: int) -> list[socket.socket]:
    """A client may take `localhost` to mean either address, and must not find another program there."""
    listeners = [socket.create_server((_LOOPBACK[0], port), backlog=_BACKLOG)]
    try:
        address = _LOOPBACK[1], listeners[0].getsockname()[1]
        listeners.append(socket.create_server(address, family=socket.AF_INET6, backlog=_BACKLOG))
    except OSError as error:
        if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.EPROTONOSUPPORT):  # no IPv6 here
            listeners[0].close()
            raise
    for listener in listeners:
        listener.setblocking(False)
    return listeners
