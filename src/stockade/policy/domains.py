"""Which hosts and addresses `allowed_domains` lets a sandbox reach. Pure functions: nothing here connects."""

import fnmatch
import functools
import ipaddress
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

ASK = "@ask"  # an unlisted host is put to the approver
PIP, NPM = "@pip", "@npm"  # the registries in the user's own settings
_SHORTHANDS = (PIP, NPM, ASK)
WEB_PORTS = (80, 443)
_ENTRY = re.compile(
    r"(?:(?P<methods>[A-Za-z]+(?:, ?[A-Za-z]+)*) +)?(?P<tcp>tcp://)?(?P<place>[^/ ]+)(?P<path>/[!-~]*)?"
)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_PLAIN_PATH = re.compile(r"/(?:[A-Za-z0-9._~!$&'()*+,=:@/-]|%[0-9A-Fa-f]{2})*")
_LONGEST_PATH = 8192  # as servers have it. Normalising one can take the square of its length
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


class HostEntry(NamedTuple):
    text: str
    host: str
    port: int | None
    methods: tuple[str, ...] = ()
    path: str | None = None
    is_tcp: bool = False

    @property
    def is_rule(self) -> bool:
        return bool(self.methods or self.path)

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.port,) if self.port else WEB_PORTS

    def names(self, host: str) -> bool:
        """`*.name` covers what is below the name, not the name itself."""
        return self.host in ("*", host) or (self.host.startswith("*.") and host.endswith(self.host[1:]))

    def allows(self, method: str, path: str) -> bool:
        """`*` stands for part of one segment, and at the end for all the rest. GET covers HEAD."""
        if self.methods and method not in self.methods and not (method == "HEAD" and "GET" in self.methods):
            return False
        if self.path is None:
            return True
        wanted, given = self.path.split("/"), path.split("/")
        given = given[: len(wanted)] if self.path.endswith("*") else given
        return len(given) == len(wanted) and all(fnmatch.fnmatchcase(*pair) for pair in zip(given, wanted, strict=True))


def is_plain_path(path: str) -> bool:
    """False for one that two servers could read as different paths, however often they decode it."""
    if len(path) > _LONGEST_PATH or not _PLAIN_PATH.fullmatch(path) or "//" in path:
        return False
    try:
        segments = [unicodedata.normalize("NFKC", unquote(each, errors="strict")) for each in path.split("/")]
    except UnicodeDecodeError:
        return False
    return not any(re.search(r"[/\\%;?#]|^[. ]+$", each) or not each.isprintable() for each in segments)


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
        return parse_entry(" ".join(value.split())).text
    except ValueError:
        raise ValueError(
            f"{value!r} is not `name`, `*.name`, `name:port`, `ip:port`, `*`, `GET name/path/*`, `tcp://name:port` or "
            f"{', '.join(_SHORTHANDS)}; leave out https:// and any query"
        ) from None


@functools.lru_cache(maxsize=4096)
def parse_entry(text: str) -> HostEntry:
    if text in _SHORTHANDS:
        return HostEntry(text, text, None)
    if not (match := _ENTRY.fullmatch(text)):
        raise ValueError
    place, path, is_tcp = match["place"], match["path"], bool(match["tcp"])
    host, port = _split(f"[{place}]" if ":" in place and address_of(place) is not None else place)
    if host.startswith("*.") and address_of(host[2:]) is None:
        host = "*." + normal_host(host[2:])
    elif host != "*":
        host = normal_host(host)
    methods = tuple(re.findall(r"\w+", (match["methods"] or "").upper()))
    # A lone slash is how a URL is pasted, and `10.0.0.0/8` a network. Neither means that one path.
    is_mistaken = not methods and (path == "/" or (address_of(host) is not None and (path or "")[1:].isdigit()))
    if is_mistaken or not set(methods) <= set(_METHODS) or (path and not is_plain_path(path)):
        raise ValueError
    if is_tcp and (methods or path or not port):
        raise ValueError
    authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
    return HostEntry(
        f"{','.join(methods)} {'tcp://' * is_tcp}{authority}{path or ''}".strip(), host, port, methods, path, is_tcp
    )


def covering(entries: Iterable[str], target: Target) -> list[HostEntry]:
    """Those that allow the target. Where its host has an entry with a method or a path, only such entries count."""
    found = [each for each in map(parse_entry, entries) if each.names(target.host)]
    return [each for each in [rule for rule in found if rule.is_rule] or found if target.port in each.ports]


def has_rules(entries: Iterable[str], host: str) -> bool:
    return any(each.is_rule and each.names(host) for each in map(parse_entry, entries))


def evades_rule(entries: Iterable[str], target: Target, address: Address) -> bool:
    """Whether the target would be a way round a rule for its address. Anyone can point a name at an address."""
    rules = [
        each for each in map(parse_entry, entries) if each.is_rule and each.host != "*" and target.port in each.ports
    ]
    return any(each.host == str(address) for each in rules) and not any(each.names(target.host) for each in rules)


def matching_entry(entries: Iterable[str], target: Target) -> str | None:
    """The narrowest entry that allows the target."""
    found = covering(entries, target)
    return (
        min(found, key=lambda each: (not each.is_tcp, each.host.startswith("*"), -len(each.text))).text
        if found
        else None
    )


def is_any_host(entry: str) -> bool:
    return parse_entry(entry).host == "*"


def is_listed_literally(entries: Iterable[str], address: Address, port: int) -> bool:
    return any(each.host == str(address) and port in each.ports for each in map(parse_entry, entries))


def may_connect(entries: Iterable[str], address: Address, port: int) -> bool:
    """For an address that an allowed target resolved to."""
    return is_public(address) or is_listed_literally(entries, address, port)


def _split(authority: str) -> tuple[str, int | None]:
    match = _AUTHORITY.fullmatch(authority)
    if not match or (match["port"] and not 0 < int(match["port"]) < 65536):
        raise ValueError("not a host and port")
    return match["v6"] or match["host"], int(match["port"]) if match["port"] else None
