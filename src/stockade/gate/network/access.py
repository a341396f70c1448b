"""What one sandbox may reach now, and how closely each connection is watched."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Address
from typing import TYPE_CHECKING, Literal, Self

from stockade import runtime
from stockade.errors import PolicyError, require_extra
from stockade.gate.network import bypass_settings
from stockade.policy import Policy, domains, secrets
from stockade.policy.domains import Target
from stockade.policy.secrets import HeaderRule, Secret
from stockade.protocol.messages import Place

if TYPE_CHECKING:
    from stockade.gate.network.authority import Authority
    from stockade.gate.network.registries import Registries

TRUST_FOLDER = "/tmp/.stockade/trust"
_BUNDLE, _JAVA_STORE = f"{TRUST_FOLDER}/roots.pem", f"{TRUST_FOLDER}/roots.p12"
_READ_THE_BUNDLE = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"),
    *("AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "DENO_CERT"),
)
_FIRST_ADDRESS, _ADDRESSES = IPv4Address("127.128.0.1"), 1 << 22  # for names, on the guest's loopback
_MOST_NAMES = 512

# A tunnel is checked to carry TLS or HTTP for its name. An opened one is decrypted, and each request checked.
Mode = Literal["tcp", "tunnel", "opened"]


@dataclass
class Lineage:
    """What a sandbox shares with its forks, whose programs trust its authorities and may ask for its old requests."""

    authorities: "list[Authority]" = field(default_factory=list)
    sent: dict[bytes, None] = field(default_factory=dict, repr=False)  # each form in which a secret has left
    # Kept apart: were a client's values scrubbed beside the operator's, the stars would show where a guess overlaps.
    sent_by_rules: dict[bytes, None] = field(default_factory=dict, repr=False)
    # The address of each name that was looked up. It is never changed in place, so no sibling learns of a later one.
    names: Mapping[str, str] = field(default_factory=dict)


def check(policy: Policy) -> None:
    """Raises what each sandbox's start would, for a missing extra or a secret's variable that is not set."""
    Access(policy, Lineage())


class Access:
    """A new one replaces it when the policy's network changes."""

    def __init__(self, policy: Policy, lineage: Lineage, found: "Registries | None" = None) -> None:
        self.lineage = lineage
        self._found = found
        self._in_env = [name for name, each in policy.secrets.items() if not isinstance(each, HeaderRule)]
        self.registries = found.targets if found else []
        self.secrets: Mapping[str, Secret] = {**(found.secrets if found else {}), **policy.secrets}
        self.entries: Sequence[str] = tuple(dict.fromkeys((*policy.allowed_domains, *map(str, self.registries))))
        self.asks = domains.ASK in self.entries
        ruled = [each.host for each in map(domains.parse_entry, self.entries) if each.is_rule]
        self.opened_hosts = {
            *ruled,
            *(domains.parse_entry(host).host for each in self.secrets.values() for host in each.hosts),
        }
        for module in ("cryptography", "wsproto") if self.opened_hosts else ():
            require_extra(module, "secrets")
        for name, secret in self.secrets.items():
            if secret.variable and not secret.at_hand():
                raise PolicyError(
                    f"secrets: {name} comes from your variable {secret.variable}. Set that to {secrets.GOOD_VALUE}."
                )

    @classmethod
    async def read(cls, policy: Policy, lineage: Lineage) -> Self:
        """With what `@pip` and `@npm` stand for at this moment."""
        if {domains.PIP, domains.NPM}.isdisjoint(policy.allowed_domains):
            return cls(policy, lineage)
        from stockade.gate.network import registries

        return cls(policy, lineage, await runtime.in_thread(lambda: registries.read(policy.allowed_domains)))

    def mode_for(self, target: Target, granted: Iterable[str] = ()) -> Mode | None:
        """None where it may not connect at all."""
        if (entry := domains.matching_entry([*self.entries, *granted], target)) is None:
            return None
        if domains.parse_entry(entry).is_rule or self.secrets_for(target):
            return "opened"
        return "tcp" if domains.parse_entry(entry).is_tcp else "tunnel"

    def secrets_for(self, target: Target) -> dict[str, Secret]:
        """Rules count only for a host with no other secret, and then only those that name it most closely."""
        found = {name: each for name, each in self.secrets.items() if domains.covering(each.hosts, target)}
        if plain := {name: each for name, each in found.items() if not isinstance(each, HeaderRule)}:
            return plain
        closest = max((each.hosts for each in found.values()), key=lambda of: (of[0][0] != "*", len(of[0])), default=())
        return {name: each for name, each in found.items() if each.hosts == closest}

    def look_up(self, name: str) -> list[Place]:
        """Where the guest should listen for a name. Its address comes from the name, so it outlasts an instance."""
        if domains.address_of(name) or not (ports := self._ports_of(name)):
            return []
        names, number = dict(self.lineage.names), zlib.crc32(name.encode())
        names.pop(name, None)
        address = self.lineage.names.get(name)
        while address is None or address in names.values():
            address, number = str(_FIRST_ADDRESS + number % _ADDRESSES), number + 1
        self.lineage = replace(self.lineage, names=dict([*names.items(), (name, address)][-_MOST_NAMES:]))
        return [(address, port, name) for port in ports]

    def places(self) -> list[Place] | None:
        """Where it listens from the start: for listed loopback addresses, and names that a client may remember."""
        if not self.entries:
            return None
        found = {(address, port): name for name, address in self.lineage.names.items() for port in self._ports_of(name)}
        for each in map(domains.parse_entry, self.entries):
            if each.host == "localhost":
                found = {("127.0.0.1", port): each.host for port in each.ports} | found
            elif (literal := domains.address_of(each.host)) and literal.is_loopback:
                found |= {(each.host, port): each.host for port in each.ports}
        return [(*key, host) for key, host in found.items()]

    def _ports_of(self, name: str) -> list[int]:
        entries = list(map(domains.parse_entry, self.entries))
        if self.asks and not domains.has_rules(self.entries, name):  # `@ask` itself has the web's ports
            return sorted({port for each in entries for port in each.ports})
        return sorted({port for each in entries if each.names(name) for port in each.ports})

    def environment(self) -> dict[str, str]:
        env = bypass_settings(self.entries) | {name: secrets.placeholder(name) for name in self._in_env}
        if self._found:
            env |= self._found.env
        if self._opens_tls or (self._found and self._found.roots):
            env |= dict.fromkeys(_READ_THE_BUNDLE, _BUNDLE)
        if self._opens_tls:
            env["JAVA_TOOL_OPTIONS"] = f"-Djavax.net.ssl.trustStore={_JAVA_STORE}"
        return env

    @property
    def _opens_tls(self) -> bool:
        return bool(self.opened_hosts or self.lineage.authorities)

    @property
    def has_files(self) -> bool:
        return self._opens_tls or self._found is not None

    def files(self) -> dict[str, bytes]:
        """For the guest: the host's roots, those that vouch for the opened hosts, and npm's settings. It blocks."""
        files, roots = (self._found.files, self._found.roots) if self._found else ({}, b"")
        if not self._opens_tls:
            return {**files, _BUNDLE: roots}
        from stockade.gate.network import authority

        known = self.lineage.authorities
        if new := self.opened_hosts - {host for each in known for host in each.hosts}:
            self.lineage = replace(self.lineage, authorities=[*known, authority.Authority(new)])
        bundle, for_java = authority.trust_stores(self.lineage.authorities)
        return {**files, _BUNDLE: bundle + roots, _JAVA_STORE: for_java}
