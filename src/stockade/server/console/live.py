"""The routes of the console that need a server: its sandboxes, and the requests that wait."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.routing import BaseRoute, Route, WebSocketRoute

from stockade.gate.approval import Decision
from stockade.sandbox.served import record_apart
from stockade.server.console import approvals
from stockade.server.console.app import Console, Handler, body_of, query_of
from stockade.server.console.history import Row, Text
from stockade.server.console.screens import Screens, control_of, hand_back
from stockade.server.console.sessions import Session
from stockade.server.problems import Problem
from stockade.server.service import Service
from stockade.server.stores.records import SandboxRecord

_MOST_LISTED = 100
_USAGE_TIMEOUT = 0.3  # a sandbox that is slower than this shows its last figures
_TIME_TO_RECORD = 2  # seconds from an answer until the gate has it in the log


class _Answer(Struct, forbid_unknown_fields=True):
    allow: bool
    scope: Literal["once", "sandbox"] = "once"
    reason: Annotated[str, Meta(max_length=2000)] | None = None


class _HandBack(Struct, forbid_unknown_fields=True):
    holder: Text


class _Filter(Struct, forbid_unknown_fields=True):
    text: Text = ""
    state: Literal["", "running", "paused"] = ""


class ServerConsole(Console):
    def __init__(self, service: Service) -> None:
        self.queue = approvals.ApprovalQueue()
        self._service, self._registry = service, service.registry
        super().__init__()

    def other_routes(self) -> list[BaseRoute]:
        self._screens = screens = Screens(self._sessions, self._registry)
        return [
            WebSocketRoute("/view/{ticket}/socket", screens.socket),
            Route("/view/{ticket}/{path:path}", screens.asset),
        ]

    def handlers(self) -> list[tuple[str, str, Handler]]:
        return [
            *super().handlers(),
            ("GET", "/sandboxes", self._sandboxes),
            ("DELETE", "/sandboxes/{id}", self._kill),
            ("POST", "/sandboxes/{id}/pause", self._pause),
            ("POST", "/sandboxes/{id}/resume", self._resume),
            ("POST", "/sandboxes/{id}/view", self._view),
            ("POST", "/sandboxes/{id}/hand-back", self._hand_back),
            ("GET", "/approvals/{id}", self._approval),
            ("POST", "/approvals/{id}", self._decide),
            ("GET", "/approvals/{id}/decision", self._decision),
        ]

    async def _overview(self, request: Request, session: Session) -> dict[str, Any]:
        waiting = [
            approvals.in_brief(each, self._registry.get(each.request.sandbox_id)) for each in self.queue.waiting()
        ]
        now = {"has_server": True, "sandboxes": len(self._registry.awake()), "approvals": waiting}
        return await super()._overview(request, session) | now

    # Sandboxes.

    async def _sandboxes(self, request: Request, session: Session) -> object:
        wanted, awake = query_of(request, _Filter), self._registry.awake()
        paused = [each for each in self._registry.store.sandboxes if each.state == "paused"]
        names, text = {key.id: key.name for key in self._service.keys.all()}, wanted.text.casefold()

        def holds_text(record: SandboxRecord) -> bool:
            labels = (f"{key}{between}{value}" for key, value in record.metadata.items() for between in "= ")
            shown = (record.id, names.get(record.key_id, ""), record.template, *labels)
            return any(text in each.casefold() for each in shown)

        listed = [*reversed(awake * (wanted.state != "paused")), *reversed(paused * (wanted.state != "running"))]
        matching = list(filter(holds_text, listed)) if text else listed
        return {
            "sandboxes": await self._describe(matching[:_MOST_LISTED]),
            "matching": len(matching),
            "total": len(awake),
            "paused": len(paused),
            "memory": sum(each.limits.memory for each in awake),
        }

    async def _sandbox(self, request: Request, session: Session) -> dict[str, Any]:
        found = await super()._sandbox(request, session)
        record = self._registry.find(found["sandbox_id"])
        return found | {"live": (await self._describe([record]))[0] if record else None}

    async def _surroundings(self, request: Request, session: Session) -> dict[str, Any]:
        """A server takes a snapshot at each pause too, so only those that it keeps are listed."""
        found = await super()._surroundings(request, session)
        if found["is_served"]:
            kept = [each for each in self._registry.store.snapshots if each.sandbox_id == found["sandbox_id"]]
            found["snapshots"] = [
                {"name": each.reference, "time": each.taken_at, "size": each.size} for each in kept[-found["most"] :]
            ]
            for each in found["ports"]:
                each["host"] = f"{each['port']}-{found['sandbox_id']}.{self._service.domain}"
        return found

    async def _describe(self, records: Sequence[SandboxRecord]) -> list[dict[str, Any]]:
        running = filter(None, (self._registry.get(each.id) for each in records))
        if readings := [task for each in running if (task := each.samples.refresh())]:
            await asyncio.wait(readings, timeout=_USAGE_TIMEOUT)
        asking = Counter(each.request.sandbox_id for each in self.queue.waiting())
        names = {key.id: key.name for key in self._service.keys.all()}
        return [self._row(each) | {"key": names.get(each.key_id), "waiting": asking[each.id]} for each in records]

    def _row(self, record: SandboxRecord) -> dict[str, Any]:
        hosted, template = self._registry.get(record.id), self._registry.config.templates.get(record.template)
        info, sample = (hosted.box.info(), hosted.samples.latest) if hosted else (None, None)
        ends_at = record.deleted_at if record.state == "paused" else record.ends_at
        return {
            "id": record.id,
            "state": record.state,
            "template": record.template,
            "backend": info and info.backend,
            "is_desktop": hosted.template.desktop if hosted else bool(template and template.desktop),
            "control": control_of(self._registry.instance_of(record)),
            "metadata": record.metadata,
            "policy": info.policy.to_dict() if info else {**vars(record.limits), "mounts": record.volumes},
            "seconds_left": ends_at and (ends_at - datetime.now(UTC)).total_seconds(),
            "memory": sample and sample.memory,
            "cpu": sample and sample.cpu_share * record.limits.cpus,
            "size": record.size,
            "parent": record.parent,
            "ports": hosted.box.forwarded_ports if hosted else [],
        }

    async def _kill(self, request: Request, session: Session) -> object:
        await self._registry.kill(self._record_of(request), session.operator.name, "an operator killed it")
        return {}

    async def _pause(self, request: Request, session: Session) -> object:
        if (hosted := self._registry.get(request.path_params["id"])) and hosted.is_attended:
            raise Problem(409, f"{hosted.controller} has control, and has to hand it back first.")
        if not await self._registry.pause(self._record_of(request), by=session.operator.name):
            raise Problem(409, "It is paused already.")
        return {}

    async def _resume(self, request: Request, session: Session) -> object:
        if (record := self._record_of(request)).state != "paused":
            raise Problem(409, "It is not paused.")
        await record_apart(record.id, record.standing.trail_id, "resume the sandbox", session.operator.name)
        await self._registry.connect(record, None)
        return {}

    async def _view(self, request: Request, session: Session) -> object:
        if (hosted := self._registry.get(request.path_params["id"])) is None:
            raise Problem(404, "That sandbox is not running.")
        return {"address": await self._screens.admit(session, hosted)}

    async def _hand_back(self, request: Request, session: Session) -> object:
        holder = (await body_of(request, _HandBack)).holder
        await hand_back(self._registry.get(request.path_params["id"]), holder, session.operator.name)
        return {}

    def _record_of(self, request: Request) -> SandboxRecord:
        if record := self._registry.find(request.path_params["id"]):
            return record
        raise Problem(404, "That sandbox has ended.")

    # Approvals.

    async def _approval(self, request: Request, session: Session) -> object:
        if (waiting := self.queue.get(request.path_params["id"])) is None:
            raise await self._too_late(request)
        return approvals.in_full(waiting, self._registry.get(waiting.request.sandbox_id))

    async def _decide(self, request: Request, session: Session) -> object:
        given = await body_of(request, _Answer)
        if not self._sessions.is_open(session):  # a body can be held back for any length of time
            raise Problem(401, "Your session ended as the answer was on its way, so it did not count.")
        if (waiting := self.queue.get(request.path_params["id"])) is None:
            raise await self._too_late(request)
        scope = given.scope if given.allow else "once"
        waiting.answer.set_result(Decision(given.allow, session.operator.name, given.reason, scope))
        return await self._decision(request, session)

    async def _decision(self, request: Request, session: Session) -> object:
        return {"action": await self._settled(request.path_params["id"])}

    async def _settled(self, request_id: str) -> Row | None:
        """From the log, which has the one decision that counted, whoever else answered."""
        deadline = time.monotonic() + _TIME_TO_RECORD
        while True:
            row = await self._read(lambda history: history.action(request_id))
            is_on_its_way = row and row["may_change"] and not row["decision"] and not self.queue.get(request_id)
            if not is_on_its_way or time.monotonic() > deadline:
                return row
            await asyncio.sleep(0.01)

    async def _too_late(self, request: Request) -> Problem:
        row = await self._settled(request.path_params["id"])
        why = row["verdict"]["text"] if row and row["verdict"] else "It is not in the log"
        return Problem(404, f"That request is no longer waiting. {why}.")
