"""One sandbox's tool servers. Each starts on demand, each request passes the gate, and its answer is recorded."""

import asyncio
import copy
import functools
import importlib
import json
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from stockade import runtime
from stockade.errors import StockadeError, require_extra
from stockade.gate.actions import Action
from stockade.gate.gate import Permit
from stockade.policy import values
from stockade.results import Denial
from stockade.sandbox import arguments
from stockade.sandbox.lifecycle import TOOL_HISTORY
from stockade.sandbox.session import Session
from stockade.sandbox.tools.config import Secrets, ServerConfig
from stockade.sandbox.tools.model import (
    SEPARATOR,
    ActionResult,
    Context,
    Reply,
    Request,
    Tool,
    ToolFailure,
    ToolServer,
    describe,
    prefix_of,
    public_name,
)

T = TypeVar("T")

_KEPT_CALLS = 100
_KEPT_TEXT = 2000
_NO_CONTEXT = Context()
_DENIALS_TOLD = 5


class ToolServers:
    def __init__(
        self, session: Session, configs: Mapping[str, ServerConfig], logger: Callable[[], logging.Logger]
    ) -> None:
        if configs:
            require_extra("mcp_types", "mcp")  # only the SDK's second major version brings it
        self._session = session
        self._configs = configs
        self._logger = logger
        self._secrets = Secrets(secret for config in configs.values() for secret in config.secrets)
        self._tools: dict[str, list[Tool]] = {}
        self._connected: dict[str, ToolServer] = {}
        # Out of the session's reach: a function may refer to the sandbox, which could then never be collected.
        self._functions: dict[str, ToolServer] = {}
        if configs:
            session.dependants.append(functools.partial(_close_all, self._connected))

    async def list_tools(self, context: Context | None = None) -> list[dict[str, Any]]:
        """OpenAI-style function schemas, named `<server>__<tool>`. A server that fails is left out, with a warning."""
        context = _checked(context)
        await self._session.gate()
        servers = [server for server in self._configs if not context.blocks([server])]
        listings = await asyncio.gather(*map(self._list_or_warn, servers))
        return [
            _schema(server, tool)
            for server, tools in zip(servers, listings, strict=True)
            for tool in tools
            if not self._rule_against(server, tool.name, context)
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
        self._tools = {}
        await _close_all(self._connected)

    def servers_for(self, context: Context) -> list[str]:
        """Those that may have a tool which the context allows. None is started to find out."""

        def may_allow(server: str, pattern: str) -> bool:
            named = {each for each in self._configs if pattern == each or pattern.startswith(each + SEPARATOR)}
            return not named or server in named

        allowed = ("*",) if context.allowed_tools is None else context.allowed_tools
        return [
            each for each in self._configs if not context.blocks([each]) and any(may_allow(each, p) for p in allowed)
        ]

    async def open_tools(self, server: str, context: Context) -> list[Tool]:
        tools = self._tools.get(server) or await self._list(server)
        return [tool for tool in tools if not self._rule_against(server, tool.name, context)]

    async def call_for_guest(self, request: Request, context: Context) -> ActionResult:
        ids = {name: value for name in ("session_id", "task_id") if (value := getattr(context, name))}
        return await self._call(request, context, ids, is_guests=True)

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
            async with await self._admit(action) as permit:
                tools = self._tools[server] = await self._ask(server, permit, self._tools_of)
                permit.result = {"results": ", ".join(tool.name for tool in tools)[:_KEPT_TEXT]}
        except StockadeError as error:
            self._remember({**entry, "success": False, "response": str(error)})
            raise
        self._remember({**entry, "success": True, "response": permit.result["results"]})
        return tools

    async def _tools_of(self, server: ToolServer) -> list[Tool]:
        """One to a name, since the model APIs refuse a whole request in which two share one."""
        tools: dict[str, Tool] = {}
        for name, description, schema in await server.tools():
            tools.setdefault(name, Tool(name, self._secrets.masked(description), self._secrets.masked_json(schema)))
        return list(tools.values())

    async def _call(
        self, request: Request, context: Context, ids: dict[str, str], is_guests: bool = False
    ) -> ActionResult:
        began, server, name, params = time.monotonic(), request.server, request.tool, None
        metadata: dict[str, Any] = dict(ids)
        try:
            params = await self._params_of(request)
            server, tool = await self._find(request, context)
            name, declared = tool.name, tool.schema.get("properties")
            params |= {key: value for key, value in ids.items() if isinstance(declared, dict) and key in declared}
            action = _action(server, name, params, ids, self._rule_against(server, name, context))
            action.is_guests = is_guests
            async with await self._admit(action) as permit:
                metadata["id"] = permit.id
                reply = await self._ask(server, permit, lambda each: each.call(name, params))
                reply = self._cleaned(reply, self._refused_lines(server, permit), metadata)
                outcome = "error" if reply.is_error else "ok"
                permit.result = {"outcome": outcome, "results": reply.text, "images": len(reply.images)}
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

    async def _ask(self, name: str, permit: Permit, request: Callable[[ToolServer], Awaitable[T]]) -> T:
        config = self._configs[name]
        kept = self._functions if config.kind == "function_tool" else self._connected
        limit = config.timeout or self._session.policy.timeout
        deadline = asyncio.timeout(None)
        server = None
        try:
            server = kept.get(name) or kept.setdefault(name, await self._make(config))
            await server.connect()
            await self._session.gate()  # nothing is sent in the name of a sandbox that has ended
            if kept.get(name) is not server:
                raise ToolFailure("The servers were closed.")
            async with deadline:
                deadline.reschedule(asyncio.get_running_loop().time() + limit)
                return await request(server)
        except Exception as error:
            if server and deadline.expired():
                server.missed_deadline()
                problem = f"{name} did not answer within its time limit of {limit:g} s."
            else:
                await self._session.gate()  # if the sandbox has ended, that is the cause
                problem = describe(error)
            raise ToolFailure(self._secrets.masked(problem + self._refused_lines(name, permit))) from None
        finally:
            if server and kept.get(name) is not server:  # it may have connected since it was closed
                runtime.current().spawn(server.close())

    def _refused_lines(self, name: str, permit: Permit) -> str:
        """Lines about the connections that were refused meanwhile, which a server may not report."""
        denials = permit.denials if self._configs[name].kind == "stdio" else []
        return "".join(f"\n[refused] {denial}" for denial in denials[:_DENIALS_TOLD])

    async def _make(self, config: ServerConfig) -> ToolServer:
        # The SDK takes about a second to import, which no other sandbox should wait for.
        await runtime.in_thread(lambda: importlib.import_module("stockade.sandbox.tools.mcp_client"))
        from stockade.sandbox.tools import host_side, mcp_client

        await self._session.gate()  # if the sandbox has ended, nobody would close it
        if config.kind == "function_tool":
            return host_side.FunctionServer(config)
        if config.kind == "api":
            return host_side.ApiServer(config, self._session.policy.max_output)
        return mcp_client.McpServer(self._session, config)

    async def _params_of(self, request: Request) -> dict[str, Any]:
        try:
            return request.checked_params()
        except ToolFailure as failure:
            raise await self._refusal(request.name, str(failure)) from None

    async def _find(self, request: Request, context: Context) -> tuple[str, Tool]:
        """A server that has not listed a tool is never sent a call of it."""
        whole = request.name
        among_servers = [request.server] if request.tool and request.server in self._configs else self._configs
        starts = {start: each for each in among_servers for start in (each + SEPARATOR, prefix_of(each))}
        start = max((each for each in starts if whole.startswith(each)), key=len, default=None)
        if start is None:
            problem = f"There is no tool {whole!r}. tool_name is one of {list(self._configs)}, action_name its tool."
            raise await self._refusal(whole, problem)
        server, wanted = starts[start], whole.removeprefix(start)
        if context.blocks([server]):  # so it is not even started
            return server, Tool(wanted, "", {})

        def among(tools: Sequence[Tool]) -> Tool | None:
            exact = (tool for tool in tools if tool.name == wanted)
            return next(exact, None) or next((t for t in tools if public_name(server, t.name) == whole), None)

        tool = among(self._tools.get(server, ())) or among(await self._list(server))
        if tool is None:
            offered = [each.name for each in self._tools.get(server, ())]
            offered = [each for each in offered if not self._rule_against(server, each, context)]
            raise await self._refusal(whole, f"{server} has no tool {wanted!r}. It has {values.shown(offered)}.")
        return server, tool

    def _rule_against(self, server: str, tool: str, context: Context) -> str | None:
        names = [public_name(server, tool), f"{server}{SEPARATOR}{tool}", server]
        if context.blocks([*names, tool]):
            return "blocked_tools"
        # A server names its own tools, and must not get one allowed by naming it after another server or its tool.
        is_lookalike = SEPARATOR in tool or tool in self._configs
        return None if context.allows(names if is_lookalike else [*names, tool]) else "allowed_tools"

    async def _admit(self, action: Action) -> Permit:
        (await self._session.gate()).trail.hide({form: form for form in self._secrets.forms})
        return await self._session.admit(action)

    async def _refusal(self, name: str, problem: str) -> StockadeError:
        """Through the gate, so that the attempt is on record."""
        try:
            await self._admit(Action(kind="tool", code=name, violation=Denial("mcp_config", name, problem)))
        except StockadeError as error:
            return error
        raise AssertionError("the gate admitted a violation")

    def _cleaned(self, reply: Reply, refusals: str, metadata: dict[str, Any]) -> Reply:
        text, limit = self._secrets.masked(reply.text + refusals), self._session.policy.max_output
        if len(text) <= limit:
            return reply._replace(text=text, structured=self._secrets.masked_json(reply.structured))
        metadata["truncated"] = True
        text = f"{text[: limit // 2]}\n[... {len(text) - limit:,} characters cut ...]\n{text[-(limit // 2) :]}"
        return reply._replace(text=text, structured=None)

    def _remember(self, entry: dict[str, Any]) -> None:
        bounded = {
            key: self._secrets.masked(value)[:_KEPT_TEXT] if isinstance(value, str) else value
            for key, value in entry.items()
        }
        metadata = self._session.record.metadata
        earlier = metadata.get(TOOL_HISTORY)
        # A new list each time, since the caller may be reading the old one on another thread.
        metadata[TOOL_HISTORY] = [*(earlier if isinstance(earlier, list) else ()), bounded][-_KEPT_CALLS:]


def _checked(context: object) -> Context:
    if not isinstance(context, Context | None):
        arguments.refuse("context", "a stockade.Context", context)
    return context or _NO_CONTEXT


def _schema(server: str, tool: Tool) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **copy.deepcopy(tool.schema)}
    function = {"name": public_name(server, tool.name), "description": tool.description}
    return {"type": "function", "function": {**function, "parameters": parameters}}


def _action(server: str, tool: str, params: dict[str, Any], ids: dict[str, str], rule: str | None) -> Action:
    name = public_name(server, tool)
    code = f"{name} {json.dumps(params, ensure_ascii=False)}"
    action = Action(kind="tool", code=code, details={"server": server, "tool": tool[:300], **ids})
    if rule:
        action.violation = Denial(rule, name, f"The context's `{rule}` rule does not allow {name}.")
    return action


async def _close_all(servers: dict[str, ToolServer]) -> None:
    closing = [server.close() for server in servers.values()]
    servers.clear()
    await asyncio.gather(*closing)
