"""The requests and replies of the control plane."""

import math
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from stockade.server.api.schema import CamelModel
from stockade.server.hosted import Hosted
from stockade.server.problems import not_offered
from stockade.server.samples import Sample
from stockade.server.templates import Wishes

Seconds = Annotated[int, Field(ge=0, lt=1 << 31)]
Entries = Annotated[list[Annotated[str, Field(max_length=300)]], Field(max_length=1000)]

_FEATURES = {
    "autoPause": "pausing",
    "autoResume": "pausing",
    "volumeMounts": "volumes",
    "mcp": "the MCP gateway",
    "iam": "IAM tokens",
}
# These ask for nothing here: each sandbox has a token, none can be reached from outside, and none is paused.
_WITHOUT_EFFECT = ("secure", "allowPublicTraffic", "autoPauseMemory", "pausedRetentionSeconds", "memory")


class _Options(CamelModel):
    model_config = ConfigDict(extra="allow")

    def refuse_the_rest(self) -> None:
        """An option that we do not know may be a protection, so it cannot be passed over."""
        for name, value in (self.model_extra or {}).items():
            is_set = any(value.values()) if name == "autoResume" and isinstance(value, dict) else bool(value)
            if (is_set or (name == "mcp" and value is not None)) and name not in _WITHOUT_EFFECT:
                raise not_offered(_FEATURES.get(name, f"the option {name[:50]!r}"))


class Network(_Options):
    allow_out: Entries | None = None
    deny_out: Entries | None = None


class NewSandbox(_Options):
    template_id: Annotated[str, Field(alias="templateID", max_length=200, examples=["base"])]
    timeout: Annotated[int, Field(ge=1, lt=1 << 31)] | None = None
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    cpu_count: Annotated[int, Field(ge=1, lt=1 << 31)] | None = None
    memory_mb: Annotated[int | None, Field(alias="memoryMB", ge=32, lt=1 << 31)] = None
    allow_internet_access: Annotated[bool | None, Field(alias="allow_internet_access")] = None
    network: Network | None = None

    def wishes(self) -> Wishes:
        network = self.network or Network()
        self.refuse_the_rest()
        network.refuse_the_rest()
        return Wishes(
            lifetime=self.timeout,
            cpus=self.cpu_count,
            memory=self.memory_mb and self.memory_mb << 20,
            internet=self.allow_internet_access,
            allow_out=network.allow_out,
            deny_out=network.deny_out or (),
            variables=list(self.env_vars or ()),
        )


class Connection(_Options):
    timeout: Seconds | None = None


class Timeout(CamelModel):
    timeout: Seconds


class _Sandbox(CamelModel):
    template_id: Annotated[str, Field(alias="templateID")]
    sandbox_id: Annotated[str, Field(alias="sandboxID")]
    client_id: Annotated[str, Field(alias="clientID")] = "stockade"
    alias: str
    envd_version: str = "0.6.4"  # the SDKs go by it to know which calls they may make


class Access(_Sandbox):
    envd_access_token: str
    traffic_access_token: str
    domain: str = "stockade.invalid"  # so that get_host() never names a host of E2B's

    @classmethod
    def to(cls, hosted: Hosted) -> "Access":
        return cls(**_names(hosted), envd_access_token=hosted.access_token, traffic_access_token=hosted.traffic_token)


class Info(_Sandbox):
    started_at: datetime
    end_at: datetime
    cpu_count: int
    memory_mb: Annotated[int, Field(alias="memoryMB")]
    disk_size_mb: Annotated[int, Field(alias="diskSizeMB")]
    metadata: dict[str, str]
    allow_internet_access: bool
    network: dict[str, Any]
    state: Literal["running"] = "running"
    paused_retention_seconds: None = None
    expires_at: None = None

    @classmethod
    def of(cls, hosted: Hosted) -> "Info":
        policy = hosted.box.policy
        return cls(
            **_names(hosted),
            started_at=hosted.started_at,
            end_at=hosted.ends_at,
            cpu_count=math.ceil(policy.cpus),
            memory_mb=policy.memory >> 20,
            disk_size_mb=policy.disk >> 20,
            metadata=hosted.metadata,
            allow_internet_access=bool(policy.allowed_domains),
            network={"allowOut": policy.allowed_domains, "denyOut": ["0.0.0.0/0"], "allowPublicTraffic": False},
        )


class Metric(CamelModel):
    timestamp: datetime
    timestamp_unix: int
    cpu_count: int
    cpu_used_pct: float
    mem_used: int
    mem_total: int
    mem_cache: int = 0  # not measured
    disk_used: int
    disk_total: int

    @classmethod
    def of(cls, hosted: Hosted, sample: Sample) -> "Metric":
        policy = hosted.box.policy
        return cls(
            timestamp=datetime.fromtimestamp(sample.at, UTC),
            timestamp_unix=int(sample.at),
            cpu_count=math.ceil(policy.cpus),
            cpu_used_pct=round(100 * sample.cpu_share, 2),
            mem_used=sample.memory,
            mem_total=policy.memory,
            disk_used=sample.disk,
            disk_total=policy.disk,
        )


def _names(hosted: Hosted) -> dict[str, Any]:
    return {"template_id": hosted.template.name, "alias": hosted.template.name, "sandbox_id": hosted.id}
