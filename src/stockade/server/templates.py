"""A template is the operator's name for a policy and a backend. A client can narrow it, and never widen it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stockade.backends.base import Backend
from stockade.gate.network import routes
from stockade.gate.screening import runs_code
from stockade.policy import Policy, domains
from stockade.policy.values import format_size
from stockade.rules import variable_refusal
from stockade.server.problems import Problem, not_offered

_SDK_LIFETIME = 300  # what the SDKs expect where they ask for none
_EVERYTHING = "0.0.0.0/0"


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """What a client asks of a new sandbox. None leaves it to the template."""

    lifetime: float | None = None
    cpus: float | None = None
    memory: int | None = None
    internet: bool | None = None
    allow_out: Sequence[str] | None = None
    deny_out: Sequence[str] = ()
    variables: Sequence[str] = ()  # the names in its `env`


@dataclass(frozen=True, kw_only=True)
class Template:
    name: str
    policy: Policy
    backend: Backend
    image: str | None = None
    desktop: bool = False

    @property
    def usual_lifetime(self) -> float:
        return min(_SDK_LIFETIME, self.policy.lifetime)

    def narrowed(self, wishes: Wishes) -> Policy:
        policy = self.policy
        keys: dict[str, Any] = {"lifetime": self.usual_lifetime}
        if wishes.lifetime is not None:
            self._check("timeout", wishes.lifetime, policy.max_lifetime, f"{policy.max_lifetime:g} s")
            keys["lifetime"] = wishes.lifetime
        if wishes.cpus is not None:
            self._check("cpuCount", wishes.cpus, math.ceil(policy.cpus), f"{policy.cpus:g}")
            keys["cpus"] = min(wishes.cpus, policy.cpus)
        if wishes.memory is not None:
            self._check("memoryMB", wishes.memory, policy.memory, format_size(policy.memory))
            keys["memory"] = wishes.memory
        keys["allowed_domains"] = self._domains(wishes)
        self._check_variables(wishes.variables)
        return policy.replace(**keys)

    def _check_variables(self, names: Sequence[str]) -> None:
        """The gate judges a call's variables. It trusts the sandbox's own, which here come from the client too."""
        for name in filter(runs_code, names):
            message = f"envVars cannot hold {name[:60]!r}, which would run code that is neither reviewed nor recorded."
            raise Problem(400, f"{message} Give it in the `envs` of a call.", reason="policy")
        if self.policy.commands is not None and (refusal := variable_refusal(names, self.policy.commands)):
            raise Problem(400, f"envVars: {refusal[1]}", reason="policy")

    def _check(self, field: str, asked: float, most: float, shown: str) -> None:
        if asked > most:
            raise self._too_wide(f"{field} can be at most {shown}")

    def _domains(self, wishes: Wishes) -> Sequence[str]:
        """`internet=True` is the SDKs' default, so it means whatever the template allows."""
        if any(entry != _EVERYTHING for entry in wishes.deny_out):
            instead = f"Deny {_EVERYTHING}, and list what the sandbox needs in allow_out."
            raise not_offered("denying single addresses", instead)
        if wishes.internet is False:
            return ()
        if not wishes.allow_out:
            return () if wishes.deny_out else self.policy.allowed_domains
        return [self._allowed(entry) for entry in wishes.allow_out]

    def _allowed(self, asked: str) -> str:
        try:
            entry = domains.read_entry(asked)
        except ValueError as error:
            raise Problem(400, f"network.allowOut: {str(error)[:400]}.") from None
        if not domains_cover(self.policy.allowed_domains, entry):
            allowed = ", ".join(self.policy.allowed_domains) or "no network"
            if routes.has_upstream() and any(map(domains.is_any_host, self.policy.allowed_domains)):
                allowed += " (behind this host's proxy, `*` covers no name: the operator has to list it)"
            raise self._too_wide(f"network.allowOut cannot hold {entry}, since the template allows {allowed}")
        return entry

    def _too_wide(self, what: str) -> Problem:
        message = f"A client can narrow the template {self.name!r} but not widen it: {what}."
        return Problem(400, message, reason="wider_than_template")


def domains_cover(allowed: Sequence[str], entry: str) -> bool:
    """Whether all that `entry` lets a sandbox reach could be reached under `allowed` too."""
    host, colon, port = entry.rpartition(":")
    if not colon or not port.isdigit():
        host, port = entry, ""
    host = host.strip("[]")
    address = domains.address_of(host)
    for each in (int(port),) if port else (80, 443):
        # Listing a private address, or the host's own, is what opens it, so a wildcard does not cover one.
        if address is not None and not routes.may_connect(allowed, address, each):
            return False
        # A wildcard is matched as a name, which only the same wildcard or a wider one covers.
        covering = domains.matching_entry(allowed, domains.Target(host, each))
        if covering is None:
            return False
        # A listed name that we cannot resolve goes to an upstream proxy unchecked, which `*` does not allow.
        if address is None and host != "*" and domains.is_any_host(covering) and routes.has_upstream():
            return False
    return True
