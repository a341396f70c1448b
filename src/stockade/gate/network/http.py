"""Plain HTTP through the proxy. Each connection carries one request, so each request is checked."""

import asyncio
import contextlib
import re
from collections.abc import Sequence
from http import HTTPStatus

import h11

from stockade.gate.network.endpoints import Endpoint, GuestEndpoint, Refused
from stockade.policy import domains
from stockade.policy.domains import Target

Headers = Sequence[tuple[bytes, bytes]]

_URL = re.compile(rb"http://([^/?#@]+)([/?][^#]*)?", re.IGNORECASE)
_HOP_BY_HOP = (b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"upgrade", b"expect")
_LONGEST_HEAD = 64 << 10


class BadRequest(Exception):
    pass


class Exchange:
    """A request from the sandbox, and the way back for its answer."""

    def __init__(self, client: GuestEndpoint) -> None:
        self._client = client
        self._parser = h11.Connection(h11.SERVER, _LONGEST_HEAD)
        self._path = b"/"
        self._host = b""

    async def read_target(self, tunnel: Target | None = None) -> Target:
        """Inside a tunnel, the target is settled already and the request only has to agree with it."""
        try:
            request = await _next_event(self._parser, self._client)
        except h11.RemoteProtocolError:
            raise BadRequest("only HTTP and HTTPS can leave the sandbox") from None
        if not isinstance(request, h11.Request):
            raise EOFError
        self._request = request
        try:
            if self.is_connect and tunnel is None:
                self._client.unread(self._parser.trailing_data[0])
                return domains.parse_target(request.target.decode("ascii"), 443)
            if tunnel and request.target.startswith(b"/") and not self.is_connect:
                self._path, self._host = request.target, str(tunnel).encode()
                return tunnel
            if tunnel is None and (url := _URL.fullmatch(request.target)):
                self._host, self._path = url[1], b"/" + (url[2] or b"").removeprefix(b"/")
                return domains.parse_target(url[1].decode("ascii"), 80)
        except ValueError:
            pass
        raise BadRequest("the request's target is not a plain http:// URL, or a host and port for CONNECT")

    @property
    def is_connect(self) -> bool:
        return self._request.method == b"CONNECT"

    @property
    def method(self) -> str:
        return self._request.method.decode()[:20]

    def check_host_header(self, target: Target) -> None:
        """Many sites share an address, and this header picks among them."""
        for name, value in self._request.headers:
            if name != b"host":
                continue
            with contextlib.suppress(ValueError):
                if domains.parse_target(value.decode("ascii"), target.port) == target:
                    self._host = value
                    return
            raise Refused(target, f"the Host header names {value[:100].decode('latin-1')!a} instead")

    async def forward(self, server: Endpoint, proxy_headers: Headers | None = None) -> None:
        """`proxy_headers` is given where `server` is another proxy, which wants the whole URL."""
        # The answer to TRACE echoes the request, with the proxy's password that we add.
        if proxy_headers and self.method.upper() in ("TRACE", "TRACK"):
            raise BadRequest("TRACE is not passed to the host's own proxy")
        sender = h11.Connection(h11.CLIENT, _LONGEST_HEAD)
        headers = [(b"Host", self._host), *_passed_on(self._request, b"host", b"max-forwards"), *(proxy_headers or ())]
        target = self._path if proxy_headers is None else b"http://" + self._host + self._path
        await _send(sender, server, h11.Request(method=self._request.method, target=target, headers=headers))
        if self._parser.they_are_waiting_for_100_continue:
            await _send(self._parser, self._client, h11.InformationalResponse(status_code=100, headers=[]))
        # A server may answer and hang up before it has read the body. Its answer is still wanted.
        with contextlib.suppress(ConnectionError):
            await _copy_body(self._parser, self._client, sender, server)
        while isinstance(response := await _next_event(sender, server), h11.InformationalResponse):
            pass
        if not isinstance(response, h11.Response):
            raise ConnectionResetError("the server hung up without an answer")
        if proxy_headers is not None and response.status_code == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
            raise ConnectionError("the host's own proxy answered '407'")
        answer = h11.Response(status_code=response.status_code, reason=response.reason, headers=_passed_on(response))
        await _send(self._parser, self._client, answer)
        await _copy_body(sender, server, self._parser, self._client)

    async def accept_tunnel(self) -> None:
        await self._client.write(b"HTTP/1.1 200 Connection established\r\n\r\n")

    async def refuse(self, status: HTTPStatus, message: str) -> None:
        """Does nothing once an answer has begun."""
        if self._parser.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return
        text = message.encode("ascii", "backslashreplace")
        # After a failed CONNECT, most clients show the reason phrase and nothing else.
        reason = re.sub(rb"[^ -~]", b" ", text)[:300]
        head = b"HTTP/1.1 %d %s\r\nContent-Type: text/plain\r\nContent-Length: %d\r\nConnection: close\r\n\r\n"
        with contextlib.suppress(OSError):
            await self._client.write(head % (status, reason, len(text) + 1) + text + b"\n")


def _passed_on(message: h11.Request | h11.Response, *also_dropped: bytes) -> list[tuple[bytes, bytes]]:
    dropped = {*_HOP_BY_HOP, *also_dropped}
    # With both lengths, the next hop might see a second request where we see a body.
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        dropped.add(b"content-length")
    kept = [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]
    return [*kept, (b"Connection", b"close")]


async def _next_event(parser: h11.Connection, source: Endpoint) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await source.read())
    await asyncio.sleep(0)  # one read can hold thousands of tiny chunks
    return event


async def _send(sender: h11.Connection, destination: Endpoint, event: h11.Event) -> None:
    if data := sender.send(event):
        await destination.write(data)


async def _copy_body(parser: h11.Connection, source: Endpoint, sender: h11.Connection, destination: Endpoint) -> None:
    while isinstance(event := await _next_event(parser, source), h11.Data):
        await _send(sender, destination, event)
    await _send(sender, destination, h11.EndOfMessage())
