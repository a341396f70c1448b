"""A credential that the guest may use and never holds."""

import copy
import hashlib
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from stockade.errors import PolicyError
from stockade.policy import domains, values

# A server takes these as credentials, and so does not show them to others. `User-Agent`, for one, is often shown.
CREDENTIAL_HEADERS = frozenset(
    {"authorization", "api-key", "apikey", "x-api-key", "x-goog-api-key", "private-token", "job-token", "x-auth-token"}
    | {"x-access-token", "x-vault-token", "dd-api-key", "dd-application-key", "ocp-apim-subscription-key"}
)
_FRAMING_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "upgrade")
# Some servers let these stand for the method or the path.
OVERRIDES = r"x[-_](http[-_]method([-_]override)?|method[-_]override|original[-_]ur[il]|rewrite[-_]url)"
_NO_RULE_SETS = re.compile(rf"{OVERRIDES}|keep-alive|proxy-.*|te|trailer|expect|sec-websocket-.*", re.IGNORECASE)
_VARIABLE = re.compile(r"[A-Za-z_]\w{0,99}", re.ASCII)
_VALUE = re.compile(r"[ -~]{4,8192}")
GOOD_VALUE = "one line of 4 to 8,192 ASCII characters"
_MOST_SECRETS = 100

Source = str | Callable[[], str | Awaitable[str]]


class Secret:
    """`value` is text, or a function that gives it for each request. `hosts` are entries as in `allowed_domains`.

    `headers` names further headers that carry it, besides `Authorization` and the usual ones for API keys.
    """

    __slots__ = ("_source", "allows_hosts", "headers", "hosts", "variable")

    def __init__(self, value: Source, hosts: Sequence[str], *, headers: Sequence[str] = ()) -> None:
        try:
            if isinstance(hosts, str):  # it may be the value, in the wrong place
                raise ValueError("`hosts` must be a list")
            self.hosts = values.items(hosts, _host)
            self.headers = values.items(headers, _header)
            if not self.hosts:
                raise ValueError("it needs at least one host")
            source = value if callable(value) else checked(value)
        except ValueError as error:
            raise PolicyError(f"Secret: {error}.") from None
        self._source: Callable[[], Source] = lambda: source  # a tool that shows attributes would show it
        self.variable: str | None = None  # of the host's, that it is read from
        self.allows_hosts = True  # until set_network() replaces them

    @classmethod
    def from_env(cls, variable: str, hosts: Sequence[str], *, headers: Sequence[str] = ()) -> "Secret":
        """Its value is whatever your own `variable` holds at each request."""
        self = cls(lambda: os.environ.get(variable, ""), hosts, headers=headers)
        self.variable = _name(variable)
        # The hosts are shown to the guest and logged, and many a token is a valid name.
        if os.environ.get(variable, "").strip().lower() in self.hosts:
            raise PolicyError(f"Secret: the value of {variable} is given as its host. Name the hosts that may get it.")
        return self

    def source(self) -> Source:
        return self._source()

    def at_hand(self) -> str | None:
        """The value, if there is a good one that takes no function of the caller's."""
        try:
            return checked(os.environ.get(self.variable) if self.variable else self.source())
        except ValueError:
            return None

    def without_hosts_allowed(self) -> "Secret":
        other = copy.copy(self)
        other.allows_hosts = False
        return other

    def to_dict(self) -> dict[str, Any]:
        """All but its value."""
        return {
            "hosts": list(self.hosts),
            "headers": list(self.headers),
            "variable": self.variable,
            "allows_hosts": self.allows_hosts,
        }

    def __repr__(self) -> str:
        return f"Secret(hosts={list(self.hosts)!r})"

    def __eq__(self, other: object) -> bool:
        """Two that read the same variable are alike. No value is ever compared."""
        return self is other or (
            isinstance(other, Secret) and bool(self.variable) and self.to_dict() == other.to_dict()
        )

    def __hash__(self) -> int:
        return hash(self.hosts)

    def __copy__(self) -> "Secret":
        other = object.__new__(type(self))
        for name in {*Secret.__slots__, *self.__slots__}:
            setattr(other, name, getattr(self, name))
        return other

    def __deepcopy__(self, memo: object) -> "Secret":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Secret cannot be pickled, since that would write its value down.")


class Filled(NamedTuple):
    text: str
    secrets: Mapping[str, str]  # those in it, by name


class HeaderRule(Secret):
    """Sets a header of each request to its host, as the server's clients ask. The guest holds no placeholder."""

    __slots__ = ("fill", "only_for")

    def __init__(self, host: str, header: str, fill: Callable[[], Filled | None], only_for: str | None) -> None:
        """`fill` gives None once a secret is gone. With `only_for`, a request gets the header only by sending that."""
        if _NO_RULE_SETS.fullmatch(header):
            raise PolicyError(f"A rule cannot set {header}, which decides where a request goes or how it is framed.")
        super().__init__(lambda: "", [host], headers=[header])
        self.fill, self.only_for, self.allows_hosts = fill, only_for, False


def checked(value: object) -> str:
    """A token that was read from a file often ends in a newline. No message quotes it."""
    if not isinstance(value, str) or not _VALUE.fullmatch(value.strip()):
        raise ValueError(f"its value must be {GOOD_VALUE}")
    return value.strip()


def placeholder(name: str) -> str:
    """It is worth nothing outside, so it can be the same in every sandbox, and in files that outlast one."""
    return f"stockade-secret-{hashlib.sha256(name.encode()).hexdigest()[:24]}"


def read_secrets(given: object) -> dict[str, Secret]:
    """A file gives each as a list of hosts or a table, and the value comes from the variable of that name."""
    pairs = list(given.items()) if isinstance(given, Mapping) else given
    if not isinstance(pairs, list) or len(pairs) > _MOST_SECRETS or not all(isinstance(each, tuple) for each in pairs):
        raise PolicyError(f'secrets: expected up to {_MOST_SECRETS} such as {{"TOKEN": Secret(value, hosts=[...])}}.')
    found: dict[str, Secret] = {}
    for name, each in pairs:
        if _name(name) in found:
            raise PolicyError(f"secrets: {name} is given twice. List all its hosts in one.")
        found[name] = (
            each if isinstance(each, Secret) else _from_table(name, {"hosts": each} if isinstance(each, list) else each)
        )
    return found


def parse_secret(text: str) -> tuple[str, list[str]]:
    """As the command line gives one. A comma that follows a method parts methods, not hosts."""
    name, _, hosts = text.partition("=")
    if not _VARIABLE.fullmatch(name) or not hosts:
        raise PolicyError("--secret: expected NAME=HOST[,HOST]. The value comes from your own variable NAME.")
    return name, re.findall(r"(?:[A-Z]+,)*[^,]+", hosts)


def _from_table(name: str, table: object) -> Secret:
    if (
        not isinstance(table, dict)
        or "hosts" not in table
        or table.keys() - {"hosts", "headers", "variable", "allows_hosts"}
    ):
        raise PolicyError(
            f"secrets: {name} must be a Secret, a list of hosts, or a table of `hosts`, `headers` and `variable`. "
            "A file never holds the value: it comes from your own variable."
        )
    try:
        secret = Secret.from_env(table.get("variable") or name, table["hosts"], headers=table.get("headers", ()))
    except PolicyError as error:
        raise PolicyError(f"secrets: {name}: {str(error).partition(': ')[2]}") from None
    return secret if table.get("allows_hosts", True) else secret.without_hosts_allowed()


def _name(name: object) -> str:
    if not isinstance(name, str) or not _VARIABLE.fullmatch(name):
        raise PolicyError("secrets: each name must be that of an environment variable, such as GITHUB_TOKEN.")
    return name


def _host(value: object) -> str:
    try:
        entry = domains.parse_entry(domains.read_entry(value))
    except ValueError:  # which would quote it, and it may be the value in the wrong place
        raise ValueError("each of `hosts` must be such as `api.example.org` or `GET api.example.org/v1/*`") from None
    if entry.is_tcp or entry.host.startswith("@"):
        raise ValueError("a secret is swapped only in HTTPS, for hosts that you name")
    if entry.host == "*" or (entry.host.startswith("*.") and entry.host.count(".") < 2):
        raise ValueError(f"`{entry.host}` would hand it to anyone who has a server; name the hosts")
    return entry.text


def _header(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9-]+", value) or value.lower() in _FRAMING_HEADERS:
        raise ValueError("each of `headers` must be the name of a header that carries credentials")
    return value.lower()
