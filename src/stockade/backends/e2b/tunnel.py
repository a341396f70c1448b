"""Carries the channel over a command in the hosted sandbox.

The SDK sends input as bytes, but decodes output as text. So what the guest says comes in base64, a line at a time.
"""

import asyncio
import base64
import contextlib
import socket
from collections.abc import Callable
from typing import Any

import e2b

from stockade import runtime
from stockade.backends.shared import streams

# Whatever a login shell prints comes before this line.
GREETING = "stockade courier"

_MOST_PER_REQUEST = 256 << 10
_LONGEST_LINE = 1 << 20
_KEPT_OF_STDERR = 2000


class Tunnel:
    def __init__(self, on_end: Callable[[BaseException | None], None]) -> None:
        """`on_end` hears why the command or the way to it ended, before the stream closes."""
        self.stream, self._near = streams.pair()
        self.stderr = ""
        self._on_end = on_end
        self._unfinished = ""
        self._was_greeted = False
        self._carrying: asyncio.Task[None] | None = None

    async def open(self, sandbox: e2b.AsyncSandbox, command: str) -> None:
        handle = await sandbox.commands.run(
            command,
            background=True,
            user="user",
            stdin=True,
            timeout=0,
            on_stdout=self._deliver,
            on_stderr=self._keep,
            retain_output=False,
        )
        self._carrying = runtime.current().spawn(self._carry(handle))
        await asyncio.sleep(0)  # a task that is cancelled before it has begun would not clean up

    async def close(self) -> None:
        if self._carrying:
            self._carrying.cancel()
            await asyncio.wait([self._carrying])
        self._near.close()

    async def _carry(self, handle: "e2b.AsyncCommandHandle[Any]") -> None:
        sending, receiving = asyncio.create_task(self._send(handle)), asyncio.create_task(handle.wait())
        try:
            await asyncio.wait([sending, receiving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done() and sending.exception():  # the command's own end, if it comes, says more
                await asyncio.wait([receiving], timeout=2)
            self._on_end((receiving if receiving.done() else sending).exception())
        finally:
            with contextlib.suppress(OSError):
                self._near.shutdown(socket.SHUT_RDWR)
            sending.cancel()
            await handle.disconnect()
            await asyncio.gather(sending, receiving, return_exceptions=True)

    async def _send(self, handle: "e2b.AsyncCommandHandle[Any]") -> None:
        """One request at a time, which keeps the order. None is repeated, since it may have arrived."""
        while data := await asyncio.get_running_loop().sock_recv(self._near, _MOST_PER_REQUEST):
            await handle.send_stdin(data)

    async def _deliver(self, text: str) -> None:
        """The SDK reads no more until this returns, and ends the command's stream if it raises."""
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        if len(self._unfinished) > _LONGEST_LINE:
            raise ValueError("it sent a line that is too long")
        for line in lines:
            if self._was_greeted:
                await asyncio.get_running_loop().sock_sendall(self._near, base64.b64decode(line, validate=True))
            else:
                self._was_greeted = line.endswith(GREETING)

    def _keep(self, text: str) -> None:
        self.stderr = (self.stderr + text)[-_KEPT_OF_STDERR:]
