"""Joins an `exec` to a plain socket. Each WebSocket message starts with the number of its stream."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

import aiohttp

from stockade import runtime
from stockade.backends.kubernetes.api import PROTOCOLS
from stockade.backends.shared import streams

_STDIN, _STDOUT, _STATUS, _CLOSE = b"\x00", b"\x01", b"\x03", b"\xff"
_CHUNK = 1 << 16
_MOST_SAID = 2000


class Tunnel:
    """The socket does not see the far end close until `finish`, which leaves time to learn the cause."""

    def __init__(self, websocket: aiohttp.ClientWebSocketResponse, on_end: Callable[[], object]) -> None:
        self.stream, self._near = streams.pair()
        self.said = b""  # the tail of stderr and of the runtime's own report
        self._websocket = websocket
        self._on_end = on_end
        self._has_exited = False
        self._sending = runtime.current().spawn(self._send())
        self._receiving = runtime.current().spawn(self._receive())

    def finish(self) -> None:
        with contextlib.suppress(OSError):
            self._near.shutdown(socket.SHUT_RDWR)

    async def hang_up(self, timeout: float) -> bool:
        """Closes the far end's stdin, and says whether that made it exit."""
        self.finish()
        if self._websocket.protocol == PROTOCOLS[0]:
            await asyncio.wait([self._receiving], timeout=timeout)
        return self._has_exited

    async def close(self) -> None:
        for task in (self._sending, self._receiving):
            task.cancel()
        await asyncio.wait([self._sending, self._receiving])
        self._near.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._websocket.close()

    async def _send(self) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            while data := await loop.sock_recv(self._near, _CHUNK):
                await self._websocket.send_bytes(_STDIN + data)
        if self._websocket.protocol == PROTOCOLS[0]:  # the older one cannot close a single stream
            with contextlib.suppress(OSError):
                await self._websocket.send_bytes(_CLOSE + _STDIN)

    async def _receive(self) -> None:
        loop = asyncio.get_running_loop()
        async for message in self._websocket:
            if message.type != aiohttp.WSMsgType.BINARY:
                break
            number, data = message.data[:1], message.data[1:]
            if number == _STDOUT:
                with contextlib.suppress(OSError):
                    await loop.sock_sendall(self._near, data)
            else:
                self._has_exited |= number == _STATUS and b"NonZeroExitCode" in data
                self.said = (self.said + data)[-_MOST_SAID:]
        self._on_end()
