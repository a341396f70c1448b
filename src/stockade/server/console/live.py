"""What the console shows of the present: requests that wait for an operator, running sandboxes and their screens."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.websockets import WebSocket, WebSocketDisconnect

from stockade.desktop.view import assets
from stockade.gate.approval import POLICY, ApprovalRequest, Decision
from stockade.results import Severity
from stockade.server.console import sessions
from stockade.server.console.sessions import Session, Sessions
from stockade.server.hosted import Hosted, ServedDesktop
from stockade.server.problems import Problem
from stockade.server.registry import Registry

# An agent must not be able to bury other agents' requests, or fill the server's memory with its own.
MOST_FOR_ONE_SANDBOX = 20
_LONGEST_SUMMARY = 200
_USAGE_TIMEOUT = 0.3  # a sandbox that is slower than this shows its last figures
_MOST_TICKETS = 1000
_RECHECK_SECONDS = 0.5


@dataclass(frozen=True)
class Waiting:
    request: ApprovalRequest
    asked_at: datetime
    answer: asyncio.Future[Decision]

    @functools.cached_property
    def summary(self) -> str:
        """The first flagged line, or else the first line."""
        code = self.request.code
        number = min((finding.line for finding in self.request.findings if finding.is_flagged), default=1)
        from_there = code.split("\n", max(number - 1, 0))[-1].strip() or code.strip()
        return from_there[:_LONGEST_SUMMARY].partition("\n")[0]


class ApprovalQueue:
    """Use it on one event loop: the gate awaits `ask` on the loop of the call that needs the approval."""

    def __init__(self) -> None:
        self._waiting: dict[str, Waiting] = {}

    async def ask(self, request: ApprovalRequest) -> Decision:
        """The approver. The gate cancels it when the time is up, the client hangs up or the sandbox ends."""
        if sum(each.request.sandbox_id == request.sandbox_id for each in self.waiting()) >= MOST_FOR_ONE_SANDBOX:
            return Decision(False, POLICY, f"{MOST_FOR_ONE_SANDBOX} requests of this sandbox are waiting already")
        waiting = Waiting(request, datetime.now(UTC), asyncio.get_running_loop().create_future())
        self._waiting[request.id] = waiting
        try:
            return await waiting.answer
        finally:
            del self._waiting[request.id]

    def waiting(self) -> list[Waiting]:
        """Oldest first."""
        return [each for each in self._waiting.values() if not each.answer.done()]

    def get(self, request_id: str) -> Waiting:
        waiting = self._waiting.get(request_id)
        if waiting is None or waiting.answer.done():
            raise Problem(404, "That request is no longer waiting: it was answered, withdrawn or timed out.")
        return waiting

    def decide(self, request_id: str, decision: Decision) -> None:
        self.get(request_id).answer.set_result(decision)


async def describe(sandboxes: Sequence[Hosted], waiting: Sequence[Waiting]) -> list[dict[str, Any]]:
    if readings := [task for each in sandboxes if (task := each.samples.refresh())]:
        await asyncio.wait(readings, timeout=_USAGE_TIMEOUT)
    asking = [each.request.sandbox_id for each in waiting]
    return [_sandbox(each, asking.count(each.id)) for each in sandboxes]


def holds_text(hosted: Hosted, text: str) -> bool:
    labels = (f"{key}={value}" for key, value in hosted.metadata.items())
    return any(
        text.casefold() in each.casefold() for each in (hosted.id, hosted.key.name, hosted.template.name, *labels)
    )


def _sandbox(hosted: Hosted, waiting: int) -> dict[str, Any]:
    info, sample = hosted.box.info(), hosted.samples.latest
    return {
        "id": hosted.id,
        "key": hosted.key.name,
        "template": hosted.template.name,
        "backend": info.backend,
        "is_desktop": hosted.template.desktop,
        "metadata": hosted.metadata,
        "policy": info.policy.to_dict(),
        "seconds_left": -_since(hosted.ends_at),
        "memory": sample and sample.memory,
        "cpu": sample and sample.cpu_share * info.policy.cpus,
        "waiting": waiting,
    }


def in_brief(waiting: Waiting, hosted: Hosted | None) -> dict[str, Any]:
    request, waited = waiting.request, _since(waiting.asked_at)
    severities = {finding.severity for finding in request.findings}
    return {
        "id": request.id,
        "kind": request.kind,
        "sandbox_id": request.sandbox_id,
        "key": hosted and hosted.key.name,
        "summary": waiting.summary,
        "severity": next((each for each in (Severity.HIGH, Severity.MEDIUM) if each in severities), None),
        "seconds_waited": waited,
        "seconds_left": hosted and min(hosted.box.policy.approval_timeout - waited, -_since(hosted.ends_at)),
    }


def in_full(waiting: Waiting, hosted: Hosted | None) -> dict[str, Any]:
    request = waiting.request
    return {
        **in_brief(waiting, hosted),
        "template": hosted and hosted.template.name,
        "metadata": hosted.metadata if hosted else request.metadata,
        "code": request.code,
        "lines": request.code.removesuffix("\n").count("\n") + 1,
        "findings": [vars(finding) for finding in request.findings],
        "rules": sorted({finding.rule for finding in request.findings if finding.is_flagged}),
        "details": request.details,
    }


def _since(moment: datetime) -> float:
    return (datetime.now(UTC) - moment).total_seconds()


class Screens:
    """Desktops' live views. A frame or a WebSocket cannot send the session's token, so its address holds a ticket."""

    def __init__(self, sessions: Sessions, registry: Registry) -> None:
        self._sessions = sessions
        self._registry = registry
        self._tickets: dict[str, tuple[Session, str]] = {}

    async def admit(self, session: Session, hosted: Hosted) -> str:
        """The address of the view, from the console's page."""
        if not hosted.template.desktop:
            raise Problem(400, "This sandbox has no desktop. A template gets one with `desktop = true`.")
        await asyncio.to_thread(assets.novnc_folder)  # a host that lacks the viewer says so here, not inside the frame
        ticket = secrets.token_urlsafe(24)
        self._tickets[ticket] = session, hosted.id
        if len(self._tickets) > _MOST_TICKETS:
            del self._tickets[next(iter(self._tickets))]
        return f"view/{ticket}/"

    async def asset(self, request: Request) -> Response:
        self._redeem(request)
        found = await asyncio.to_thread(assets.find, request.path_params["path"])
        if found is None:
            raise Problem(404, "The live view has no such file.")
        return Response(found.body, media_type=found.content_type, headers=assets.HEADERS)

    async def socket(self, socket: WebSocket) -> None:
        try:
            sessions.require_own_origin(socket)
            session, hosted = self._redeem(socket)
        except Problem:
            await socket.close()
            return
        await socket.accept()
        async with asyncio.TaskGroup() as tasks:
            relaying = tasks.create_task(_relay(socket, hosted, session.operator.name))
            while not relaying.done() and self._sessions.is_open(session):
                await asyncio.wait([relaying], timeout=_RECHECK_SECONDS)
            relaying.cancel()
        with contextlib.suppress(RuntimeError, WebSocketDisconnect):  # the page has closed it already
            await socket.close()

    def _redeem(self, connection: HTTPConnection) -> tuple[Session, Hosted]:
        session, sandbox_id = self._tickets.get(connection.path_params["ticket"], (None, ""))
        if not (session and session.has_cookie(sessions.cookie_of(connection)) and self._sessions.is_open(session)):
            raise Problem(401, "Open the live view from the console.")
        if hosted := self._registry.get(sandbox_id):
            return session, hosted
        raise Problem(404, "This desktop has ended.")


async def _relay(socket: WebSocket, hosted: Hosted, operator: str) -> None:
    async def receive() -> bytes | str | None:
        message = await socket.receive()
        data: bytes | None = message.get("bytes")
        return message.get("text") if data is None else data

    async def send(data: bytes | str) -> None:
        await (socket.send_bytes(data) if isinstance(data, bytes) else socket.send_text(data))

    assert isinstance(hosted.box, ServedDesktop)
    await hosted.box.serve_view(operator, receive, send)
