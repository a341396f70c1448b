"""An MCP server's process inside the sandbox, as a transport for the SDK. What it prints is hostile."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

import anyio
from mcp import types
from mcp.shared.message import SessionMessage

from stockade import runtime
from stockade.errors import StockadeError
from stockade.protocol import wire
from stockade.results import Execution
from stockade.sandbox.commands import command_request
from stockade.sandbox.files import Files
from stockade.sandbox.run import Io, Run
from stockade.sandbox.session import Session
from stockade.sandbox.tools.config import ServerConfig
from stockade.sandbox.tools.model import describe

_TIME_TO_FINISH = 1.0
_LAST_WORDS = 1500


async def upload_files(session: Session, config: ServerConfig) -> None:
    for path in config.upload:
        await Files(session).upload(path, os.path.join(config.cwd or "", os.path.basename(path)))


class ServerProcess:
    _run: Run
    _done: asyncio.Task[Execution]

    def __init__(self, longest_message: int) -> None:
        self._longest = longest_message
        self._line = bytearray()
        self._problem = ""
        self._writing = asyncio.Lock()
        self._to_sdk, self._incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()

    async def start(self, session: Session, config: ServerConfig) -> None:
        """The command passes the gate like any other. Each request is admitted as a tool call before it is written."""
        request = command_request(config.command, config.cwd, config.env, timeout=None, has_stdin=True)
        self._run = await session.launch(request, Io(self._on_output, binary=True))
        self._done = runtime.current().spawn(self._run.complete(), runtime.OwnThread())
        self._done.add_done_callback(lambda _: self._to_sdk.close())

    @property
    def has_ended(self) -> bool:
        return self._run.stream.ended or bool(self._problem)

    @property
    def last_words(self) -> str:
        stderr = self._run.stderr
        return stderr.since(max(0, stderr.size - _LAST_WORDS)).decode(errors="replace")

    async def why_it_ended(self) -> str:
        await asyncio.wait([self._done], timeout=wire.GRACE)
        if self._problem or not self._done.done() or self._done.cancelled():
            return self._problem or "The server stopped."
        if error := self._done.exception():
            return describe(error)
        ending = self._done.result()
        cause = ending.error.value if ending.error else "The process exited with code 0."
        return f"The server stopped. {cause}\n{self.last_words}".strip()

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        outgoing, from_sdk = anyio.create_memory_object_stream[SessionMessage]()

        async def forward() -> None:
            async for each in from_sdk:
                await self._write(each.message)

        with self._incoming, outgoing, from_sdk:
            forwarding = asyncio.create_task(forward())
            try:
                yield self._incoming, outgoing
            finally:
                forwarding.cancel()

    async def stop(self) -> None:
        """The end of its input asks a server to finish."""
        self._incoming.close()
        self._run.stream.send(wire.EOF)
        await asyncio.wait([self._done], timeout=_TIME_TO_FINISH)
        self._done.cancel()
        await asyncio.wait([self._done])

    async def _write(self, message: Any) -> None:
        async with self._writing:
            with contextlib.suppress(StockadeError):
                await self._run.stream.write(
                    message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"
                )

    async def _on_output(self, data: bytes) -> None:
        *finished, rest = data.split(b"\n")
        for piece in finished:
            if self._extend(piece) and self._line.lstrip().startswith(b"{"):  # servers print other things by mistake
                await self._receive(bytes(self._line))
            self._line.clear()
        self._extend(rest)

    def _extend(self, piece: bytes) -> bool:
        if len(self._line) + len(piece) > self._longest and not self._problem:
            self._problem = "The server sent a message over the policy's `max_output`, so it was stopped."
            self._done.cancel()
        if not self._problem:
            self._line += piece
        return not self._problem

    async def _receive(self, line: bytes) -> None:
        """Only answers go on to the SDK, which would start a task for each request or notification in a flood."""
        await asyncio.sleep(0)
        try:
            message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
        except ValueError:
            return
        if isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
            with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                await self._to_sdk.send(SessionMessage(message))
        elif isinstance(message, types.JSONRPCRequest) and message.method == "ping":
            await self._write(types.JSONRPCResponse(jsonrpc="2.0", id=message.id, result={}))
        elif isinstance(message, types.JSONRPCRequest):
            error = types.ErrorData(
                code=types.METHOD_NOT_FOUND, message="The host offers nothing to a sandboxed server"
            )
            await self._write(types.JSONRPCError(jsonrpc="2.0", id=message.id, error=error))
