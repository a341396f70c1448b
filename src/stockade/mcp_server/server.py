"""The MCP handlers."""

import asyncio
from collections.abc import Callable
from typing import Any

import mcp.types as types
from mcp.server import Server, ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from stockade import __version__
from stockade.agents import replies
from stockade.agents.replies import Reply
from stockade.agents.toolbox import define
from stockade.agents.tools import Tool
from stockade.mcp_server import approval
from stockade.mcp_server.calls import Call, Question
from stockade.mcp_server.clients import Busy, Client, Clients
from stockade.policy import Policy, values

Context = ServerRequestContext[Any, Any]
Outcome = types.CallToolResult | types.InputRequiredResult

_INSTRUCTIONS = (
    "These tools share one sandbox, which is yours alone and is destroyed when you disconnect. "
    "Its policy is stated in the tools' descriptions; the operator set it, and no call can change it."
)
_ANSWER = "approval"
_STALE = "[refused] It did not run. That question has expired, was answered, or was about another call. Call again."


def make_server(clients: Clients, session_id: Callable[[Context], str]) -> Server[Any]:
    offer = clients.offer
    listed = {tool.name: _listed(tool, offer.policy) for tool in offer.tools}

    async def list_tools(context: Context, params: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(listed.values()))

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> Outcome:
        if params.name not in listed:
            message = f"There is no tool {values.shown(params.name)}. Choose from: {', '.join(listed)}."
            raise MCPError(code=types.INVALID_PARAMS, message=message)
        client = clients.of(session_id(context), _name_of_client(context))
        if params.request_state is None:
            try:
                call = client.begin(params.name, params.arguments)
            except Busy as busy:
                return _result(replies.of_error(busy))
        elif parked := client.take_up(params.request_state, params.name, params.arguments):
            call, question = parked
            question.settle(approval.as_decision((params.input_responses or {}).get(_ANSWER), client.name))
        else:
            return _result(Reply(_STALE, is_error=True))
        try:
            return await attend(context, client, call)
        except BaseException:
            call.task.cancel()
            raise

    async def attend(context: Context, client: Client, call: Call) -> Outcome:
        while isinstance(event := await call.next_event(), Question):
            if not approval.can_ask(context.session.client_capabilities):
                event.settle(approval.CANNOT_ASK)
            elif len(event.request.code) > approval.LONGEST_QUESTION:
                event.settle(approval.TOO_LONG)
            elif context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                # There a server sends no requests: the client calls again, with the answer.
                request = approval.as_request(offer.word_question(event.request))
                ticket = client.park(call, event)
                return types.InputRequiredResult(input_requests={_ANSWER: request}, request_state=ticket)
            else:
                await _elicit(context, event, offer.word_question(event.request), client.name)
        return _result(event)

    return Server(
        "stockade", version=__version__, instructions=_INSTRUCTIONS, on_list_tools=list_tools, on_call_tool=call_tool
    )


async def _elicit(context: Context, question: Question, text: str, client_name: str) -> None:
    asking = asyncio.create_task(context.session.elicit_form(text, approval.FORM, context.request_id))
    try:
        either: list[asyncio.Future[Any]] = [asking, question.answer]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if asking.done():
            question.settle(approval.as_decision(asking.exception() or asking.result(), client_name))
    finally:
        asking.cancel()


def _name_of_client(context: Context) -> str:
    params = context.session.client_params
    name = params.client_info.name[:100] if params else ""
    return "".join(filter(str.isprintable, name)).strip() or "an MCP client"


def _listed(tool: Tool, policy: Policy) -> types.Tool:
    definition = define(tool, policy)
    hints = types.ToolAnnotations(
        read_only_hint=tool.is_read_only, open_world_hint=bool(policy.allowed_domains) and not tool.is_read_only
    )
    return types.Tool(
        name=tool.name, description=definition.description, input_schema=definition.schema, annotations=hints
    )


def _result(reply: Reply) -> types.CallToolResult:
    images = [types.ImageContent(data=figure.base64, mime_type=figure.mime_type) for figure in reply.figures]
    # Some hosts pass a result on to their model's API just as it is.
    return types.CallToolResult(content=[types.TextContent(text=reply.text), *images], is_error=reply.is_plain_error)
