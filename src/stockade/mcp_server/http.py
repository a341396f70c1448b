"""Serves streamable HTTP. A client is an MCP session, and every request needs the token."""

import contextlib
import hashlib
import hmac
import socket
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

import mcp.types as types
import uvicorn
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from stockade.mcp_server.clients import MOST_SESSIONS, Clients, Offer
from stockade.mcp_server.server import RequestContext, make_server

PATH = "/mcp"
_LARGEST_REQUEST = 16 << 20
_SHORTEST_SESSION_IDLE = 1800  # a session outlasts its sandbox, so that the client can be told why that is gone


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    token: str = field(repr=False)
    hosts: Sequence[str]  # the names by which clients may address the server
    max_clients: int
    idle_timeout: float


async def serve(offer: Offer, settings: HttpSettings, listener: socket.socket) -> None:
    config = uvicorn.Config(
        make_app(offer, settings),
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_graceful_shutdown=1,
    )
    await uvicorn.Server(config).serve([listener])


def make_app(offer: Offer, settings: HttpSettings) -> Starlette:
    clients = Clients(offer, settings.max_clients, settings.idle_timeout)
    hosts = [each for host in settings.hosts for each in (host, f"{host}:*")]
    origins = [f"{scheme}://{host}" for host in hosts for scheme in ("http", "https")]
    sessions = StreamableHTTPSessionManager(
        make_server(clients, _session_id),
        security_settings=TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins),
        session_idle_timeout=max(2 * settings.idle_timeout, _SHORTEST_SESSION_IDLE),
        max_request_body_size=_LARGEST_REQUEST,
        max_sessions=MOST_SESSIONS,
    )

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        try:
            async with sessions.run():
                yield
        finally:
            await clients.close()

    return Starlette(routes=[Route(PATH, _McpRoute(settings.token, sessions, clients))], lifespan=lifespan)


def _session_id(context: RequestContext) -> str:
    assert context.request is not None
    return str(context.request.headers[MCP_SESSION_ID_HEADER])  # the SDK has routed the request by it


class _McpRoute:
    def __init__(self, token: str, sessions: StreamableHTTPSessionManager, clients: Clients) -> None:
        self._digest = _digest(token)
        self._sessions = sessions
        self._clients = clients

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)

        async def send_after_dismissing(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] < 300:
                self._clients.dismiss(headers.get(MCP_SESSION_ID_HEADER, ""))
            await send(message)

        if refusal := self._without_token(headers) or _without_sessions(headers):
            await refusal(scope, receive, send)
        else:
            await self._sessions.handle_request(
                scope, receive, send_after_dismissing if scope["method"] == "DELETE" else send
            )

    def _without_token(self, headers: Headers) -> Response | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if hmac.compare_digest(_digest(token.strip()), self._digest) and scheme.lower() == "bearer":
            return None
        message = "Send the server's token in the header `Authorization: Bearer TOKEN`.\n"
        return PlainTextResponse(message, 401, {"WWW-Authenticate": 'Bearer realm="stockade"'})


def _digest(token: str) -> bytes:
    """Digests are compared, so that the time taken does not even tell the token's length."""
    return hashlib.sha256(token.encode()).digest()


def _without_sessions(headers: Headers) -> Response | None:
    """Protocol 2026-07-28 has no sessions, so nothing would tell one client from another. Clients fall back."""
    version = headers.get(MCP_PROTOCOL_VERSION_HEADER)
    if version is None or version in HANDSHAKE_PROTOCOL_VERSIONS:
        return None
    error = {
        "code": types.UNSUPPORTED_PROTOCOL_VERSION,
        "message": "Each client has its own sandbox, so this server needs a protocol version that has sessions.",
        "data": {"supported": HANDSHAKE_PROTOCOL_VERSIONS, "requested": version[:100]},
    }
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)
