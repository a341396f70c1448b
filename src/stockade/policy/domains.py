"""Which hosts and addresses `allowed_domains` lets a sandbox reach. Pure functions: nothing here connects."""

import functools
import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_WEB_PORTS = (80, 443)
_AUTHORITY = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<host>[^:\[\]]+))(?::(?P<port>[0-9]{1,5}))?")
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
# A resolver reads 2130706433 and 0x7f.1 as addresses.
_NUMERIC_LABEL = re.compile(r"[0-9]+|0x[0-9a-f]*")

# Spelled out, because ipaddress.is_global differs between Python versions.
_NOT_PUBLIC = [
    ipaddress.ip_network(each)
    for each in (
        *("0.0.0.0/8", "127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),
        *("169.254.0.0/16", "168.63.129.16/32"),  # link-local and cloud metadata
        *("192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24"),
        "224.0.0.0/3",  # multicast, reserved and broadcast
        *("2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20"),  # tunnels that embed IPv4, and documentation
    )
]
_PUBLIC_V6 = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Target(NamedTuple):
    host: str  # a lower-case ASCII name, or an address in its standard form
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def address_of(host: str) -> Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_public(address: Address) -> bool:
    if address in _NAT64:
        return is_public(ipaddress.IPv4Address(int(address) & 0xFFFF_FFFF))
    if address.version == 6 and address not in _PUBLIC_V6:
        return False
    return not any(address in network for network in _NOT_PUBLIC)


def normal_host(host: str) -> str:
    """One spelling for each host, so that comparing them is safe. Raises ValueError for what is not a host."""
    if "%" not in host and (address := address_of(host)) is not None:
        return str(address)
    name = host.removesuffix(".").lower()
    if not name.isascii():
        name = name.encode("idna").decode()
    if len(name) > 253 or not _NAME.fullmatch(name) or _NUMERIC_LABEL.fullmatch(name.rpartition(".")[2]):
        raise ValueError("not a host name")
    return name


def parse_target(authority: str, default_port: int) -> Target:
    host, port = _split(authority)
    return Target(normal_host(host), port or default_port)


def read_entry(value: object) -> str:
    """An entry of `allowed_domains`, in its standard spelling."""
    try:
        if not isinstance(value, str):
            raise ValueError
        host, port = _split(value.strip() if address_of(value) is None or ":" not in value else f"[{value}]")
        if host.startswith("*.") and address_of(host[2:]) is None:
            host = "*." + normal_host(host[2:])
        elif host != "*":
            host = normal_host(host)
    except ValueError:
        raise ValueError(
            f"{value!r} is not `name`, `*.name`, `name:port`, `ip:port` or `*`; leave out any scheme and path"
        ) from None
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def matching_entry(entries: Iterable[str], target: Target) -> str | None:
    """The narrowest entry that allows the target. `*.name` covers what is below the name, not the name itself."""
    found = []
    for entry in entries:
        host, port = _split_entry(entry)
        covers = host in ("*", target.host) or (host.startswith("*.") and target.host.endswith(host[1:]))
        if covers and target.port in ((port,) if port else _WEB_PORTS):
            found.append(entry)
    return min(found, key=lambda entry: (entry.startswith("*"), -len(entry)), default=None)


def is_any_host(entry: str) -> bool:
    return entry.partition(":")[0] == "*"


def is_listed_literally(entries: Iterable[str], address: Address, port: int) -> bool:
    entry = matching_entry(entries, Target(str(address), port))
    return entry is not None and not entry.startswith("*")


def may_connect(entries: Iterable[str], address: Address, port: int) -> bool:
    """For an address that an allowed target resolved to."""
    return is_public(address) or is_listed_literally(entries, address, port)


def _split(authority: str) -> tuple[str, int | None]:
    match = _AUTHORITY.fullmatch(authority)
    if not match or (match["port"] and not 0 < int(match["port"]) < 65536):
        raise ValueError("not a host and port")
    return match["v6"] or match["host"], int(match["port"]) if match["port"] else None


_split_entry = functools.lru_cache(maxsize=4096)(_split)
