"""Requests for PORT-ID.DOMAIN, which go to that port of that sandbox. Request and answer may both be hostile."""

import asyncio
import contextlib
import hmac
import re
import socket
from collections.abc import AsyncIterator, Iterable

import h11
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets import ConnectionClosed, Subprotocol, WebSocketException
from websockets.asyncio.client import ClientConnection, connect
from websockets.frames import EXTERNAL_CLOSE_CODES

from stockade import runtime
from stockade.errors import StockadeError
from stockade.server.api.access import ENVD_PORTS
from stockade.server.console import sessions
from stockade.server.credentials import GENERATED
from stockade.server.problems import PHRASE, Problem, no_such_sandbox, problem_for
from stockade.server.service import Service
from stockade.server.stores.records import SandboxRecord

Pairs = list[tuple[bytes, bytes]]

_LABEL = re.compile(r"([1-9][0-9]{0,4})-([a-z0-9]{20})")
_HOP_BY_HOP = (b"connection", b"keep-alive", b"proxy-", b"te:", b"trailer:", b"upgrade:", b"expect:")
_OURS = (b"e2b-", sessions.TOKEN_HEADER.lower().encode(), b"host:")
# The first two would reach beyond the sandbox's own name, and the server adds its own date.
_NOT_IN_ANSWERS = (b"clear-site-data:", b"alt-svc:", b"date:", b"transfer-encoding:", PHRASE.encode())
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)
_PAST_GUESSING = 32  # characters
_PIECE = 64 << 10
_LARGEST_MESSAGE = 16 << 20
_LONGEST_WAIT = 30  # for one of the sandbox's connections to come free, or for its handshake


class Ports:
    """The outermost layer, so that a sandbox's name leads to nothing else."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._domain = _name_in(service.domain)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = _name_in(Headers(scope=scope).get("host", "")) if scope["type"] != "lifespan" else ""
        if not f".{name}".endswith(f".{self._domain}"):
            await self._app(scope, receive, send)
            return
        found = _LABEL.fullmatch(name.removesuffix(f".{self._domain}"))
        try:
            if found and found[1] not in ENVD_PORTS:
                await self._forward(scope, receive, send, int(found[1]), found[2])
            elif scope["path"].startswith(sessions.PREFIX):  # a sandbox's page could set cookies for it there
                raise Problem(404, f"The console is not served under {self._domain}, where sandboxes' pages are.")
            else:
                await self._app(scope, receive, send)
        except (Problem, StockadeError) as error:
            problem = problem_for(error)
            for observer in self._service.registry.observers:
                observer.refused(problem)
            await problem.response()(scope, receive, send)

    async def _forward(self, scope: Scope, receive: Receive, send: Send, port: int, sandbox_id: str) -> None:
        record = self._admit(sandbox_id, port, Headers(scope=scope).get("e2b-traffic-access-token", ""))
        headers = self._for_the_sandbox(scope["headers"], record)
        host = record.host_mask.replace("${PORT}", str(port)) if record.host_mask else Headers(scope=scope)["host"]
        target = scope["raw_path"] + b"?" * bool(scope["query_string"]) + scope["query_string"]
        if not target.startswith(b"/"):
            raise Problem(400, "The request's target must be a path.")
        with await self._connect(record, port) as line:
            if scope["type"] == "websocket":
                await _carry_websocket(WebSocket(scope, receive, send), line, f"ws://{host}{target.decode()}", headers)
            else:
                headers = [(b"host", host.encode("latin-1")), *headers, (b"connection", b"close")]
                await _carry_request(
                    h11.Request(method=scope["method"], target=target, headers=headers), line, receive, send
                )

    def _admit(self, sandbox_id: str, port: int, token: str) -> SandboxRecord:
        registry = self._service.registry
        record = registry.find(sandbox_id)
        if record is None or self._service.keys.get(record.key_id) is None:
            raise no_such_sandbox(sandbox_id, 502)
        template = registry.config.templates.get(record.template)
        is_public = record.is_public and template and template.public_ports
        if not (is_public or hmac.compare_digest(token.encode(), record.traffic_token.encode())):
            raise Problem(403, "This sandbox's ports need its token, in the E2B-Traffic-Access-Token header.")
        allowed = template and template.ports
        if port > 65535 or not (port in allowed if isinstance(allowed, tuple) else allowed):
            raise Problem(403, f"The sandbox's template does not open port {port}. The operator can set `ports`.")
        return record

    async def _connect(self, record: SandboxRecord, port: int) -> socket.socket:
        try:
            hosted = await self._service.registry.reach(record, resumes=True)
            with hosted.call():
                line = await asyncio.wait_for(hosted.box.connect(port), _LONGEST_WAIT)
        except TimeoutError:
            raise Problem(503, "The sandbox has too many connections open.", reason="busy") from None
        except (Problem, StockadeError) as error:  # a visitor is not told what only the sandbox's key should know
            is_paused = problem_for(error).reason == "paused"
            raise no_such_sandbox(record.id, 502, "It is paused." if is_paused else "") from None
        if line is None:
            raise Problem(502, f"The sandbox is running, but nothing listens on its port {port}.", reason="port_closed")
        return line

    def _for_the_sandbox(self, given: Pairs, record: SandboxRecord) -> Pairs:
        """An application may have an X-API-Key of its own, so our credentials are known by their values.

        A short key is not, or a guest could test guesses by which of them arrive.
        """
        key = self._service.keys.from_environment
        is_guessable = 0 < len(key) < _PAST_GUESSING
        secrets = [record.access_token, record.traffic_token, *[key] * (len(key) >= _PAST_GUESSING)]

        def is_ours(value: str) -> bool:
            return any(each in value for each in secrets) or bool(GENERATED.search(value))

        passed = []
        for name, value in _without(given, (*_HOP_BY_HOP, *_OURS, *[b"x-api-key:"] * is_guessable)):
            if name == b"cookie":
                value = b";".join(each for each in value.split(b";") if not _is_the_consoles(each)).strip()
            if (value or name != b"cookie") and not is_ours(value.decode("latin-1")):
                passed.append((name, value))
        return passed


def _name_in(host: str) -> str:
    return re.sub(r"\.?(:[0-9]*)?$", "", host.lower(), count=1)


def _without(headers: Iterable[tuple[bytes, bytes]], starts: tuple[bytes, ...]) -> Pairs:
    """With both lengths, the next hop might see a second message where we see a body."""
    pairs = [(name.lower(), value) for name, value in headers]
    starts += (b"content-length:",) * any(name == b"transfer-encoding" for name, _ in pairs)
    return [each for each in pairs if not (each[0] + b":").startswith(starts)]


def _is_the_consoles(cookie: bytes) -> bool:
    return cookie.lstrip(b" \t=").startswith(sessions.COOKIE.encode())


def _for_the_client(headers: Iterable[tuple[bytes, bytes]]) -> Pairs:
    """A cookie with no Domain is for this one port of this one sandbox."""
    return [
        (name, _COOKIE_DOMAIN.sub(b"", value) if name == b"set-cookie" else value)
        for name, value in _without(headers, (*_HOP_BY_HOP, *_NOT_IN_ANSWERS))
        if not (name == b"set-cookie" and _is_the_consoles(value))
    ]


async def _carry_request(request: h11.Request, line: socket.socket, receive: Receive, send: Send) -> None:
    loop, parser = asyncio.get_running_loop(), h11.Connection(h11.CLIENT, _PIECE)
    line.setblocking(False)

    async def write(event: h11.Event) -> None:
        await loop.sock_sendall(line, parser.send(event) or b"")

    async def send_body() -> None:
        """Returns once the client has hung up."""
        while (message := await receive())["type"] == "http.request":
            with contextlib.suppress(OSError, h11.LocalProtocolError):  # a server may answer without reading it all
                await write(h11.Data(data=message.get("body", b"")))
                if not message.get("more_body"):
                    await write(h11.EndOfMessage())

    async def events() -> AsyncIterator[object]:
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(await loop.sock_recv(line, _PIECE))
            elif isinstance(event, h11.Response | h11.Data | h11.InformationalResponse):
                yield event
            else:
                raise ConnectionResetError
            await asyncio.sleep(0)  # nothing above yields while data is waiting

    async def pass_answer() -> None:
        has_begun = False
        try:
            async for event in events():
                if isinstance(event, h11.Response) and event.status_code < 600:
                    has_begun, headers = True, _for_the_client(event.headers)
                    await send({"type": "http.response.start", "status": event.status_code, "headers": headers})
                elif isinstance(event, h11.Response):
                    raise ConnectionResetError
                elif isinstance(event, h11.Data):
                    await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
            await send({"type": "http.response.body"})
        except (OSError, h11.ProtocolError):
            if not has_begun:  # otherwise the connection is cut, so that the client does not take a part for the whole
                raise Problem(502, "The sandbox's server did not answer in HTTP.", reason="bad_answer") from None

    with contextlib.suppress(OSError):
        await write(request)
    await runtime.until_one_ends(pass_answer(), send_body())


async def _carry_websocket(client: WebSocket, line: socket.socket, url: str, headers: Pairs) -> None:
    try:
        server = await connect(
            url,
            sock=line,
            additional_headers=[(a.decode(), b.decode("latin-1")) for a, b in _without(headers, (b"sec-websocket-",))],
            subprotocols=list(map(Subprotocol, client.scope["subprotocols"])) or None,
            user_agent_header=None,
            compression=None,
            ping_interval=None,
            open_timeout=_LONGEST_WAIT,
            close_timeout=1,
            max_size=_LARGEST_MESSAGE,
            max_queue=1,
        )
    except (OSError, ValueError, WebSocketException) as error:
        status = getattr(getattr(error, "response", None), "status_code", 502)
        status = status if status in (400, 401, 403, 404) else 502
        raise Problem(status, "The sandbox's server did not accept the WebSocket.", reason="bad_answer") from None
    async with server:
        cookies = [(b"set-cookie", each.encode("latin-1", "replace")) for each in _cookies_of(server)]
        await client.accept(server.subprotocol, _for_the_client(cookies))
        await runtime.until_one_ends(_inward(client, server), _outward(server, client))


def _cookies_of(server: ClientConnection) -> list[str]:
    return server.response.headers.get_all("set-cookie") if server.response else []


async def _inward(client: WebSocket, server: ClientConnection) -> None:
    with contextlib.suppress(ConnectionClosed):
        while (message := await client.receive())["type"] == "websocket.receive":
            await server.send(message["text"] if message.get("bytes") is None else message["bytes"])
        await server.close(_sendable(message.get("code")), message.get("reason") or "")
    await asyncio.sleep(1)  # for the other direction to pass the server's close on


async def _outward(server: ClientConnection, client: WebSocket) -> None:
    with contextlib.suppress(RuntimeError, WebSocketDisconnect):  # the client has closed it already
        with contextlib.suppress(ConnectionClosed):
            async for data in server:
                await (client.send_text(data) if isinstance(data, str) else client.send_bytes(data))
        await client.close(_sendable(server.close_code), server.close_reason)


def _sendable(code: int | None) -> int:
    if code == 1005:  # which stands for none
        return 1000
    return code if code and (code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000) else 1011
