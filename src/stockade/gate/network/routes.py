"""Turns an allowed name into a checked address, and connects to that address or through the host's own proxy."""

import asyncio
import base64
import socket
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import SplitResult, unquote, urlsplit

from stockade import runtime
from stockade.gate.network.endpoints import Refused
from stockade.policy import domains
from stockade.policy.domains import Address, Target

_CONNECT_TIMEOUT = 10
_MOST_ADDRESSES = 4

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class Route:
    target: Target
    entry: str  # of allowed_domains
    addresses: Sequence[Address]
    upstream: SplitResult | None

    @property
    def upstream_headers(self) -> list[tuple[bytes, bytes]] | None:
        if self.upstream is None:
            return None
        if self.upstream.username is None:
            return []
        login = f"{unquote(self.upstream.username)}:{unquote(self.upstream.password or '')}"
        return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login.encode()))]


async def find_route(allowed: Sequence[str], target: Target, scheme: str, is_users_own: bool = False) -> Route:
    """A name that is not allowed is never looked up, since the look-up itself would carry data out."""
    entry = domains.matching_entry(allowed, target)
    if entry is None:
        raise unlisted(allowed, target)
    upstream = _upstream_for(target, scheme)
    try:
        found = await resolve(target)
    except OSError:
        # Behind a proxy a host often has no DNS. Under `*` that would leave any inner name unchecked.
        if upstream is None or domains.is_any_host(entry):
            raise
        return Route(target, entry, [], upstream)
    usable = [address for address in found if may_reach(allowed, target, address, is_users_own)]
    # An upstream proxy chooses among the addresses itself, so all of them have to pass.
    if not usable or (upstream and usable != found):
        address = next(each for each in found if each not in usable)
        refused, rule = Target(str(address), target.port), domains.parse_entry(entry)
        if domains.evades_rule(allowed, target, address):
            raise Refused(target, f"its address is {refused}, which has a rule, and this name has none of its own")
        why = f"its address is not a public one, and {refused} is not listed literally"
        # The bare address would be a way round the name's rule.
        missing = [f"{','.join(rule.methods)} {each}{rule.path or ''}".strip() for each in entry_for(refused)]
        raise Refused(target, why, missing=missing)
    return Route(
        target, entry, usable[:_MOST_ADDRESSES], None if all(each.is_loopback for each in usable) else upstream
    )


def entry_for(target: Target) -> list[str]:
    """The entry that would allow it, unless that should not be suggested: a cloud's metadata is link-local."""
    if (address := domains.address_of(target.host)) is None:
        return [target.host if target.port in (0, *domains.WEB_PORTS) else str(target)]
    return [] if address.is_link_local else [str(target)]


def unlisted(allowed: Sequence[str], target: Target) -> Refused:
    """Port 0 stands for a look-up."""
    instead = f"the allowed hosts are {', '.join(allowed)[:1000]}" if allowed else "this sandbox has no network"
    missing = [] if target.port and domains.has_rules(allowed, target.host) else entry_for(target)
    return Refused(target if target.port else target.host, instead, missing=missing)


async def resolve(target: Target) -> list[Address]:
    if (literal := domains.address_of(target.host)) is not None:
        return [literal]
    answers = await runtime.in_thread(lambda: socket.getaddrinfo(*target, type=socket.SOCK_STREAM))
    found = [domains.address_of(str(answer[4][0])) for answer in answers]
    return [address for address in dict.fromkeys(found) if address is not None]


async def connect(route: Route, tunnel: bool) -> Streams:
    if route.upstream:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            return await _connect_upstream(route, route.upstream, tunnel)
    failure: OSError = ConnectionError("it has no address")
    for address in route.addresses:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                return await asyncio.open_connection(str(address), route.target.port)
        except OSError as error:
            failure = error
    raise failure


def may_reach(allowed: Sequence[str], target: Target, address: Address, is_users_own: bool) -> bool:
    """A registry in the user's own settings may have a private address."""
    if domains.evades_rule(allowed, target, address):
        return False
    return (is_users_own and not address.is_link_local) or may_connect(allowed, address, target.port)


def may_connect(allowed: Sequence[str], address: Address, port: int) -> bool:
    if domains.is_listed_literally(allowed, address, port):
        return True
    return domains.may_connect(allowed, address, port) and not _is_our_own(address)


def has_upstream() -> bool:
    return not urllib.request.getproxies().keys().isdisjoint(("http", "https", "all"))


def _is_our_own(address: Address) -> bool:
    """The host's public address leads to its own services, past any outer firewall. This sends no packet."""
    try:
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM) as probe:
            probe.connect((str(address), 9))
            return domains.address_of(probe.getsockname()[0]) == address
    except OSError:
        return False


def _upstream_for(target: Target, scheme: str) -> SplitResult | None:
    proxies = urllib.request.getproxies()
    setting = proxies.get(scheme) or proxies.get("all")
    if not setting or urllib.request.proxy_bypass(str(target)):
        return None
    try:
        upstream = urlsplit(setting if "://" in setting else f"http://{setting}")
        if upstream.scheme in ("http", "https") and upstream.hostname and upstream.port != 0:
            return upstream
    except ValueError:
        pass
    # The setting may hold a password, so the message leaves it out.
    raise ConnectionError(f"the host's {scheme}_proxy setting is not an http:// or https:// URL")


async def _connect_upstream(route: Route, upstream: SplitResult, tunnel: bool) -> Streams:
    secure = upstream.scheme == "https"
    try:
        reader, writer = await asyncio.open_connection(
            upstream.hostname, upstream.port or (443 if secure else 80), ssl=secure or None
        )
    except OSError as error:
        raise ConnectionError(f"the host's own proxy cannot be reached ({type(error).__name__})") from error
    if not tunnel:
        return reader, writer
    try:
        authority = str(route.target).encode()
        headers = b"".join(b"%s: %s\r\n" % header for header in [(b"Host", authority), *(route.upstream_headers or ())])
        writer.write(b"CONNECT %s HTTP/1.1\r\n%s\r\n" % (authority, headers))
        status = b"".join((await reader.readuntil(b"\r\n\r\n")).split()[1:2])
        if status != b"200":
            raise ConnectionError(f"the host's own proxy answered {status[:3].decode('latin-1')!a}")
    except BaseException as error:
        writer.transport.abort()
        if isinstance(error, EOFError | asyncio.LimitOverrunError):
            raise ConnectionError("the host's own proxy gave no proper answer") from error
        raise
    return reader, writer
