"""Serves one sandbox's connections: checks each one, records it, and only then lets it out."""

import asyncio
import contextlib
import dataclasses
import json
import re
import ssl
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import h11

from stockade import runtime
from stockade.errors import AuditError
from stockade.gate.approval import POLICY, Decision
from stockade.gate.audit.store import new_id
from stockade.gate.audit.trail import Trail
from stockade.gate.network import Spent, routes, tls
from stockade.gate.network.access import Access, Mode
from stockade.gate.network.credentials import HostRules, HostSecrets
from stockade.gate.network.endpoints import LINGER, Endpoint, GuestEndpoint, Refused, SocketEndpoint, Unsafe, splice
from stockade.gate.network.http import BadRequest, Exchange
from stockade.policy import Policy, Secret, domains
from stockade.policy.domains import Target
from stockade.policy.secrets import HeaderRule
from stockade.policy.values import format_size
from stockade.protocol import messages, wire
from stockade.protocol.channel import Stream, printable
from stockade.results import Denial

# Seconds that a client has to say what it wants.
_OPENING_TIMEOUT = 30
# Each piece has the hello parsed again from its start.
_MOST_HELLO_PIECES = 32
_LONGEST_LOGGED_PATH = 500


@dataclasses.dataclass
class Proxy:
    policy: Policy
    access: Access
    trail: Trail
    spent: Spent
    on_denial: Callable[[Denial], None]
    dial_inside: Callable[[str, int], Awaitable[Stream | None]]
    ask: Callable[[Target], Awaitable[Decision]]

    def __post_init__(self) -> None:
        self._open: dict[asyncio.Task[None], _ProxiedConnection] = {}

    def serve(self, stream: Stream, request: messages.Connect, caller: runtime.Caller) -> None:
        # The guest counts its streams, but could end each at once and leave our side of it running.
        if len(self._open) >= 4 * wire.MOST_CONNECTIONS:
            stream.cancel()
            return
        connection = _ProxiedConnection(self, stream, request)
        task = runtime.current().spawn(connection.run(), caller)
        self._open[task] = connection
        task.add_done_callback(self._open.pop)

    async def narrow(self, access: Access) -> None:
        """Returns once every connection that the new `access` would not have made is cut."""
        self.access = access
        await self._cut([task for task, connection in self._open.items() if not connection.still_passes()])

    async def close(self) -> None:
        await self._cut(list(self._open))

    async def _cut(self, tasks: list[asyncio.Task[None]]) -> None:
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)


class _ProxiedConnection:
    def __init__(self, proxy: Proxy, stream: Stream, request: messages.Connect) -> None:
        self._proxy = proxy
        self._policy = proxy.policy
        self._stream = stream
        self._opening = request
        self._client = GuestEndpoint(stream)
        self._exchange: Exchange | None = None  # while an HTTP answer would make sense
        self._id = new_id()
        self._target: Target | None = None
        self._mode: Mode | None = None  # once it is allowed
        self._granted: list[str] = []  # by the approver
        self._decided_by = POLICY
        self._route: routes.Route | None = None
        self._request: tuple[str, str] | None = None  # the method and path that are under way
        self._server: SocketEndpoint | None = None
        self._was_allowed = False
        self._found_nothing_inside = False

    def still_passes(self) -> bool:
        access, target = self._proxy.access, self._target
        if target is None or self._mode is None:
            return True
        if self._route is None or self._mode != access.mode_for(target):
            return False
        if self._request and not any(each.allows(*self._request) for each in domains.covering(access.entries, target)):
            return False
        is_own = target in access.registries
        return all(routes.may_reach(access.entries, target, each, is_own) for each in self._route.addresses)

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
            may_quote = self._mode == "opened" and isinstance(error, h11.ProtocolError)
            ending = {
                "outcome": "error",
                "error": ("it is not valid HTTP" if may_quote else str(error) or type(error).__name__)[:300],
            }
            await self._answer(HTTPStatus.BAD_GATEWAY, f"Cannot reach {self._target}: {ending['error']}.")
        finally:
            self._client.close()
            if self._server:
                self._server.close()
                ending.update(sent=self._server.sent, received=self._server.received)
            if self._was_allowed:
                await self._proxy.trail.record_outcome(self._id, ending)

    async def _carry(self) -> None:
        exchange = None
        if self._opening.host is None:
            exchange = self._exchange = Exchange(self._client)
            async with asyncio.timeout(_OPENING_TIMEOUT):
                target = self._target = await exchange.read_target()
            self._client.unread(exchange.unread if exchange.is_connect else b"")
            if await self._carry_inside(exchange, target):
                return
        else:  # the client took the guest's own listener for that host
            try:
                target = self._target = Target(domains.normal_host(self._opening.host), self._opening.port)
            except ValueError:
                return
            if not target.port:
                await self._tell_places(target)
                return
            target = self._target = await self._meant_by(target)
        self._count_attempt(target)
        is_tunnel = exchange is None or exchange.is_connect
        route = self._route = await self._find_route(target, "https" if is_tunnel else "http")
        if exchange and not is_tunnel:
            self._check_request(exchange, target)
            server, credentials = await self._connect(route, exchange, tunnel=False), self._credentials_for(target)
            await exchange.forward_once(server, route.upstream_headers, credentials, self._charge)
            return
        if exchange:
            await exchange.accept_tunnel()
            self._exchange = None
        if self._mode == "tcp":
            await splice(self._client, await self._connect(route, "TCP"))
            return
        async with asyncio.timeout(_OPENING_TIMEOUT):
            inner = await self._check_tunnel(target)
        if inner:
            await self._converse(inner, route, is_tls=False)
        elif self._mode == "opened":
            await self._open_tunnel(route)
        else:
            await splice(self._client, await self._connect(route, "TLS"))

    async def _tell_places(self, target: Target) -> None:
        """The guest's look-up of a name. Nothing leaves the host for it."""
        access = self._proxy.access
        if not (places := access.look_up(target.host)):
            self._count_attempt(target)
            raise routes.unlisted(access.entries, target)
        await self._client.write(json.dumps(places).encode())

    async def _meant_by(self, target: Target) -> Target:
        """One listener stands for both localhost and 127.0.0.1. This only guesses which; the checks come after."""
        by_name, access = Target("localhost", target.port), self._proxy.access
        if target.host != "127.0.0.1" or access.mode_for(target) == "tcp" or not (mode := access.mode_for(by_name)):
            return target
        if mode == "tcp":
            return by_name
        async with asyncio.timeout(_OPENING_TIMEOUT):
            opening = await self._client.read()
        is_named = bool(re.search(rb"(?i)\nhost: *localhost\b", opening))
        if opening and opening[0] == tls.HANDSHAKE:
            opening, name = await self._read_hello(target, opening)
            is_named = name == by_name.host
        self._client.unread(opening)
        return by_name if is_named else target

    async def _open_tunnel(self, route: routes.Route) -> None:
        """Stands in for the host, whose name the client has given in its hello."""
        from stockade.gate.network.authority import TlsEndpoint

        target, authorities = route.target, self._proxy.access.lineage.authorities
        issuer = next(
            each
            for each in authorities
            if any(domains.parse_entry(_as_entry(host)).names(target.host) for host in each.hosts)
        )
        client = TlsEndpoint(self._client, await runtime.in_thread(lambda: issuer.context_for(target.host)))
        try:
            async with asyncio.timeout(_OPENING_TIMEOUT):
                await client.shake_hands()
        except ssl.SSLError as error:
            why = f"its requests are checked, and the client did not accept the sandbox's certificate ({error.reason})"
            raise Refused(target, f"{why}. Have it trust $SSL_CERT_FILE") from None
        exchange = self._exchange = Exchange(client)
        await exchange.read_target(tunnel=target)
        await self._converse(exchange, route, is_tls=True)
        await client.finish()

    async def _converse(self, exchange: Exchange, route: routes.Route, is_tls: bool) -> None:
        """Each request in a tunnel is checked and recorded. Secrets go only over TLS that we have verified."""
        target, server = route.target, None
        while True:
            self._check_request(exchange, target)
            credentials, headers, used = self._credentials_for(target), exchange.headers(), list[str]()
            if credentials and is_tls:
                usable = [name for name, each in credentials.secrets.items() if _may_carry(exchange, each, target)]
                headers, used = await credentials.swap(headers, usable)
            if server is None:
                server = await self._connect(route, exchange, secrets=used)
                server = await self._verified(server, target) if is_tls else server
            else:
                self._count_attempt(target)
                await self._record(self._about(route, exchange, used), new_id())
            await exchange.forward(server, headers, credentials, self._charge)
            self._request = None
            if not await exchange.read_next(target, server):
                return

    def _credentials_for(self, target: Target) -> HostSecrets | None:
        """Over plain HTTP they only scrub, since the host may show there what it got over TLS."""
        secrets = self._proxy.access.secrets_for(target)
        lineage = self._proxy.access.lineage
        if rules := {name: each for name, each in secrets.items() if isinstance(each, HeaderRule)}:
            return HostRules(rules, lineage.sent_by_rules)
        return HostSecrets(secrets, lineage.sent) if secrets else None

    async def _verified(self, server: Endpoint, target: Target) -> Endpoint:
        from stockade.gate.network import authority

        try:
            async with asyncio.timeout(_OPENING_TIMEOUT):
                return await authority.TlsEndpoint(
                    server, await runtime.in_thread(authority.verifier), target.host
                ).shake_hands()
        except ssl.SSLCertVerificationError as error:
            cure = "If a CA of your own signed it, name that in SSL_CERT_FILE on the host"
            raise Unsafe(f"its certificate is not trusted ({error.verify_message}). {cure}") from None

    def _check_request(self, exchange: Exchange, target: Target) -> None:
        exchange.check_host_header(target)
        entries = [*self._proxy.access.entries, *self._granted]
        if not (found := domains.covering(entries, target)):
            raise routes.unlisted(entries, target)
        self._request = exchange.method, exchange.path
        if not found[0].is_rule:
            return
        place = str(target).removesuffix(":443").removesuffix(":80")
        asked = f"{exchange.method} {place}{exchange.path[:_LONGEST_LOGGED_PATH]}"
        if not _is_unambiguous(exchange):
            raise Refused(printable(asked), "a server could take it for another path or method")
        if not any(each.allows(*self._request) for each in found):
            why, missing = f"that host allows only {', '.join(each.text for each in found)[:1000]}", []
            with contextlib.suppress(ValueError):  # no rule can name every method
                if len(exchange.path) <= _LONGEST_LOGGED_PATH and "*" not in exchange.path:
                    missing = [domains.read_entry(f"{exchange.method} {place}{exchange.path}")]
            raise Refused(asked, why, missing=missing)

    async def _carry_inside(self, exchange: Exchange, target: Target) -> bool:
        """Some clients send even localhost to their proxy. Unless the policy names it, it means the sandbox itself."""
        address = domains.address_of(target.host)
        if target.host not in ("localhost", "stockade", "0.0.0.0") and not (address and address.is_loopback):
            return False
        entry = domains.matching_entry(self._proxy.access.entries, target)
        if target.port == wire.PROXY_PORT or (entry and not domains.parse_entry(entry).host.startswith("*")):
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
            await (splice(self._client, inside) if exchange.is_connect else exchange.forward_once(inside))
        finally:
            inside.close()
        return True

    async def _find_route(self, target: Target, scheme: str) -> routes.Route:
        access = self._proxy.access
        if access.asks and not (
            access.mode_for(target) or self._found_nothing_inside or domains.has_rules(access.entries, target.host)
        ):
            decision = await self._proxy.ask(target)
            self._decided_by = str(decision.by)
            if not decision.allow or access is not self._proxy.access:
                raise Refused(
                    target,
                    f"it is not listed, and was not approved{f' ({decision.reason})' if decision.reason else ''}",
                )
            if (address := domains.address_of(target.host)) is None or routes.may_connect((), address, target.port):
                self._granted = [str(target)]  # a yes opens no private address
        allowed, self._mode = [*access.entries, *self._granted], access.mode_for(target, self._granted)
        if domains.address_of(target.host) is None and domains.matching_entry(allowed, target):
            # The look-up already leaves the host, and a name can carry data.
            await self._proxy.trail.record("lookup", new_id(), {"name": target.host})
        try:
            return await routes.find_route(allowed, target, scheme, target in access.registries)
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
                why = "the connection carries neither TLS nor HTTP"
                raise Refused(target, why, missing=[f"tcp://{target}"] * (self._mode == "tunnel")) from None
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

    async def _connect(
        self, route: routes.Route, what: Exchange | str, tunnel: bool = True, secrets: list[str] | None = None
    ) -> Endpoint:
        await self._record(self._about(route, what, secrets))
        self._server = SocketEndpoint(*await routes.connect(route, tunnel), self._charge)
        return self._server

    def _about(self, route: routes.Route, what: Exchange | str, secrets: list[str] | None) -> dict[str, Any]:
        entry, addresses = route.entry, [str(address) for address in route.addresses]
        about: dict[str, Any] = {"method": what if isinstance(what, str) else what.method}
        if self._mode == "opened" and self._request:
            about |= {"path": self._request[1][:_LONGEST_LOGGED_PATH], "secrets": secrets or []}
            allowing = (
                each.text
                for each in domains.covering(self._proxy.access.entries, route.target)
                if each.allows(*self._request)
            )
            entry = next(allowing, entry)
        return {
            **about,
            "addresses": addresses,
            "through_proxy": route.upstream is not None,
            "decision": {"allow": True, "entry": entry},
        }

    def _count_attempt(self, target: Target) -> None:
        self._proxy.spent.connections += 1
        if self._proxy.spent.connections > self._policy.max_connections:
            raise Refused(target, f"all {self._policy.max_connections} connections are used up", "max_connections")
        self._charge(0)

    def _charge(self, size: int) -> None:
        self._proxy.spent.transfer += size
        if self._proxy.spent.transfer > self._policy.max_transfer:
            raise Refused(self._target, f"all {format_size(self._policy.max_transfer)} are used up", "max_transfer")

    async def _record(self, body: dict[str, Any], own_id: str | None = None) -> None:
        """A later request on a kept connection has a record, and an id, of its own."""
        body = {"target": str(self._target).removesuffix(":0"), **body, "metadata": self._proxy.trail.metadata}
        body |= {"connection": self._id} if own_id else {}
        await self._proxy.trail.record("connection", own_id or self._id, body, self._decided_by)
        self._was_allowed |= body["decision"]["allow"]

    async def _refuse(self, denial: Denial) -> None:
        self._proxy.on_denial(denial)
        # Past the cap, only the first few refusals are recorded, or a sandbox could fill the host's disk.
        if (
            not self._was_allowed or denial.rule == "allowed_domains"
        ) and self._proxy.spent.connections <= self._policy.max_connections + wire.MOST_CONNECTIONS:
            try:
                decision = {"allow": False, "rule": denial.rule, "reason": denial.message}
                await self._record({"decision": decision}, new_id() if self._was_allowed else None)
            except AuditError:
                return
        # With no network at all, a hang-up makes every client fail, where some would take a 403 for a page.
        if self._proxy.access.entries:
            # Clients try again after a 502, and a server inside may be starting.
            status = HTTPStatus.BAD_GATEWAY if self._found_nothing_inside else HTTPStatus.FORBIDDEN
            await self._answer(status, denial.message)

    async def _answer(self, status: HTTPStatus, message: str) -> None:
        if self._exchange:
            await self._exchange.refuse(status, message)


def _as_entry(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _is_unambiguous(exchange: Exchange) -> bool:
    return domains.is_plain_path(exchange.path) and not exchange.overrides


def _may_carry(exchange: Exchange, secret: Secret, target: Target) -> bool:
    """The answer to TRACE is the request itself."""
    return exchange.method.upper() not in ("TRACE", "TRACK") and any(
        entry.allows(exchange.method, exchange.path)
        and (_is_unambiguous(exchange) if entry.path else not (entry.methods and exchange.overrides))
        for entry in domains.covering(secret.hosts, target)
    )
