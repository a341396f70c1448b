"""Serves one sandbox's connections: checks each one, records it, and only then lets it out."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import h11

from stockade import runtime
from stockade.errors import AuditError
from stockade.gate.approval import POLICY
from stockade.gate.audit.store import new_id
from stockade.gate.audit.trail import Trail
from stockade.gate.network import Spent, routes, tls
from stockade.gate.network.endpoints import LINGER, GuestEndpoint, Refused, SocketEndpoint, splice
from stockade.gate.network.http import BadRequest, Exchange
from stockade.policy import Policy, domains
from stockade.policy.domains import Target
from stockade.policy.values import format_size
from stockade.protocol import wire
from stockade.protocol.channel import Stream
from stockade.results import Denial

# Seconds that a client has to say what it wants.
_OPENING_TIMEOUT = 30
# Each piece has the hello parsed again from its start.
_MOST_HELLO_PIECES = 32


class Proxy:
    def __init__(
        self,
        policy: Policy,
        trail: Trail,
        spent: Spent,
        on_denial: Callable[[Denial], None],
        dial_inside: Callable[[str, int], Awaitable[Stream | None]],
    ) -> None:
        self.policy = policy
        self.trail = trail
        self.on_denial = on_denial
        self.dial_inside = dial_inside
        self.spent = spent
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self, stream: Stream) -> None:
        # The guest counts its streams, but could end each at once and leave our side of it running.
        if len(self._tasks) >= 4 * wire.MOST_CONNECTIONS:
            stream.cancel()
            return
        task = runtime.current().spawn(_ProxiedConnection(self, stream).run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)


class _ProxiedConnection:
    def __init__(self, proxy: Proxy, stream: Stream) -> None:
        self._proxy = proxy
        self._policy = proxy.policy
        self._stream = stream
        self._client = GuestEndpoint(stream)
        self._exchange: Exchange | None = Exchange(self._client)  # None once an HTTP answer would make no sense
        self._id = new_id()
        self._target: Target | None = None
        self._server: SocketEndpoint | None = None
        self._was_allowed = False
        self._found_nothing_inside = False

    async def run(self) -> None:
        ending: dict[str, Any] = {"outcome": "closed"}
        try:
            async with asyncio.timeout(None) as deadline:
                # A client that has gone must not hold its place for as long as the server stays silent.
                self._stream.on_eof = lambda: deadline.reschedule(asyncio.get_running_loop().time() + LINGER)
                try:
                    await self._carry()
                    ending = {"outcome": "ok"}
                finally:
                    self._stream.on_eof = None
        except Refused as refused:
            ending = {"outcome": "refused", "error": refused.denial.message}
            await self._refuse(refused.denial)
        except BadRequest as error:
            ending = {"outcome": "refused", "error": str(error)}
            await self._answer(HTTPStatus.BAD_REQUEST, f"Stockade's proxy: {error}.")
        except AuditError:
            await self._answer(
                HTTPStatus.SERVICE_UNAVAILABLE, "The connection could not be recorded, so it was not made."
            )
        except (OSError, EOFError, h11.ProtocolError) as error:
            ending = {"outcome": "error", "error": (str(error) or type(error).__name__)[:300]}
            await self._answer(HTTPStatus.BAD_GATEWAY, f"Cannot reach {self._target}: {ending['error']}.")
        finally:
            self._client.close()
            if self._server:
                self._server.close()
                ending.update(sent=self._server.sent, received=self._server.received)
            if self._was_allowed:
                await self._proxy.trail.record_outcome(self._id, ending)

    async def _carry(self) -> None:
        exchange = self._exchange
        assert exchange
        async with asyncio.timeout(_OPENING_TIMEOUT):
            target = self._target = await exchange.read_target()
        if await self._carry_inside(exchange, target):
            return
        self._count_attempt(target)
        route = await self._find_route(target, "https" if exchange.is_connect else "http")
        if not exchange.is_connect:
            exchange.check_host_header(target)
            await exchange.forward(await self._connect(route, exchange.method, tunnel=False), route.upstream_headers)
            return
        await exchange.accept_tunnel()
        self._exchange = None
        async with asyncio.timeout(_OPENING_TIMEOUT):
            inner = await self._check_tunnel(target)
        server = await self._connect(route, inner.method if inner else "TLS", tunnel=True)
        await (inner.forward(server) if inner else splice(self._client, server))

    async def _carry_inside(self, exchange: Exchange, target: Target) -> bool:
        """Some clients send even localhost to their proxy. Unless the policy names it, it means the sandbox itself."""
        address = domains.address_of(target.host)
        if target.host not in ("localhost", "stockade", "0.0.0.0") and not (address and address.is_loopback):
            return False
        entry = domains.matching_entry(self._policy.allowed_domains, target)
        if target.port == wire.PROXY_PORT or (entry and not entry.startswith("*")):
            return False
        for host in [target.host] if address else ["127.0.0.1", "::1"]:
            if stream := await self._proxy.dial_inside(host, target.port):
                break
        else:
            self._found_nothing_inside = True
            return False
        inside = GuestEndpoint(stream)
        try:
            if exchange.is_connect:
                await exchange.accept_tunnel()
                self._exchange = None
            await (splice(self._client, inside) if exchange.is_connect else exchange.forward(inside))
        finally:
            inside.close()
        return True

    async def _find_route(self, target: Target, scheme: str) -> routes.Route:
        allowed = self._policy.allowed_domains
        if domains.address_of(target.host) is None and domains.matching_entry(allowed, target):
            # The look-up already leaves the host, and a name can carry data.
            await self._proxy.trail.record("lookup", new_id(), {"name": target.host})
        try:
            return await routes.find_route(allowed, target, scheme)
        except Refused as refused:
            if not self._found_nothing_inside:
                raise
            message = f"Nothing listens on {target} inside the sandbox. {refused.denial.message}"
            refused.denial = dataclasses.replace(refused.denial, message=message)
            raise
        except OSError:
            await self._record({"decision": {"allow": True}})
            raise

    async def _check_tunnel(self, target: Target) -> Exchange | None:
        """A tunnel must carry TLS or HTTP, for the allowed name. Returns the request if it is plain HTTP."""
        opening = await self._client.read()
        if not opening:
            raise EOFError
        if opening[0] != tls.HANDSHAKE:
            self._client.unread(opening)
            inner = self._exchange = Exchange(self._client)
            try:
                await inner.read_target(tunnel=target)
            except BadRequest:
                raise Refused(target, "the connection carries neither TLS nor HTTP") from None
            inner.check_host_header(target)
            return inner
        opening, name = await self._read_hello(target, opening)
        if name != target.host and (name is not None or domains.address_of(target.host) is None):
            raise Refused(target, f"the TLS server name is {name or 'missing'}")
        self._client.unread(opening)
        return None

    async def _read_hello(self, target: Target, opening: bytes) -> tuple[bytes, str | None]:
        for _ in range(_MOST_HELLO_PIECES):
            try:
                name = tls.server_name(opening)
                return opening, name and domains.normal_host(name)
            except tls.Incomplete as incomplete:
                while len(opening) < incomplete.needed:
                    if not (more := await self._client.read()):
                        raise EOFError from None
                    opening += more
            except ValueError:
                break
        raise Refused(target, "its TLS handshake cannot be read")

    async def _connect(self, route: routes.Route, method: str, tunnel: bool) -> SocketEndpoint:
        addresses = [str(address) for address in route.addresses]
        how = {"method": method, "addresses": addresses, "through_proxy": route.upstream is not None}
        await self._record({**how, "decision": {"allow": True, "entry": route.entry}})
        self._server = SocketEndpoint(*await routes.connect(route, tunnel), self._charge)
        return self._server

    def _count_attempt(self, target: Target) -> None:
        self._proxy.spent.connections += 1
        if self._proxy.spent.connections > self._policy.max_connections:
            raise Refused(target, f"all {self._policy.max_connections} connections are used up", "max_connections")
        self._charge(0)

    def _charge(self, size: int) -> None:
        self._proxy.spent.transfer += size
        if self._proxy.spent.transfer > self._policy.max_transfer:
            raise Refused(self._target, f"all {format_size(self._policy.max_transfer)} are used up", "max_transfer")

    async def _record(self, body: dict[str, Any]) -> None:
        body = {"target": str(self._target), **body, "metadata": self._proxy.trail.metadata}
        await self._proxy.trail.record("connection", self._id, body, POLICY)
        self._was_allowed = body["decision"]["allow"]

    async def _refuse(self, denial: Denial) -> None:
        self._proxy.on_denial(denial)
        # Past the cap, only the first few refusals are recorded, or a sandbox could fill the host's disk.
        if (
            not self._was_allowed
            and self._proxy.spent.connections <= self._policy.max_connections + wire.MOST_CONNECTIONS
        ):
            try:
                await self._record({"decision": {"allow": False, "rule": denial.rule, "reason": denial.message}})
            except AuditError:
                return
        # With no network at all, a hang-up makes every client fail, where some would take a 403 for a page.
        if self._policy.allowed_domains:
            # Clients try again after a 502, and a server inside may be starting.
            status = HTTPStatus.BAD_GATEWAY if self._found_nothing_inside else HTTPStatus.FORBIDDEN
            await self._answer(status, denial.message)

    async def _answer(self, status: HTTPStatus, message: str) -> None:
        if self._exchange:
            await self._exchange.refuse(status, message)
