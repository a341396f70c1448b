"""The functions and tools that a caller has opened to one sandbox."""

import contextlib
import json
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from stockade.errors import InvalidArgument
from stockade.sandbox import arguments
from stockade.sandbox.functions.signatures import HostFunction
from stockade.sandbox.tools.model import ActionResult, Context, Request, ToolFailure
from stockade.sandbox.tools.servers import ToolServers


class Offer:
    """Only the public object holds it. A function may refer to the sandbox, which could then never be collected."""

    def __init__(self, functions: object, context: object, tools: ToolServers) -> None:
        functions = () if functions is None else functions
        if not isinstance(functions, Sequence) or not all(map(callable, functions)):
            arguments.refuse("functions", "a list of functions", functions)
        if not isinstance(context, Context | None):
            arguments.refuse("guest_tools", "a stockade.Context", context)
        if context and not tools.servers_for(Context()):
            raise InvalidArgument("guest_tools opens tools of `mcp_config`, which names no server. Pass that too.")
        self._context, self._tools = context or Context(allowed_tools=()), tools
        self.servers = tools.servers_for(self._context)
        listed = [HostFunction(each) for each in functions]
        names = Counter([*(each.name for each in listed), *["tools"] * bool(self.servers)])
        if twice := [name for name, count in names.items() if count > 1]:
            raise InvalidArgument(f"functions: a cell would have two things named {twice[0]}. Rename one.")
        self.functions = {each.name: each for each in listed}
        # So that a restored kernel, whose sandbox opens other tools, forgets those that it knew.
        rules = zlib.crc32(ascii((self._context.allowed_tools, self._context.blocked_tools)).encode())
        self.listing = json.dumps([[each.listing() for each in listed], self.servers, rules])

    async def list_tools(self, server: str) -> list[Any]:
        return list(await self._tools.open_tools(server, self._context))

    async def call_tool(self, server: str, tool: str, params: dict[str, Any]) -> Any:
        result = await self._tools.call_for_guest(Request(server, tool, params), self._context)
        if not result.success:
            raise ToolFailure(result.error)
        if result.metadata.get("truncated"):
            raise ToolFailure("The tool's answer is over the policy's `max_output`. Ask it for less.")
        return _value_of(result)


def _value_of(result: ActionResult) -> Any:
    value = result.metadata.get("structured_content", result.content)
    # MCP's structured content is an object, so its SDKs wrap any other value, and give that alone as text.
    if isinstance(value, dict) and list(value) == ["result"]:
        with contextlib.suppress(ValueError, RecursionError):
            if json.loads(result.content) == value:
                return value
        value = value["result"]
    images = [{"data": each.data, "mime_type": each.mime_type} for each in result.images]
    return {"content": value, "images": images} if images else value
