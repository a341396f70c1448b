"""The control plane. A key sees its own sandboxes only: another's is as absent as one that never was."""

import hashlib
from datetime import UTC, datetime
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import Depends, Header, Query, Response

from stockade.policy import values
from stockade.server.api import schema
from stockade.server.api.access import TheKey, TheService
from stockade.server.api.sandbox_models import Access, Connection, Info, Metric, NewSandbox, Timeout
from stockade.server.hosted import Hosted
from stockade.server.problems import Problem, no_such_sandbox

routes = schema.router("sandboxes")

_PAGE = 100
_MARGIN = 1  # seconds, for the time that a call takes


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
    templates, wishes = service.config.templates, asked.wishes()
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
    policy = template.narrowed(wishes)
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
async def connect(hosted: Owned, asked: Connection | None = None) -> Access:
    """Puts the sandbox's end off to `timeout` from now, as far as its template allows. It never brings it nearer."""
    asked, policy, now = asked or Connection(), hosted.box.policy, datetime.now(UTC)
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
