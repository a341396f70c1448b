"""One sandbox's tool servers. Every request to one passes the gate, and its answer is recorded."""

import asyncio
import copy
import importlib
import json
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from stockade import extras, runtime
from stockade.errors import StockadeError
from stockade.findings import Denial
from stockade.gate.actions import Action
from stockade.policy import values
from stockade.sandbox import arguments
from stockade.sandbox.session import TOOL_HISTORY, Session
from stockade.sandbox.tools import naming
from stockade.sandbox.tools.config import ServerConfig
from stockade.sandbox.tools.model import ActionResult, Context, Reply, Server, Tool, ToolFailure, describe
from stockade.sandbox.tools.requests import Request

T = TypeVar("T")

_KEPT_CALLS = 100
_KEPT_TEXT = 2000
_NO_CONTEXT = Context()


class ToolServers:
    def __init__(
        self, session: Session, configs: Mapping[str, ServerConfig], logger: Callable[[], logging.Logger]
    ) -> None:
        if configs:
            extras.require("mcp_types", "mcp")  # only the SDK's second major version brings it
            session.dependants.append(self.close)
        self._session = session
        self._configs = configs
        self._logger = logger
        self._servers: dict[str, Server] = {}
        self._tools: dict[str, list[Tool]] = {}

    async def list_tools(self, context: Context | None = None) -> list[dict[str, Any]]:
        """OpenAI-style function schemas, named `<server>__<tool>`. A server that fails is left out, with a warning."""
        context = _checked(context)
        await self._session.gate()
        listings = await asyncio.gather(*map(self._list_or_warn, self._configs))
        return [
            _schema(server, tool)
            for server, tools in zip(self._configs, listings, strict=True)
            for tool in tools
            if not context.rule_against(_names(server, tool.name))
        ]

    async def call_tool(
        self,
        action_list: Sequence[Any],
        context: Context | None = None,
        session_id: str | None = None,
        task_id: str | None = None,
    ) -> list[ActionResult]:
        """Runs each action, of `tool_name`, `action_name` and `params`, once and in order. A failure is a result."""
        if isinstance(action_list, str | bytes) or not isinstance(action_list, Sequence):
            arguments.refuse("action_list", "a list of actions", action_list)
        context = _checked(context)
        given = Context(session_id, task_id)
        ids = {name: getattr(given, name) or getattr(context, name) for name in ("session_id", "task_id")}
        ids = {name: value for name, value in ids.items() if value}
        return [await self._call(Request.of(action), context, ids) for action in list(action_list)]

    async def close(self) -> None:
        """Stops the servers. While the sandbox lives, the next request starts them again."""
        servers, self._servers, self._tools = self._servers, {}, {}
        await asyncio.gather(*(server.close() for server in servers.values()))

    async def _list_or_warn(self, server: str) -> list[Tool]:
        try:
            return await self._list(server)
        except StockadeError as error:
            await self._session.gate()
            self._logger().warning("The MCP server %r offers no tools: %r", server, str(error)[-_KEPT_TEXT:])
            return []

    async def _list(self, server: str) -> list[Tool]:
        action = Action(kind="control", code=f"list the tools of {server}", details={"server": server})
        entry: dict[str, Any] = {"request": "list_tools", "tool_name": server}
        try:
            async with await self._session.admit(action) as permit:
                tools = self._tools[server] = await self._ask(server, lambda each: each.tools())
                permit.result = {"results": ", ".join(tool.name for tool in tools)[:_KEPT_TEXT]}
        except StockadeError as error:
            self._remember({**entry, "success": False, "response": str(error)})
            raise
        self._remember({**entry, "success": True, "response": permit.result["results"]})
        return tools

    async def _call(self, request: Request, context: Context, ids: dict[str, str]) -> ActionResult:
        began, server, name, params = time.monotonic(), request.server, request.tool, None
        metadata: dict[str, Any] = dict(ids)
        try:
            params = request.checked_params()
            server, tool = await self._find(request, context)
            name, declared = tool.name, tool.schema.get("properties")
            params |= {key: value for key, value in ids.items() if isinstance(declared, dict) and key in declared}
            async with await self._session.admit(_action(server, name, params, context, ids)) as permit:
                metadata["id"] = permit.id
                reply = self._cleaned(await self._ask(server, lambda each: each.call(name, params)), metadata)
                permit.result = _outcome(reply)
        except StockadeError as error:
            reply = Reply(str(error), is_error=True)
        metadata["duration"] = time.monotonic() - began
        called = {"request": "call_tool", "tool_name": server, "action_name": name, "params": json.dumps(params)}
        self._remember({**called, **metadata, "success": not reply.is_error, "response": reply.text})
        if reply.structured is not None:
            metadata["structured_content"] = reply.structured
        error_text = (reply.text or "The tool failed, and did not say why.") if reply.is_error else None
        return ActionResult(
            success=not reply.is_error,
            content=error_text or reply.text,
            error=error_text,
            images=list(reply.images),
            tool_name=server,
            action_name=name,
            metadata=metadata,
        )

    async def _find(self, request: Request, context: Context) -> tuple[str, Tool]:
        """A server that has not listed a tool is never sent a call of it."""
        whole = f"{request.server}{naming.SEPARATOR}{request.tool}" if request.tool else request.server
        starts = {start: each for each in self._configs for start in (each + naming.SEPARATOR, naming.prefix_of(each))}
        start = max((each for each in starts if whole.startswith(each)), key=len, default=None)
        if start is None:
            problem = f"There is no tool {whole!r}. tool_name is one of {list(self._configs)}, action_name its tool."
            raise await self._refusal(whole, problem)
        server, wanted = starts[start], whole.removeprefix(start)

        def among(tools: Sequence[Tool]) -> Tool | None:
            exact = (tool for tool in tools if tool.name == wanted)
            return next(exact, None) or next((t for t in tools if naming.public_name(server, t.name) == whole), None)

        tool = among(self._tools.get(server, ())) or among(await self._list(server))
        if tool is None:
            offered = [each.name for each in self._tools.get(server, ())]
            offered = [each for each in offered if not context.rule_against(_names(server, each))]
            raise await self._refusal(whole, f"{server} has no tool {wanted!r}. It has {values.shown(offered)}.")
        return server, tool

    async def _refusal(self, name: str, problem: str) -> StockadeError:
        """Through the gate, so that the attempt is on record."""
        try:
            await self._session.admit(Action(kind="tool", code=name, violation=Denial("mcp_config", name, problem)))
        except StockadeError as error:
            return error
        raise AssertionError("the gate admitted a violation")

    async def _ask(self, name: str, request: Callable[[Server], Awaitable[T]]) -> T:
        config, trail = self._configs[name], (await self._session.gate()).trail
        trail.hide(dict(zip(config.secrets, config.secrets, strict=True)))
        limit = config.timeout or self._session.policy.timeout
        deadline = asyncio.timeout(None)
        try:
            server = await self._server(name)
            await server.connect()
            async with deadline:
                deadline.reschedule(asyncio.get_running_loop().time() + limit)
                return await request(server)
        except Exception as error:
            if deadline.expired():
                server.missed_deadline()
                raise ToolFailure(f"{name} did not answer within its time limit of {limit:g} s.") from None
            await self._session.gate()  # if the sandbox has ended, that is the cause
            raise ToolFailure(self._without_secrets(describe(error))) from None

    async def _server(self, name: str) -> Server:
        if name not in self._servers:
            # The SDK takes about a second to import, which no other sandbox should wait for.
            kinds = await runtime.in_thread(lambda: importlib.import_module("stockade.sandbox.tools.kinds"))
            self._servers.setdefault(name, kinds.make(self._session, self._configs[name]))
        return self._servers[name]

    def _cleaned(self, reply: Reply, metadata: dict[str, Any]) -> Reply:
        text, limit = self._without_secrets(reply.text), self._session.policy.max_output
        if len(text) > limit:
            text = f"{text[: limit // 2]}\n[... {len(text) - limit:,} characters cut ...]\n{text[-(limit // 2) :]}"
            metadata["truncated"] = True
        return reply._replace(text=text, structured=reply.structured if text == reply.text else None)

    def _without_secrets(self, text: str) -> str:
        """A server or an HTTP library may quote the token that it was given, and this text goes to a model."""
        secrets = {secret for config in self._configs.values() for secret in config.secrets if len(secret) >= 8}
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "[masked]")
        return text

    def _remember(self, entry: dict[str, Any]) -> None:
        bounded = {key: value[:_KEPT_TEXT] if isinstance(value, str) else value for key, value in entry.items()}
        earlier = self._session.metadata.get(TOOL_HISTORY)
        # A new list each time, since the caller may be reading the old one on another thread.
        self._session.metadata[TOOL_HISTORY] = [*(earlier if isinstance(earlier, list) else ()), bounded][-_KEPT_CALLS:]


def _checked(context: object) -> Context:
    if not isinstance(context, Context | None):
        arguments.refuse("context", "a stockade.Context", context)
    return context or _NO_CONTEXT


def _names(server: str, tool: str) -> tuple[str, ...]:
    return naming.public_name(server, tool), f"{server}{naming.SEPARATOR}{tool}", tool, server


def _schema(server: str, tool: Tool) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **copy.deepcopy(tool.schema)}
    function = {"name": naming.public_name(server, tool.name), "description": tool.description}
    return {"type": "function", "function": {**function, "parameters": parameters}}


def _action(server: str, tool: str, params: dict[str, Any], context: Context, ids: dict[str, str]) -> Action:
    name = naming.public_name(server, tool)
    code = f"{name} {json.dumps(params, ensure_ascii=False)}"
    action = Action(kind="tool", code=code, details={"server": server, "tool": tool[:300], **ids})
    if rule := context.rule_against(_names(server, tool)):
        action.violation = Denial(rule, name, f"The context's `{rule}` rule does not allow {name}.")
    return action


def _outcome(reply: Reply) -> dict[str, Any]:
    return {"outcome": "error" if reply.is_error else "ok", "results": reply.text, "images": len(reply.images)}
