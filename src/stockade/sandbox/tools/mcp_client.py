"""Speaks MCP to one server, through the official SDK. A connection that ends is replaced at the next request."""

import asyncio
import base64
import contextlib
import json
import os
from collections.abc import AsyncIterator
from typing import Any

import anyio
import httpx2
from mcp import Client, ClientSession, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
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
from stockade.sandbox.tools.host_side import http_client
from stockade.sandbox.tools.model import Reply, Tool, ToolFailure, ToolImage, ToolServer, describe, is_image_type

_LEAST_TIME_TO_START = 30
_PROBE_TIMEOUT = 2
_TIME_TO_CLOSE = 3
_MOST_PAGES = 100
_MOST_TOOLS = 2000
_ROOM_FOR_ENVELOPE = 1 << 20
_WHERE_IT_RUNS = "A stdio server runs inside the sandbox: see that `upload`, `mounts` or `packages` bring all it needs."
_TIME_TO_FINISH = 1.0
_STDERR_TAIL = 1500


class _ServerProcess:
    """A stdio server inside the sandbox, as a transport for the SDK. What it prints is hostile."""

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
        self._run.permit.is_background = True
        self._done = runtime.current().spawn(self._run.complete(), runtime.OwnThread())
        self._done.add_done_callback(lambda _: self._to_sdk.close())

    @property
    def has_ended(self) -> bool:
        return self._run.stream.ended or bool(self._problem)

    @property
    def stderr_tail(self) -> str:
        stderr = self._run.stderr
        return stderr.since(max(0, stderr.size - _STDERR_TAIL)).decode(errors="replace")

    async def why_it_ended(self) -> str:
        await asyncio.wait([self._done], timeout=wire.GRACE)
        if self._problem or not self._done.done() or self._done.cancelled():
            return self._problem or "The server stopped."
        if error := self._done.exception():
            return describe(error)
        ending = self._done.result()
        cause = ending.error.value if ending.error else "The process exited with code 0."
        return f"The server stopped. {cause}\n{self.stderr_tail}".strip()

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
                text = message.model_dump_json(by_alias=True, exclude_unset=True)
                await self._run.stream.write(text.encode() + b"\n")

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


class _McpConnection:
    """The SDK's client must be left by the task that entered it, so a task holds it open."""

    client: ClientSession

    def __init__(self, transport: Any, process: _ServerProcess | None) -> None:
        self.process = process
        self.ready = asyncio.Event()
        self.problem = ""
        self._closing = anyio.CancelScope()
        self.task = runtime.current().spawn(self._hold(transport))

    @property
    def is_usable(self) -> bool:
        return not (self.task.done() or self._closing.cancel_called or (self.process and self.process.has_ended))

    def close(self) -> None:
        self._closing.cancel()

    async def explain(self, error: BaseException | None) -> str:
        if self.process and (self.process.has_ended or error is None):
            return await self.process.why_it_ended()
        return self.problem or (describe(error.__cause__ or error) if error else "The connection was closed.")

    async def _hold(self, transport: Any) -> None:
        try:
            with self._closing:
                # Checking results would run the server's own schema, regular expressions and all, on the host.
                async with Client(transport, validate_tool_results=False, cache=None) as client:
                    self.client = client.session
                    self.ready.set()
                    await asyncio.Event().wait()
        except Exception as error:
            self.problem = describe(error)
        finally:
            self._closing.cancel()
            self.ready.set()
            if self.process:
                await self.process.stop()


class McpServer(ToolServer):
    def __init__(self, session: Session, config: ServerConfig) -> None:
        self._session = session
        self._config = config
        self._connection: _McpConnection | None = None
        self._connecting = asyncio.Lock()
        self._check: asyncio.Task[None] | None = None
        self._uploaded_after = -1  # how many rollbacks, since one may take the files back
        self._bad_status = ""  # of the last POST: the SDK does not tell a bad token from any other fault
        self._longest_message = session.policy.max_output + _ROOM_FOR_ENVELOPE

    async def connect(self) -> None:
        async with self._connecting:
            if self._check:
                await asyncio.wait([self._check])
            if not (self._connection and self._connection.is_usable):
                await self.close()  # a server may hold a port or a lock that its successor needs
                self._connection = await self._open()
            connection = self._connection
            timeout = max(self._config.timeout or self._session.policy.timeout, _LEAST_TIME_TO_START)
            try:
                async with asyncio.timeout(timeout):
                    await connection.ready.wait()
            except TimeoutError:
                connection.close()
                said = connection.process.stderr_tail if connection.process else ""
                problem = f"The server did not start speaking MCP within {timeout:g} s.\n{said}".strip()
            else:
                if connection.is_usable:
                    return
                problem = await connection.explain(ToolFailure("The server hung up."))
            raise ToolFailure(f"{problem}\n{_WHERE_IT_RUNS}" if connection.process else problem + self._bad_status)

    async def tools(self) -> list[Tool]:
        found: list[Tool] = []
        size, page = 0, None
        async with self._client() as client:
            for _ in range(_MOST_PAGES):
                listing = await client.list_tools(params=page)
                found += [Tool(each.name, each.description or "", each.input_schema) for each in listing.tools]
                size += len(listing.model_dump_json())
                if len(found) > _MOST_TOOLS or size > self._longest_message:
                    break
                if not listing.next_cursor:
                    return found
                page = types.PaginatedRequestParams(cursor=listing.next_cursor)
        raise ToolFailure(f"The server's list of tools is over {_MOST_TOOLS} tools, {_MOST_PAGES} pages or max_output.")

    async def call(self, tool: str, params: dict[str, Any]) -> Reply:
        # The session, not the client above it, which sends some calls a second time.
        async with self._client() as client:
            return _reply(await client.call_tool(tool, params))

    def missed_deadline(self) -> None:
        if self._connection and not (self._check and not self._check.done()):
            self._check = runtime.current().spawn(self._drop_if_stuck(self._connection))

    async def close(self) -> None:
        if self._connection:
            self._connection.close()
            await asyncio.wait([self._connection.task], timeout=_TIME_TO_CLOSE)

    @contextlib.asynccontextmanager
    async def _client(self) -> AsyncIterator[ClientSession]:
        connection = self._connection
        assert connection
        try:
            yield connection.client
        except (ConnectionClosedError, SessionNotFoundError) as error:
            connection.close()
            raise ToolFailure(await connection.explain(error)) from None
        except MCPError as error:
            raise ToolFailure(error.message + self._bad_status) from None

    async def _drop_if_stuck(self, connection: _McpConnection) -> None:
        """One that only has a slow tool keeps its state. One that is stuck would fail every later call too."""
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT):
                await connection.client.list_tools()
        except Exception:
            connection.close()

    async def _open(self) -> _McpConnection:
        config = self._config
        if config.kind == "sse":
            quiet = self._session.policy.max_lifetime
            transport = sse_client(config.url, config.headers, 30, quiet, max_sse_event_size=self._longest_message)
            return _McpConnection(transport, None)
        if config.kind == "http":
            return _McpConnection(self._streamable_http(), None)
        if self._uploaded_after != (rollbacks := self._session.rollbacks):
            for path in config.upload:
                await Files(self._session).upload(path, os.path.join(config.cwd or "", os.path.basename(path)))
            self._uploaded_after = rollbacks
        process = _ServerProcess(self._longest_message)
        await process.start(self._session, config)
        return _McpConnection(process.streams(), process)

    @contextlib.asynccontextmanager
    async def _streamable_http(self) -> AsyncIterator[Any]:
        async def note_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                self._bad_status = f" (HTTP {response.status_code})" if response.is_error else ""

        async with await http_client(self._config) as http:
            http.event_hooks["response"].append(note_status)
            async with streamable_http_client(
                self._config.url,
                http_client=http,
                max_sse_event_size=self._longest_message,
                keep_open_on_network_error=True,
            ) as streams:
                yield streams


def _reply(result: types.CallToolResult) -> Reply:
    texts, images = [], []
    for block in result.content:
        part = block.resource if isinstance(block, types.EmbeddedResource) else block
        kind = getattr(part, "mime_type", None) or "unknown type"
        if isinstance(part, types.TextContent | types.TextResourceContents):
            texts.append(part.text)
        elif isinstance(part, types.ResourceLink):
            texts.append(f"[link: {part.uri}]")
        elif is_image_type(kind):
            try:
                images.append(ToolImage(base64.b64decode(getattr(part, "data", "") or getattr(part, "blob", "")), kind))
            except ValueError:
                texts.append("[an image that could not be decoded]")
        else:
            texts.append(f"[binary content: {kind[:100]}]")
    if not texts and not images and result.structured_content is not None:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return Reply("\n".join(texts), images, result.structured_content, result.is_error)
