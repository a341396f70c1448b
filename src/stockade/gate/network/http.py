"""HTTP through the proxy. h11 reads each message and writes it afresh, so the next hop sees what we checked."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from http import HTTPStatus
from urllib.parse import unquote_to_bytes

import h11

from stockade.gate.network.credentials import Headers, HostSecrets, Inflater, ScrubbedFrames
from stockade.gate.network.endpoints import Endpoint, Refused, Unsafe, splice
from stockade.policy import domains, secrets
from stockade.policy.domains import Target

_URL = re.compile(rb"http://([^/?#@]+)([/?][^#]*)?", re.IGNORECASE)
_HOP_BY_HOP = (b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"upgrade", b"expect")
_OVERRIDES = re.compile(secrets.OVERRIDES.encode())
_METHOD_IN_QUERY = re.compile(rb"[?&;][ +]*([_.]|\$http)method=", re.IGNORECASE)  # PHP reads the dot as `_`
# What is compressed cannot be searched, nor can UTF-16. By the rest, some servers choose a site in place of `Host`.
_NOT_WITH_SECRETS = (
    *(b"accept-encoding", b"sec-websocket-extensions", b"accept-charset"),
    *(b"forwarded", b"x-forwarded-host", b"x-forwarded-server", b"x-host", b"x-http-host-override"),
)
_LONGEST_HEAD = 64 << 10
_WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


class BadRequest(Exception):
    pass


class Exchange:
    """The sandbox's requests on one connection, one at a time, and the way back for their answers."""

    def __init__(self, client: Endpoint) -> None:
        self._client = client
        self._parser = h11.Connection(h11.SERVER, _LONGEST_HEAD)
        self._sender = h11.Connection(h11.CLIENT, _LONGEST_HEAD)
        self._path = b"/"
        self._host = b""
        self._is_first = True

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

    async def read_next(self, tunnel: Target, server: Endpoint) -> bool:
        """False once either side has ended the connection."""
        if {self._parser.our_state, self._parser.their_state, self._sender.our_state, self._sender.their_state} != {
            h11.DONE
        }:
            return False
        if self._sender.trailing_data[0]:  # it would be taken for the next answer
            return False
        self._parser.start_next_cycle()
        self._sender.start_next_cycle()
        self._is_first = False
        request, hang_up = asyncio.create_task(self.read_target(tunnel)), asyncio.create_task(server.read())
        try:
            await asyncio.wait([request, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            request.cancel()
            hang_up.cancel()
            found, _ = await asyncio.gather(request, hang_up, return_exceptions=True)
        if isinstance(found, BadRequest):
            raise found
        return hang_up.cancelled() and isinstance(found, Target)

    @property
    def is_connect(self) -> bool:
        return self._request.method == b"CONNECT"

    @property
    def method(self) -> str:
        return self._request.method.decode()[:20]

    @property
    def path(self) -> str:
        """Without the query."""
        return self._path.partition(b"?")[0].decode("latin-1")

    @property
    def unread(self) -> bytes:
        return self._parser.trailing_data[0]

    @property
    def overrides(self) -> bool:
        """Whether it asks the server to take it for another method or path."""
        return any(_OVERRIDES.fullmatch(name) for name, _ in self._request.headers) or bool(
            _METHOD_IN_QUERY.search(unquote_to_bytes(self._path))
        )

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

    def headers(self) -> Headers:
        return _passed_on(self._request, b"host", b"max-forwards")

    async def forward_once(
        self,
        server: Endpoint,
        proxy_headers: Sequence[tuple[bytes, bytes]] | None = None,
        credentials: HostSecrets | None = None,
        charge: Callable[[int], None] = lambda size: None,
    ) -> None:
        """`proxy_headers` is given where `server` is another proxy, which wants the whole URL."""
        # The answer to TRACE echoes the request, with the proxy's password that we add.
        if proxy_headers and self.method.upper() in ("TRACE", "TRACK"):
            raise BadRequest("TRACE is not passed to the host's own proxy")
        headers = [*self.headers(), *(proxy_headers or ())]
        await self.forward(server, headers, credentials, charge, is_last=True, to_a_proxy=proxy_headers is not None)

    async def forward(
        self,
        server: Endpoint,
        headers: Headers,
        credentials: HostSecrets | None = None,
        charge: Callable[[int], None] = lambda size: None,
        is_last: bool = False,
        to_a_proxy: bool = False,
    ) -> None:
        """With `credentials`, the answer is scrubbed of them. `charge` is told of what decompressing adds."""
        # A server that expects no body would take one for its next request, which nobody has checked.
        has_body = _value(self._request, b"transfer-encoding") or _value(self._request, b"content-length").strip(b"0")
        is_last |= bool(has_body) and self.method not in ("POST", "PUT", "PATCH")
        is_websocket = (
            not is_last and self._request.method == b"GET" and _value(self._request, b"upgrade") == b"websocket"
        )
        closing = [(b"Connection", b"close")] * is_last
        if credentials:
            headers = [each for each in headers if each[0].lower().replace(b"_", b"-") not in _NOT_WITH_SECRETS]
            headers.append((b"Accept-Encoding", b"identity"))
        headers = [(b"Host", self._host), *headers, *closing, *_WEBSOCKET * is_websocket]
        target = b"http://" + self._host + self._path if to_a_proxy else self._path
        await _send(self._sender, server, h11.Request(method=self._request.method, target=target, headers=headers))
        if self._parser.they_are_waiting_for_100_continue:
            await _send(self._parser, self._client, h11.InformationalResponse(status_code=100, headers=[]))
        # A server may answer before it has read the body, or as it reads it.
        sending = asyncio.create_task(self._send_body(server))
        try:
            response = await self._read_answer(server)
            if to_a_proxy and response.status_code == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
                raise ConnectionError("the host's own proxy answered '407'")
            if isinstance(response, h11.InformationalResponse):
                await sending
                await self._carry_websocket(response, server, credentials)
            else:
                await self._pass_answer(response, closing, server, credentials, charge)
        finally:
            sending.cancel()
            (ended,) = await asyncio.gather(sending, return_exceptions=True)
            if isinstance(ended, Refused | h11.ProtocolError):
                raise ended

    async def _send_body(self, server: Endpoint) -> None:
        try:
            with contextlib.suppress(ConnectionError):  # the answer is still wanted
                while isinstance(event := await _next_event(self._parser, self._client), h11.Data):
                    await _send(self._sender, server, event)
                await _send(self._sender, server, h11.EndOfMessage())
        except (Refused, h11.ProtocolError):
            server.close()  # or we would wait for an answer to half a request
            raise

    async def _read_answer(self, server: Endpoint) -> h11.Response | h11.InformationalResponse:
        try:
            while isinstance(event := await _next_event(self._sender, server), h11.InformationalResponse):
                if event.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                    return event
        except h11.RemoteProtocolError:  # its message quotes the server, which may quote a secret
            if self._sender.trailing_data != (b"", True):
                raise Unsafe("its answer is not valid HTTP") from None
            event = None
        if isinstance(event, h11.Response):
            return event
        if not self._is_first:  # a kept connection had gone stale, and the client knows what to do about that
            self._parser.send_failed()
        raise ConnectionResetError("the server hung up without an answer")

    async def _pass_answer(
        self,
        response: h11.Response,
        closing: Headers,
        server: Endpoint,
        credentials: HostSecrets | None,
        charge: Callable[[int], None],
    ) -> None:
        scrubber, encoding = credentials and credentials.scrubber(), _value(response, b"content-encoding")
        inflater = Inflater(encoding) if scrubber and encoding not in (b"", b"identity") else None
        headers = _passed_on(response, *(b"content-encoding", b"content-length") * bool(inflater))
        if self._sender.our_state is h11.MUST_CLOSE or b"close" in _value(response, b"connection"):
            closing = [(b"Connection", b"close")]
        clean = scrubber.whole if scrubber else bytes
        head = h11.Response(
            status_code=response.status_code,
            reason=clean(response.reason),
            headers=[*_cleaned(headers, clean), *closing],
        )
        # A body that is all here goes with its head, which wakes the sandbox once.
        length = b"" if inflater else _value(response, b"content-length")
        is_here = length == b"%d" % len(self._sender.trailing_data[0]) and not _value(response, b"transfer-encoding")
        client = _Gathered() if is_here else self._client
        await _send(self._parser, client, head)
        try:
            while isinstance(event := await _next_event(self._sender, server), h11.Data):
                for piece in inflater.feed(event.data) if inflater else [event.data]:
                    if inflater:
                        charge(len(piece))
                        await asyncio.sleep(0)
                    if data := scrubber.feed(bytes(piece)) if scrubber else piece:
                        await _send(self._parser, client, h11.Data(data=data))
        except h11.RemoteProtocolError:
            raise Unsafe("its answer is cut short, or is not valid HTTP") from None
        if inflater:
            inflater.finish()
        if scrubber and (rest := scrubber.feed(b"", is_last=True)):
            await _send(self._parser, client, h11.Data(data=rest))
        await _send(self._parser, client, h11.EndOfMessage())
        if isinstance(client, _Gathered):
            await self._client.write(client.data)

    async def _carry_websocket(
        self, response: h11.InformationalResponse, server: Endpoint, credentials: HostSecrets | None
    ) -> None:
        if _value(response, b"upgrade") != b"websocket" or (
            credentials and _value(response, b"sec-websocket-extensions")
        ):
            raise Unsafe("it switched to a protocol that was not asked for")
        headers = _cleaned(_passed_on(response), credentials.scrubber().whole if credentials else bytes)
        await _send(
            self._parser,
            self._client,
            h11.InformationalResponse(status_code=101, reason=b"Switching Protocols", headers=[*headers, *_WEBSOCKET]),
        )
        await server.write(self.unread)
        if credentials:
            server = ScrubbedFrames(server, credentials, self._sender.trailing_data[0])
        else:
            await self._client.write(self._sender.trailing_data[0])
        await splice(self._client, server)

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


class _Gathered:
    data = b""

    async def write(self, data: bytes) -> None:
        self.data += data


Message = h11.Request | h11.Response | h11.InformationalResponse


def _value(message: Message, name: bytes) -> bytes:
    return b",".join(value for each, value in message.headers if each == name).lower()


def _passed_on(message: Message, *also_dropped: bytes) -> Headers:
    dropped = {*_HOP_BY_HOP, *also_dropped}
    # With both lengths, the next hop might see a second request where we see a body.
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        dropped.add(b"content-length")
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


def _cleaned(headers: Iterable[tuple[bytes, bytes]], clean: Callable[[bytes], bytes]) -> Headers:
    return [(clean(name), clean(value)) for name, value in headers]


async def _next_event(parser: h11.Connection, source: Endpoint) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await source.read())
    if isinstance(event, h11.Data | h11.InformationalResponse):  # one read can hold thousands of these
        await asyncio.sleep(0)
    return event


async def _send(sender: h11.Connection, destination: Endpoint | _Gathered, event: h11.Event) -> None:
    if data := sender.send(event):
        await destination.write(data)
