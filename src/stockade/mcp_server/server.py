"""The MCP handlers, which put approvals to the client as elicitation, and the stdio transport."""

import asyncio
import base64
import contextlib
import signal
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import mcp.types as types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from stockade import __version__
from stockade.agents import replies
from stockade.agents.change_tools import copied_folders
from stockade.agents.replies import Reply, SharedFile
from stockade.agents.tool import PAGE, Tool
from stockade.agents.toolbox import define
from stockade.gate.approval import POLICY, Decision
from stockade.mcp_server.clients import Busy, Client, Clients, Offer, Question, RunningCall
from stockade.mcp_server.unattended import NO_CONNECTION
from stockade.policy import Policy, values

RequestContext = ServerRequestContext[Any, Any]
Outcome = types.CallToolResult | types.InputRequiredResult

_INSTRUCTIONS = (
    "These tools share one sandbox, which is yours alone and is destroyed when you disconnect. "
    "Its policy is stated in the tools' descriptions; the operator set it, and no call can change it."
)
_ABOUT_PROJECT = (
    " It holds a copy of the user's project. Your changes to that are kept when you disconnect, and only the user "
    "can apply them: when you are done, tell them to run `stockade changes list`, then `show ID` and `apply ID`."
)
_ANSWER = "approval"
_STALE = "[refused] It did not run. That question has expired, was answered, or was about another call. Call again."
# Nobody can approve what they were not shown, so a longer question is refused, not cut.
_LONGEST_QUESTION = 20_000
_TOO_LONG = Decision(False, POLICY, f"it is too long to show to a person (over {_LONGEST_QUESTION:,} characters)")


async def serve_stdio(offer: Offer, idle_timeout: float | None = None) -> None:
    """Serves the one client that started this process."""
    clients, loop = Clients(offer, idle_timeout=idle_timeout), asyncio.get_running_loop()
    server = make_server(clients, lambda _: "stdio")
    endings = []

    async def end_by(number: signal.Signals) -> None:
        # The SDK reads stdin on a thread that cannot be cancelled, so the signal itself has to end the process.
        signal.signal(number, signal.SIG_DFL)
        await clients.close()
        signal.raise_signal(number)

    def on_signal(number: signal.Signals) -> None:
        endings.append(loop.create_task(end_by(number)))

    with contextlib.suppress(NotImplementedError):  # Windows
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, on_signal, number)
    try:
        async with stdio_server() as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())
    except* BrokenPipeError:
        pass  # the client has gone
    finally:
        await clients.close()


def make_server(clients: Clients, session_id: Callable[[RequestContext], str]) -> Server[Any]:
    offer = clients.offer
    listed = {tool.name: _listed(tool, offer.policy) for tool in offer.tools}

    async def list_tools(context: RequestContext, params: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(listed.values()))

    async def call_tool(context: RequestContext, params: types.CallToolRequestParams) -> Outcome:
        if params.name not in listed:
            message = f"There is no tool {values.shown(params.name)}. Choose from: {', '.join(listed)}."
            raise MCPError(code=types.INVALID_PARAMS, message=message)
        client = clients.of(session_id(context), _name_of_client(context))
        if params.request_state is None:
            try:
                call = client.begin(params.name, params.arguments)
            except Busy as busy:
                return _result(replies.of_error(busy))
        elif parked := client.resume(params.request_state, params.name, params.arguments):
            call, question = parked
            question.settle(_as_decision((params.input_responses or {}).get(_ANSWER), client.name))
        else:
            return _result(Reply(_STALE, is_error=True))
        try:
            return await attend(context, client, call)
        except BaseException:
            call.task.cancel()
            raise

    async def attend(context: RequestContext, client: Client, call: RunningCall) -> Outcome:
        while isinstance(event := await call.next_event(), Question):
            if not can_ask(context.session.client_capabilities):
                event.settle(NO_CONNECTION if event.request.kind == "connection" else offer.unattended)
            elif len(event.request.code) > _LONGEST_QUESTION:
                event.settle(_TOO_LONG)
            elif context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                # There a server sends no requests: the client calls again, with the answer.
                form = types.ElicitRequestFormParams(
                    message=offer.word_question(event.request), requested_schema=_form_for(event)
                )
                request = types.ElicitRequest(params=form)
                ticket = client.park(call, event)
                return types.InputRequiredResult(input_requests={_ANSWER: request}, request_state=ticket)
            else:
                await _elicit(context, event, offer.word_question(event.request), client.name)
        return _result(event)

    instructions = _INSTRUCTIONS + (_ABOUT_PROJECT if copied_folders(offer.policy) else "")
    return Server(
        "stockade", version=__version__, instructions=instructions, on_list_tools=list_tools, on_call_tool=call_tool
    )


def _form_for(question: Question) -> dict[str, Any]:
    yes, what = (
        ("Connect", "this host and port") if question.request.kind == "connection" else ("Run it", "these rules")
    )
    titles = {"approve": yes, "remember": f"Do not ask again about {what} in this sandbox"}
    boxes = {name: {"type": "boolean", "title": title, "default": False} for name, title in titles.items()}
    return {"type": "object", "properties": boxes, "required": ["approve"]}


async def _elicit(context: RequestContext, question: Question, text: str, client_name: str) -> None:
    asking = asyncio.create_task(context.session.elicit_form(text, _form_for(question), context.request_id))
    try:
        either: list[asyncio.Future[Any]] = [asking, question.answer]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if asking.done():
            question.settle(_as_decision(asking.exception() or asking.result(), client_name))
    finally:
        asking.cancel()


def _name_of_client(context: RequestContext) -> str:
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
    content: list[types.ContentBlock] = [types.TextContent(text=reply.text), *images, *map(_attached, reply.files)]
    # Some hosts pass a result on to their model's API just as it is.
    return types.CallToolResult(content=content, is_error=reply.is_plain_error)


def _attached(file: SharedFile) -> types.ImageContent | types.EmbeddedResource:
    for_user = types.Annotations(audience=["user"])
    if figure := replies.as_figure(file.data):
        return types.ImageContent(data=figure.base64, mime_type=figure.mime_type, annotations=for_user)
    uri = f"stockade:///{quote(file.name)}"  # a host would look for a file: URL on its own disk
    # Some hosts give a text resource to the model too, so only a short one goes as text.
    if len(file.data) <= PAGE and b"\0" not in file.data:
        with contextlib.suppress(UnicodeDecodeError):
            text = types.TextResourceContents(uri=uri, mime_type=file.mime_type, text=file.data.decode())
            return types.EmbeddedResource(resource=text, annotations=for_user)
    blob = types.BlobResourceContents(uri=uri, mime_type=file.mime_type, blob=base64.b64encode(file.data).decode())
    return types.EmbeddedResource(resource=blob, annotations=for_user)


def can_ask(capabilities: types.ClientCapabilities | None) -> bool:
    elicitation = capabilities.elicitation if capabilities else None
    # One that names no mode has forms.
    return elicitation is not None and (elicitation.form is not None or elicitation.url is None)


def _as_decision(answer: object, client_name: str) -> Decision:
    """Only a form that is sent back with its box ticked is a yes."""
    if not isinstance(answer, types.ElicitResult):
        return Decision(False, POLICY, "the MCP client gave no answer")
    person = f"the user of {client_name}"
    if answer.action == "cancel":
        return Decision(False, person, "the question was dismissed")
    form = answer.content or {}
    if answer.action != "accept" or form.get("approve") is not True:
        return Decision(False, person)
    return Decision(True, person, scope="sandbox" if form.get("remember") is True else "once")
