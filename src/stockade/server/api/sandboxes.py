"""The control plane. A key sees its own sandboxes only: another key's gets the same 404 as an unknown id."""

import hashlib
import math
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import Depends, Header, Query, Response
from pydantic import ConfigDict, Field

from stockade.policy import values
from stockade.server.api import access
from stockade.server.api.access import CamelModel, TheKey, TheService
from stockade.server.config import Narrowing
from stockade.server.hosted import Hosted, Sample
from stockade.server.problems import Problem, no_such_sandbox, not_offered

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
routes = access.router("sandboxes")
_PAGE = 100
_MARGIN = 1  # seconds, for the time that a call takes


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

    def narrowing(self) -> Narrowing:
        network = self.network or Network()
        self.refuse_the_rest()
        network.refuse_the_rest()
        return Narrowing(
            lifetime=self.timeout,
            cpus=self.cpu_count,
            memory=self.memory_mb and self.memory_mb << 20,
            internet=self.allow_internet_access,
            allow_out=network.allow_out,
            deny_out=network.deny_out or (),
            variables=list(self.env_vars or ()),
        )


class ConnectOptions(_Options):
    timeout: Seconds | None = None


class Timeout(CamelModel):
    timeout: Seconds


class _SandboxFields(CamelModel):
    template_id: Annotated[str, Field(alias="templateID")]
    sandbox_id: Annotated[str, Field(alias="sandboxID")]
    client_id: Annotated[str, Field(alias="clientID")] = "stockade"
    alias: str
    envd_version: str = "0.6.4"  # the SDKs go by it to know which calls they may make


class Access(_SandboxFields):
    envd_access_token: str
    traffic_access_token: str
    domain: str = "stockade.invalid"  # so that get_host() never names a host of E2B's

    @classmethod
    def to(cls, hosted: Hosted) -> "Access":
        return cls(**_names(hosted), envd_access_token=hosted.access_token, traffic_access_token=hosted.traffic_token)


class Info(_SandboxFields):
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


async def _owned(sandbox_id: str, key: TheKey, service: TheService) -> Hosted:
    hosted = service.registry.get(sandbox_id)
    if hosted is None or hosted.key.id != key.id:
        raise no_such_sandbox(sandbox_id, 404, service.registry.ending_of(sandbox_id, key=key))
    return hosted


Owned = Annotated[Hosted, Depends(_owned)]


@routes.post("/sandboxes", status_code=201)
@routes.post("/v2/sandboxes", status_code=201)
async def create(
    asked: NewSandbox,
    key: TheKey,
    service: TheService,
    idempotency_key: Annotated[str, Header(max_length=255)] = "",
) -> Access:
    """While the sandbox lives, a request with the same Idempotency-Key gets the same one."""
    templates, narrowing = service.config.templates, asked.narrowing()
    template = templates.get(asked.template_id)
    if template is None:
        hint = values.suggestion(asked.template_id, templates)
        raise Problem(404, f"The template {asked.template_id!r} was not found. {hint}", reason="no_such_template")
    digest = hashlib.sha256(repr(asked).encode()).digest() if idempotency_key else b""
    if idempotency_key and (earlier := service.registry.made_for(key, idempotency_key)):
        if earlier.request[1] != digest:
            raise Problem(409, "That Idempotency-Key was used for a different request.")
        await earlier.box.start()
        return Access.to(earlier)
    policy = template.narrowed(narrowing)
    hosted = Hosted(key, template, policy, asked.env_vars or {}, asked.metadata or {}, service.approver)
    hosted.request = idempotency_key, digest
    await service.registry.start(hosted)
    return Access.to(hosted)


@routes.get("/sandboxes")
@routes.get("/v2/sandboxes")
async def list_sandboxes(
    key: TheKey,
    service: TheService,
    response: Response,
    metadata: Annotated[str, Query(description="A query string whose names and values are escaped once more.")] = "",
    state: Annotated[list[str], Query(description="running, paused or both.")] = [],  # noqa: B006
    template: str = "",
    started_after: Annotated[datetime | None, Query(alias="startedAfter")] = None,
    order: Literal["asc", "desc"] = "desc",
    limit: Annotated[int, Query(ge=1, le=1000)] = _PAGE,
    next_token: Annotated[str, Query(alias="nextToken", pattern="^[0-9]{0,18}$")] = "",
) -> list[Info]:
    """X-Next-Token in the reply leads to the next page."""
    states = {word for each in state for word in each.split(",") if word}
    if not states <= {"running", "paused"}:
        raise Problem(400, "state must be running, paused or both.")
    labels = {(unquote(name), unquote(value)) for name, value in parse_qsl(metadata, keep_blank_values=True)}
    since = started_after and started_after.replace(tzinfo=started_after.tzinfo or UTC)
    sign = 1 if order == "asc" else -1
    found = [
        hosted
        for hosted in service.registry.all()[::sign]
        if hosted.key.id == key.id
        and states != {"paused"}
        and labels <= hosted.metadata.items()
        and template in ("", hosted.template.name)
        and (since is None or hosted.started_at >= since)
        and (not next_token or sign * hosted.place > sign * int(next_token))
    ]
    if len(found) > limit:
        response.headers["X-Next-Token"] = str(found[limit - 1].place)
    return [Info.of(hosted) for hosted in found[:limit]]


@routes.get("/sandboxes/{sandbox_id}")
async def info(hosted: Owned) -> Info:
    return Info.of(hosted)


@routes.delete("/sandboxes/{sandbox_id}", status_code=204)
async def kill(hosted: Owned, service: TheService) -> None:
    await service.registry.kill(hosted)


@routes.post("/sandboxes/{sandbox_id}/connect")
@routes.post("/v2/sandboxes/{sandbox_id}/connect")
async def connect(hosted: Owned, asked: ConnectOptions | None = None) -> Access:
    """Puts the sandbox's end off to `timeout` from now, as far as its template allows. It never brings it nearer."""
    asked, policy, now = asked or ConnectOptions(), hosted.box.policy, datetime.now(UTC)
    asked.refuse_the_rest()
    wanted = hosted.template.usual_lifetime if asked.timeout is None else asked.timeout
    seconds = min(wanted, policy.max_lifetime - (now - hosted.started_at).total_seconds() - _MARGIN)
    if seconds > max(_MARGIN, (hosted.ends_at - now).total_seconds()):
        await hosted.box.set_lifetime(seconds)
    return Access.to(hosted)


@routes.post("/sandboxes/{sandbox_id}/timeout", status_code=204)
async def set_timeout(asked: Timeout, hosted: Owned, service: TheService) -> None:
    await (hosted.box.set_lifetime(asked.timeout) if asked.timeout else service.registry.kill(hosted))


@routes.get("/sandboxes/{sandbox_id}/metrics")
async def metrics(hosted: Owned, start: int = 0, end: int = 1 << 40) -> list[Metric]:
    """`start` and `end` are in Unix seconds."""
    return [Metric.of(hosted, each) for each in await hosted.samples.up_to_now() if start <= int(each.at) <= end]
