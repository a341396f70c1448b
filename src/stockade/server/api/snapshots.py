"""Snapshots and forks. A snapshot's name is its key's own, and stands for a template in `create`."""

import asyncio
import dataclasses
from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import Query, Response
from pydantic import Field

from stockade.errors import StockadeError
from stockade.gate.approval import POLICY
from stockade.sandbox.served import record_apart
from stockade.server.api import access
from stockade.server.api.access import CamelModel, Error, Paging, TheKey, TheService
from stockade.server.api.options import Lifetime, Options
from stockade.server.api.sandboxes import Access, OwnSandbox
from stockade.server.problems import Problem, problem_for
from stockade.server.stores.records import SandboxRecord, SnapshotRecord, with_tag

routes = access.router("snapshots")
# What a fork has of its parent's record. Its tokens, budgets and approvals are its own.
_INHERITED = (
    *("key_id", "template", "narrowing", "metadata", "volumes", "is_public", "host_mask"),
    *("on_timeout", "resumes_itself", "retention"),
)


class NewSnapshot(Options):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_./-]{0,127}(:[A-Za-z0-9_.-]{1,50})?$")] | None = None
    memory: bool | None = None


class SnapshotInfo(CamelModel):
    snapshot_id: Annotated[str, Field(alias="snapshotID")]
    names: list[str]

    @classmethod
    def of(cls, snapshot: SnapshotRecord) -> "SnapshotInfo":
        return cls(snapshot_id=snapshot.reference, names=[snapshot.reference] * bool(snapshot.name))


class NewForks(Options):
    timeout: Lifetime | None = None
    count: Annotated[int, Field(ge=1, le=100)] = 1


class Fork(CamelModel):
    sandbox: Access | None = None
    error: Error | None = None


@routes.post("/sandboxes/{sandbox_id}/snapshots", status_code=201)
async def take(record: OwnSandbox, service: TheService, asked: NewSnapshot | None = None) -> SnapshotInfo:
    """It replaces any of the same name."""
    asked, store, config = asked or NewSnapshot(), service.store, service.registry.config
    asked.refuse_the_rest()
    if asked.name and asked.name.partition(":")[0] in config.templates:
        raise Problem(409, f"{asked.name!r} is the name of a template. Choose another.")
    store.require_room(record.key_id, config)
    hosted, with_memory = await service.registry.reach(record), asked.memory is not False
    with hosted.call():
        snapshot = await hosted.snapshot(with_memory)
    kept = SnapshotRecord(
        key_id=record.key_id,
        name=asked.name,
        sandbox_id=record.id,
        template=record.template,
        narrowing=record.narrowing,
        contexts=hosted.contexts.saved(with_memory),
        taken_at=datetime.now(UTC),
    )
    with snapshot, store.promising(record.key_id, config, snapshot.size):
        await record_apart(
            record.id, record.standing.trail_id, f"save the snapshot {snapshot.id} as {kept.reference}", POLICY
        )
        async with service.registry.saves.turn(record.key_id):
            kept.size = await hosted.write(snapshot, store.snapshots.content_of(kept))
        replaced = [each for each in store.snapshots.of(record.key_id) if each.reference == kept.reference]
        await store.snapshots.put_for_good(kept)
    for each in replaced:
        store.snapshots.remove(each)
    return SnapshotInfo.of(kept)


@routes.get("/snapshots")
async def list_snapshots(
    key: TheKey,
    service: TheService,
    response: Response,
    paging: Paging,
    sandbox_id: Annotated[str, Query(alias="sandboxID")] = "",
    name: str = "",
) -> list[SnapshotInfo]:
    found = [
        each
        for each in service.store.snapshots.of(key.id)
        if sandbox_id in ("", each.sandbox_id)
        and name in ("", each.id, each.reference, each.reference.partition(":")[0])
    ]
    return list(map(SnapshotInfo.of, paging.page_of(found, response)))


@routes.delete("/templates/{name:path}", status_code=204)
async def delete(name: str, key: TheKey, service: TheService) -> None:
    """Only a snapshot can be deleted. Sandboxes that came from it run on."""
    if (snapshot := service.store.snapshot_named(key.id, name)) is None:
        raise Problem(404, f"The snapshot {with_tag(name)[:200]!r} was not found.")
    await record_apart(snapshot.sandbox_id, None, f"remove the snapshot {snapshot.reference}", POLICY)
    service.store.snapshots.remove(snapshot)


@routes.post("/sandboxes/{sandbox_id}/fork", status_code=201, response_model_exclude_none=True)
async def fork(record: OwnSandbox, key: TheKey, service: TheService, asked: NewForks | None = None) -> list[Fork]:
    """Each fork starts, or fails, by itself."""
    asked, registry, vault = asked or NewForks(), service.registry, service.store.vault
    asked.refuse_the_rest()
    template = registry.template_of(record.template)
    timeout = template.narrowed(dataclasses.replace(template.fitted(record.narrowing), lifetime=asked.timeout)).lifetime
    hosted = await registry.reach(record)
    with hosted.call():
        snapshot = await hosted.snapshot()
    inherited = {name: getattr(record, name) for name in _INHERITED}
    rules, contexts = vault.open_rules(record.rules, record), hosted.contexts.saved(with_memory=True)

    async def start() -> Fork:
        now = datetime.now(UTC)
        child = SandboxRecord(**inherited, timeout=timeout, started_at=now, ends_at=now + timedelta(seconds=timeout))
        child.parent, child.contexts, child.rules = record.id, contexts, vault.seal_rules(rules, child)
        try:
            await registry.create(child, key, {}, snapshot)
        except (Problem, StockadeError) as error:
            return Fork(error=Error(code=(problem := problem_for(error)).status, message=problem.message))
        return Fork(sandbox=Access.to(child, service))

    with snapshot:
        return await asyncio.gather(*(start() for _ in range(asked.count)))
