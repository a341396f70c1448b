"""The control plane. A key sees its own sandboxes only: another key's gets the same 404 as an unknown id."""

import dataclasses
import hashlib
import math
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import Depends, Header, Query, Response
from pydantic import Field

from stockade import runtime
from stockade.policy import values
from stockade.sandbox import arguments
from stockade.sandbox import snapshot as snapshots
from stockade.server.api import access
from stockade.server.api.access import CamelModel, Paging, TheKey, TheService
from stockade.server.api.options import Network, NetworkUpdate, NewSandbox, Options, Retention, Seconds
from stockade.server.config import Narrowing, Template
from stockade.server.credentials import Key
from stockade.server.hosted import Hosted, Sample
from stockade.server.problems import Problem, no_such_sandbox, not_offered
from stockade.server.service import Service
from stockade.server.stores.records import SandboxRecord, SnapshotRecord, VolumeMount

routes = access.router("sandboxes")


class PauseOptions(Options):
    memory: bool | None = None


class ConnectOptions(PauseOptions):
    timeout: Seconds | None = None


class Timeout(CamelModel):
    timeout: Seconds


class PausedRetention(CamelModel):
    paused_retention_seconds: Retention | None


class _SandboxFields(CamelModel):
    template_id: Annotated[str, Field(alias="templateID")]
    sandbox_id: Annotated[str, Field(alias="sandboxID")]
    client_id: Annotated[str, Field(alias="clientID")] = "stockade"
    alias: str
    envd_version: str = "0.6.4"  # the SDKs go by it to know which calls they may make


class Access(_SandboxFields):
    envd_access_token: str
    traffic_access_token: str
    domain: str

    @classmethod
    def to(cls, record: SandboxRecord, service: Service) -> "Access":
        tokens = {"envd_access_token": record.access_token, "traffic_access_token": record.traffic_token}
        return cls(**_names(record), **tokens, domain=service.domain)


class Info(_SandboxFields):
    started_at: datetime
    end_at: datetime
    cpu_count: int
    memory_mb: Annotated[int, Field(alias="memoryMB")]
    disk_size_mb: Annotated[int, Field(alias="diskSizeMB")]
    metadata: dict[str, str]
    allow_internet_access: bool
    network: dict[str, Any]
    lifecycle: dict[str, Any]
    volume_mounts: list[dict[str, str]]
    state: Literal["running", "paused"]
    pause_mode: Annotated[Literal["full", "filesystem"] | None, Field(exclude_if=lambda mode: mode is None)]
    paused_retention_seconds: int | None
    expires_at: datetime | None

    @classmethod
    def of(cls, record: SandboxRecord) -> "Info":
        limits, is_paused = record.limits, record.state == "paused"
        return cls(
            **_names(record),
            started_at=record.started_at,
            end_at=record.ends_at,
            cpu_count=math.ceil(limits.cpus),
            memory_mb=limits.memory >> 20,
            disk_size_mb=limits.disk >> 20,
            metadata=record.metadata,
            allow_internet_access=bool(limits.allowed_domains),
            network={
                "allowOut": limits.allowed_domains,
                "denyOut": ["0.0.0.0/0"],
                "allowPublicTraffic": record.is_public,
            },
            lifecycle={
                "autoResume": record.resumes_itself,
                "onTimeout": "kill" if record.on_timeout == "kill" else "pause",
            },
            volume_mounts=[{"name": each.name, "path": each.path} for each in record.volumes],
            state="paused" if is_paused else "running",
            pause_mode=("full" if record.has_memory else "filesystem") if is_paused else None,
            paused_retention_seconds=record.retention,
            expires_at=record.deleted_at,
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


def _names(record: SandboxRecord) -> dict[str, Any]:
    return {"template_id": record.template, "alias": record.template, "sandbox_id": record.id}


async def _owned(sandbox_id: str, key: TheKey, service: TheService) -> SandboxRecord:
    record = service.registry.find(sandbox_id)
    if record is None or record.key_id != key.id:
        raise no_such_sandbox(sandbox_id, 404, service.registry.ending_of(sandbox_id, key=key))
    return record


OwnSandbox = Annotated[SandboxRecord, Depends(_owned)]


@routes.post("/sandboxes", status_code=201)
@routes.post("/v2/sandboxes", status_code=201)
async def create(
    asked: NewSandbox,
    key: TheKey,
    service: TheService,
    idempotency_key: Annotated[str, Header(max_length=255)] = "",
) -> Access:
    """While the sandbox lives, a request with the same Idempotency-Key gets the same one."""
    template, origin = _source(asked.template_id, key, service)
    narrowing = asked.narrowing(template.fitted(origin.narrowing) if origin else Narrowing())
    timeout, rules = template.narrowed(narrowing).lifetime, (asked.network or Network()).headers()
    service.store.vault.check(rules, key.id)
    path = origin and service.store.snapshots.content_of(origin)
    snapshot = await runtime.in_thread(lambda: snapshots.read(str(path))) if path else None
    digest = hashlib.sha256(repr(asked).encode()).digest() if idempotency_key else b""
    for earlier in service.store.sandboxes.of(key.id) if idempotency_key else ():
        if earlier.request[0] == idempotency_key and earlier.id not in service.store.endings:
            if earlier.request[1] != digest:
                raise Problem(409, "That Idempotency-Key was used for a different request.")
            await service.registry.wait_for(earlier)
            return Access.to(earlier, service)
    record = SandboxRecord(
        key_id=key.id,
        template=template.name,
        narrowing=dataclasses.replace(narrowing, lifetime=None),
        timeout=timeout,
        started_at=(now := datetime.now(UTC)),
        ends_at=now + timedelta(seconds=timeout),
        metadata=arguments.metadata(asked.metadata),
        request=(idempotency_key, digest),
        volumes=_volumes(asked, template, key, service),
        **asked.for_the_record(),
    )
    record.rules = service.store.vault.seal_rules(rules, record)
    if origin:
        record.parent, record.contexts = origin.sandbox_id, origin.contexts
    await service.registry.create(record, key, asked.env_vars or {}, snapshot)
    return Access.to(record, service)


def _source(name: str, key: Key, service: Service) -> tuple[Template, SnapshotRecord | None]:
    templates = service.registry.config.templates
    if name in templates:
        return templates[name], None
    if snapshot := service.store.snapshot_named(key.id, name):
        return service.registry.template_of(snapshot.template), snapshot
    hint = values.suggestion(name, templates)
    raise Problem(404, f"The template {name!r} was not found. {hint}", reason="no_such_template")


def _volumes(asked: NewSandbox, template: Template, key: Key, service: Service) -> list[VolumeMount]:
    if not asked.volume_mounts:
        return []
    if not template.volumes:
        raise not_offered(f"volumes in the template {template.name!r}", "The operator can set `volumes = true`.")
    own = {each.name: each.id for each in service.store.volumes.of(key.id)}
    if missing := [each.name for each in asked.volume_mounts if each.name not in own]:
        raise Problem(400, f"The volume {missing[0]!r} was not found. Volume.create() makes one.")
    if len({each.path for each in asked.volume_mounts}) < len(asked.volume_mounts):
        raise Problem(400, "Two volumes have the same path.")
    return [VolumeMount(own[each.name], each.name, each.path) for each in asked.volume_mounts]


@routes.get("/sandboxes")
@routes.get("/v2/sandboxes")
async def list_sandboxes(
    key: TheKey,
    service: TheService,
    response: Response,
    paging: Paging,
    metadata: Annotated[str, Query(description="A query string whose names and values are escaped once more.")] = "",
    state: Annotated[list[str], Query(description="running, paused or both.")] = [],  # noqa: B006
    template: str = "",
    started_after: Annotated[datetime | None, Query(alias="startedAfter")] = None,
    order: Literal["asc", "desc"] = "desc",
) -> list[Info]:
    """X-Next-Token in the reply leads to the next page."""
    states = {word for each in state for word in each.split(",") if word}
    if not states <= {"running", "paused"}:
        raise Problem(400, "state must be running, paused or both.")
    labels = {(unquote(name), unquote(value)) for name, value in parse_qsl(metadata, keep_blank_values=True)}
    since = started_after and started_after.replace(tzinfo=started_after.tzinfo or UTC)
    found = [
        record
        for record in service.registry.of(key)
        if (not states or ("paused" if record.state == "paused" else "running") in states)
        and labels <= record.metadata.items()
        and template in ("", record.template)
        and (since is None or record.started_at >= since)
    ]
    return list(map(Info.of, paging.page_of(found, response, is_newest_first=order == "desc")))


@routes.get("/sandboxes/{sandbox_id}")
async def info(record: OwnSandbox) -> Info:
    return Info.of(record)


@routes.delete("/sandboxes/{sandbox_id}", status_code=204)
async def kill(record: OwnSandbox, service: TheService) -> None:
    await service.registry.kill(record)


@routes.post("/sandboxes/{sandbox_id}/pause", status_code=204)
async def pause(record: OwnSandbox, service: TheService, asked: PauseOptions | None = None) -> None:
    """It is on disk when this returns."""
    asked = asked or PauseOptions()
    asked.refuse_the_rest()
    if not await service.registry.pause(record, with_memory=asked.memory is not False):
        raise Problem(409, "The sandbox is paused already.")


@routes.post("/sandboxes/{sandbox_id}/resume", status_code=201)
@routes.post("/sandboxes/{sandbox_id}/connect")
@routes.post("/v2/sandboxes/{sandbox_id}/connect")
async def connect(record: OwnSandbox, service: TheService, asked: ConnectOptions | None = None) -> Access:
    """Resumes it, and puts its end off to `timeout` from now, as far as its template allows. Never nearer."""
    asked = asked or ConnectOptions()
    asked.refuse_the_rest()
    await service.registry.connect(record, asked.timeout, with_memory=asked.memory is not False)
    return Access.to(record, service)


@routes.post("/sandboxes/{sandbox_id}/timeout", status_code=204)
async def set_timeout(asked: Timeout, record: OwnSandbox, service: TheService) -> None:
    hosted = await service.registry.reach(record)
    if asked.timeout:
        with hosted.call():
            await hosted.run_for(asked.timeout)
    elif record.on_timeout == "kill":
        await service.registry.kill(record)
    else:
        record.ends_at = datetime.now(UTC)


@routes.put("/sandboxes/{sandbox_id}/paused-retention", status_code=204)
async def set_retention(asked: PausedRetention, record: OwnSandbox, service: TheService) -> None:
    await service.registry.set_retention(record, asked.paused_retention_seconds)


@routes.put("/sandboxes/{sandbox_id}/network", status_code=204)
async def set_network(asked: NetworkUpdate, record: OwnSandbox, service: TheService) -> None:
    """Replaces what it may reach, and all its rules. Open connections that no longer pass are cut."""
    service.store.vault.check(rules := asked.headers(), record.key_id)
    size = service.registry.template_of(record.template).fitted(record.narrowing)
    await service.registry.set_network(record, asked.applied_to(size, asked.allow_internet_access), rules)


@routes.get("/sandboxes/{sandbox_id}/metrics")
async def metrics(record: OwnSandbox, service: TheService, start: int = 0, end: int = 1 << 40) -> list[Metric]:
    """Of its present run. `start` and `end` are in Unix seconds."""
    if (hosted := service.registry.get(record.id)) is None:
        return []
    return [Metric.of(hosted, each) for each in await hosted.samples.up_to_now() if start <= int(each.at) <= end]
