"""Tool servers that do not speak MCP, and run outside the sandbox: the caller's functions, and plain HTTP APIs."""

import asyncio
import functools
import inspect
import json
import typing
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlsplit

import httpx2
import pydantic
from pydantic_core import to_jsonable_python

from stockade import runtime
from stockade.sandbox.tools.config import ServerConfig, function_name
from stockade.sandbox.tools.model import Reply, Tool, ToolFailure, ToolImage, ToolServer, describe, is_image_type

_NOT_BY_NAME = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class _Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        described: Any = getattr(function, "func", function)
        described = described if inspect.isroutine(described) else described.__call__
        hints = typing.get_type_hints(described, include_extras=True)
        # What functools.partial has bound, such as a token, is not the model's to see or to choose.
        bound = getattr(function, "keywords", {})
        every = inspect.signature(function).parameters.values()
        self._parameters = [each for each in every if each.kind not in _NOT_BY_NAME and each.name not in bound]
        # Under aliases, since pydantic keeps names such as `json` and `_x` for itself.
        fields: dict[str, Any] = {
            f"p{number}": (
                typing.Annotated[hints.get(each.name, Any), pydantic.Field(alias=each.name)],
                ... if each.default is each.empty else each.default,
            )
            for number, each in enumerate(self._parameters)
        }
        name = function_name(function)
        self._model = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        self.tool = Tool(name, inspect.getdoc(described) or "", self._model.model_json_schema())

    def bind(self, params: dict[str, Any]) -> Callable[[], Any]:
        try:
            checked = self._model.model_validate_json(json.dumps(params))
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
            raise ToolFailure(f"Bad params. {'; '.join(problems)}.") from None
        given = [(each, value) for each, (_, value) in zip(self._parameters, checked, strict=True)]
        by_place = [value for each, value in given if each.kind == each.POSITIONAL_ONLY]
        by_name = {each.name: value for each, value in given if each.kind != each.POSITIONAL_ONLY}
        return lambda: self._function(*by_place, **by_name)


class FunctionServer(ToolServer):
    """They run on the host, unconfined, with arguments checked against their types."""

    def __init__(self, config: ServerConfig) -> None:
        self._given = config.functions
        self._functions: dict[str, _Function] = {}

    async def tools(self) -> list[Tool]:
        for function in self._given[len(self._functions) :]:
            try:
                self._functions[function_name(function)] = _Function(function)
            except Exception as error:
                cause = describe(error).partition("\n")[0]
                raise ToolFailure(f"{function_name(function)}'s signature has no JSON schema: {cause}") from None
        return [each.tool for each in self._functions.values()]

    async def call(self, tool: str, params: dict[str, Any]) -> Reply:
        try:
            value = await runtime.call_apart(self._functions[tool].bind(params))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ToolFailure("The function was cancelled.") from None  # by something of its own, not by our caller
        if isinstance(value, ToolImage):
            return Reply("", [value])
        if value is None or isinstance(value, str):
            return Reply(value or "")
        plain = to_jsonable_python(value, fallback=str, bytes_mode="base64")
        return Reply(json.dumps(plain, ensure_ascii=False), structured=plain)


async def http_client(config: ServerConfig) -> httpx2.AsyncClient:
    """It follows no redirect, which could take the token elsewhere, and leaves deadlines to its caller."""
    make = functools.partial(httpx2.AsyncClient, headers=config.headers, timeout=httpx2.Timeout(None, connect=30))
    return await runtime.in_thread(make)  # loading the certificates takes a while


class ApiServer(ToolServer):
    """`GET url/list_tools` and `POST url/<tool>`."""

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
