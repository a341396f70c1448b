"""What one sandbox may reach now, and how closely each connection is watched."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from stockade.errors import PolicyError, require_extra
from stockade.gate.network import bypass_settings
from stockade.policy import Policy, domains, secrets
from stockade.policy.domains import Target
from stockade.policy.secrets import Secret

if TYPE_CHECKING:
    from stockade.gate.network.authority import Authority

TRUST_FOLDER = "/tmp/.stockade/trust"
_BUNDLE, _JAVA_STORE = f"{TRUST_FOLDER}/roots.pem", f"{TRUST_FOLDER}/roots.p12"
_READ_THE_BUNDLE = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"),
    *("AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "DENO_CERT"),
)

# A tunnel is checked to carry TLS or HTTP for its name. An opened one is decrypted, and each request checked.
Mode = Literal["tcp", "tunnel", "opened"]


@dataclass
class Lineage:
    """What a sandbox shares with its forks, whose programs trust its authorities and may ask for its old requests."""

    authorities: "list[Authority]" = field(default_factory=list)
    sent: dict[bytes, None] = field(default_factory=dict, repr=False)  # each form in which a secret has left


class Access:
    """A new one replaces it when the policy's network changes."""

    def __init__(self, policy: Policy, lineage: Lineage) -> None:
        self.lineage = lineage
        self.secrets: Mapping[str, Secret] = policy.secrets
        self.entries: Sequence[str] = policy.allowed_domains
        self.asks = domains.ASK in self.entries
        ruled = [each.host for each in map(domains.parse_entry, self.entries) if each.is_rule]
        self.opened_hosts = {
            *ruled,
            *(domains.parse_entry(host).host for each in self.secrets.values() for host in each.hosts),
        }
        for module in ("cryptography", "wsproto") if self.opened_hosts else ():
            require_extra(module, "secrets")
        for name, secret in self.secrets.items():
            if secret.variable and callable(source := secret.source()):
                try:
                    secrets.checked(source())
                except ValueError as error:
                    raise PolicyError(
                        f"secrets: {name} comes from your variable {secret.variable}, and {error}."
                    ) from None

    def mode_for(self, target: Target, granted: Iterable[str] = ()) -> Mode | None:
        """None where it may not connect at all."""
        if (entry := domains.matching_entry([*self.entries, *granted], target)) is None:
            return None
        if domains.parse_entry(entry).is_rule or self.secrets_for(target):
            return "opened"
        return "tcp" if domains.parse_entry(entry).is_tcp else "tunnel"

    def secrets_for(self, target: Target) -> dict[str, Secret]:
        return {name: each for name, each in self.secrets.items() if domains.covering(each.hosts, target)}

    def environment(self) -> dict[str, str]:
        env = bypass_settings(self.entries) | {name: secrets.placeholder(name) for name in self.secrets}
        if self.opened_hosts or self.lineage.authorities:
            env |= dict.fromkeys(_READ_THE_BUNDLE, _BUNDLE) | {
                "JAVA_TOOL_OPTIONS": f"-Djavax.net.ssl.trustStore={_JAVA_STORE}"
            }
        return env

    def trust_files(self) -> dict[str, bytes]:
        """For the guest: the host's public roots, and those that vouch for the opened hosts. It blocks."""
        if not (self.opened_hosts or self.lineage.authorities):
            return {}
        from stockade.gate.network import authority

        known = self.lineage.authorities
        if new := self.opened_hosts - {host for each in known for host in each.hosts}:
            self.lineage = Lineage([*known, authority.Authority(new)], self.lineage.sent)
        return dict(zip((_BUNDLE, _JAVA_STORE), authority.trust_stores(self.lineage.authorities), strict=True))
