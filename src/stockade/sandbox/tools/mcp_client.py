"""Speaks MCP to one server, through the official SDK. A connection that ends is replaced at the next request."""

import asyncio
import base64
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

import anyio
import httpx2
from mcp import Client, ClientSession, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from stockade import runtime
from stockade.sandbox.session import Session
from stockade.sandbox.tools import stdio
from stockade.sandbox.tools.config import ServerConfig
from stockade.sandbox.tools.http_api import http_client
from stockade.sandbox.tools.model import Reply, Server, Tool, ToolFailure, ToolImage, describe, is_image_type

_LEAST_TIME_TO_START = 30
_TIME_FOR_SIGN_OF_LIFE = 2
_TIME_TO_CLOSE = 3
_MOST_PAGES = 100
_MOST_TOOLS = 2000
_ROOM_FOR_ENVELOPE = 1 << 20
_WHERE_IT_RUNS = "A stdio server runs inside the sandbox: see that `upload`, `mounts` or `packages` bring all it needs."


class _Connection:
    """The SDK's client must be left by the task that entered it, so a task holds it open."""

    client: ClientSession

    def __init__(self, transport: Any, process: stdio.ServerProcess | None) -> None:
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


class McpServer(Server):
    def __init__(self, session: Session, config: ServerConfig) -> None:
        self._session = session
        self._config = config
        self._connection: _Connection | None = None
        self._connecting = asyncio.Lock()
        self._check: asyncio.Task[None] | None = None
        self._was_uploaded = False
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
                said = connection.process.last_words if connection.process else ""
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

    async def _drop_if_stuck(self, connection: _Connection) -> None:
        """One that only has a slow tool keeps its state. One that is stuck would fail every later call too."""
        try:
            async with asyncio.timeout(_TIME_FOR_SIGN_OF_LIFE):
                await connection.client.list_tools()
        except Exception:
            connection.close()

    async def _open(self) -> _Connection:
        config = self._config
        if config.kind == "sse":
            quiet = self._session.policy.max_lifetime
            transport = sse_client(config.url, config.headers, 30, quiet, max_sse_event_size=self._longest_message)
            return _Connection(transport, None)
        if config.kind == "http":
            return _Connection(self._streamable_http(), None)
        if not self._was_uploaded:
            await stdio.upload_files(self._session, config)
            self._was_uploaded = True
        process = stdio.ServerProcess(self._longest_message)
        await process.start(self._session, config)
        return _Connection(process.streams(), process)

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
