"""What a client may ask of a sandbox, as it makes one or changes its network."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from stockade.server.api.access import CamelModel
from stockade.server.config import Narrowing
from stockade.server.problems import Problem, not_offered
from stockade.server.stores.vault import Rules

Seconds = Annotated[int, Field(ge=0, lt=1 << 31)]
Lifetime = Annotated[int, Field(ge=1, lt=1 << 31)]
Retention = Annotated[int, Field(ge=1, le=100 * 366 * 86400)]
_Host = Annotated[str, Field(max_length=300)]
Entries = Annotated[list[_Host], Field(max_length=1000)]

_FEATURES = {"mcp": "the MCP gateway", "iam": "IAM tokens"}
# These ask for nothing here: each sandbox has a token, and a pause fails if the guest does not answer.
_WITHOUT_EFFECT = ("secure", "requireHealthyGuest")


class Options(CamelModel):
    model_config = ConfigDict(extra="allow")

    def refuse_the_rest(self) -> None:
        """An option that we do not know may be a protection, so it cannot be passed over."""
        for name, value in (self.model_extra or {}).items():
            if (value or (name == "mcp" and value is not None)) and name not in _WITHOUT_EFFECT:
                raise not_offered(_FEATURES.get(name, f"the option {name[:50]!r}"))


class Transform(Options):
    headers: dict[_Host, str] | None = None


class Rule(Options):
    transform: Transform | None = None


class Egress(Options):
    allow_out: Entries | None = None
    deny_out: Entries | None = None
    rules: dict[_Host, list[Rule]] | None = None

    def applied_to(self, narrowing: Narrowing, internet: bool | None) -> Narrowing:
        self.refuse_the_rest()
        return dataclasses.replace(narrowing, internet=internet, allow_out=self.allow_out, deny_out=self.deny_out or ())

    def headers(self) -> Rules:
        found: dict[str, dict[str, str]] = {}
        for host, rule in ((host, rule) for host, rules in (self.rules or {}).items() for rule in rules):
            transform = rule.transform or Transform()
            rule.refuse_the_rest()
            transform.refuse_the_rest()
            for name, value in (transform.headers or {}).items():
                found.setdefault(host.lower(), {})[name.lower()] = value.strip(" \t")
        return found


class NetworkUpdate(Egress):
    allow_internet_access: Annotated[bool | None, Field(alias="allow_internet_access")] = None


class Network(Egress):
    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None
    mask_request_host: Annotated[str, Field(pattern=r"^[A-Za-z0-9.${}-]{1,253}(:([0-9]{1,5}|\$\{PORT\}))?$")] | None = (
        None
    )


class AutoResume(CamelModel):
    enabled: bool = False


class VolumeAt(CamelModel):
    name: Annotated[str, Field(max_length=200)]
    path: Annotated[str, Field(pattern="^/", max_length=1000)]


class NewSandbox(Options):
    template_id: Annotated[str, Field(alias="templateID", max_length=200, examples=["base"])]
    timeout: Lifetime | None = None
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    cpu_count: Annotated[int, Field(ge=1, lt=1 << 31)] | None = None
    memory_mb: Annotated[int | None, Field(alias="memoryMB", ge=32, lt=1 << 31)] = None
    allow_internet_access: Annotated[bool | None, Field(alias="allow_internet_access")] = None
    network: Network | None = None
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Retention | None = None
    volume_mounts: Annotated[list[VolumeAt], Field(max_length=16)] | None = None

    def narrowing(self, inherited: Narrowing) -> Narrowing:
        """`inherited` is that of a snapshot's sandbox, of which the size counts."""
        self.refuse_the_rest()
        size = Narrowing(
            lifetime=self.timeout,
            cpus=self.cpu_count or inherited.cpus,
            memory=(self.memory_mb and self.memory_mb << 20) or inherited.memory,
            variables=list(self.env_vars or ()),
        )
        return (self.network or Network()).applied_to(size, self.allow_internet_access)

    def for_the_record(self) -> dict[str, Any]:
        network, resumes_itself = self.network or Network(), bool(self.auto_resume and self.auto_resume.enabled)
        if network.expose_localhost_ports is False:
            raise not_offered("keeping loopback ports from get_host()", "Use allow_public_traffic=False.")
        on_timeout: Literal["kill", "pause", "keep files"] = "kill"
        if self.auto_pause:
            on_timeout = "keep files" if self.auto_pause_memory is False else "pause"
        if resumes_itself and on_timeout == "keep files":
            raise Problem(400, "A sandbox that keeps only its files at a pause cannot resume by itself.")
        return {
            "is_public": network.allow_public_traffic is not False,
            "host_mask": network.mask_request_host,
            "on_timeout": on_timeout,
            "resumes_itself": resumes_itself,
            "retention": self.paused_retention_seconds,
        }
