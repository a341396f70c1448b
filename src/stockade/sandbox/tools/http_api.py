"""A plain HTTP API as a tool server: `GET url/list_tools` and `POST url/<tool>`."""

import functools
import json
from typing import Any
from urllib.parse import quote, urlsplit

import httpx2

from stockade import runtime
from stockade.sandbox.tools.config import ServerConfig
from stockade.sandbox.tools.model import Reply, Server, Tool, ToolFailure, ToolImage, is_image_type


async def http_client(config: ServerConfig) -> httpx2.AsyncClient:
    """It follows no redirect, which could take the token elsewhere, and leaves deadlines to its caller."""
    make = functools.partial(httpx2.AsyncClient, headers=config.headers, timeout=httpx2.Timeout(None, connect=30))
    return await runtime.in_thread(make)  # loading the certificates takes a while


class ApiServer(Server):
    _http: httpx2.AsyncClient | None = None

    def __init__(self, config: ServerConfig, longest_reply: int) -> None:
        self._config = config
        self._longest = longest_reply

    async def connect(self) -> None:
        if self._http is None:
            made = await http_client(self._config)
            self._http = self._http or made

    async def tools(self) -> list[Tool]:
        response, body = await self._request("GET", "list_tools")
        if not response.is_success:
            raise ToolFailure(_failure(response, body))
        try:
            listed = json.loads(body)
            return [_tool(each) for each in (listed["tools"] if isinstance(listed, dict) else listed)]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ToolFailure("list_tools must give a JSON list of tools, each with a name and parameters.") from None

    async def call(self, tool: str, params: dict[str, Any]) -> Reply:
        response, body = await self._request("POST", tool, params)
        kind = response.headers.get("content-type", "").partition(";")[0].strip()
        if not response.is_success:
            return Reply(_failure(response, body), is_error=True)
        if is_image_type(kind):
            return Reply("", [ToolImage(body, kind)])
        return Reply(body.decode(response.encoding or "utf-8", "replace"))

    async def close(self) -> None:
        if self._http:
            await self._http.aclose()

    async def _request(self, method: str, name: str, params: object = None) -> tuple[httpx2.Response, bytes]:
        assert self._http
        base = urlsplit(self._config.url)
        url = base._replace(path=f"{base.path.rstrip('/')}/{quote(name, safe='')}").geturl()
        body = bytearray()
        async with self._http.stream(method, url, json=params) as response:
            async for piece in response.aiter_bytes():
                body += piece
                if len(body) > self._longest:
                    raise ToolFailure("The reply is over the policy's `max_output`.")
        return response, bytes(body)


def _tool(entry: Any) -> Tool:
    """Takes MCP's shape, OpenAI's and Anthropic's."""
    entry = entry.get("function", entry)
    schema = entry.get("parameters") or entry.get("inputSchema") or entry.get("input_schema") or {}
    if not isinstance(entry["name"], str) or not entry["name"].strip(".") or not isinstance(schema, dict):
        raise ValueError
    return Tool(entry["name"], str(entry.get("description") or ""), schema)


def _failure(response: httpx2.Response, body: bytes) -> str:
    return f"HTTP {response.status_code}: {body.decode(errors='replace')}".removesuffix(": ")
