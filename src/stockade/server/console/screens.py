"""Desktops' live views, as the console offers them."""

import asyncio
import contextlib
import secrets

from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.websockets import WebSocket, WebSocketDisconnect

from stockade.desktop.view import assets
from stockade.errors import DesktopError
from stockade.server import takeover
from stockade.server.console import sessions
from stockade.server.console.sessions import Session, Sessions
from stockade.server.hosted import Hosted, ServedDesktop
from stockade.server.problems import Problem
from stockade.server.registry import Registry

_MOST_TICKETS = 1000
_RECHECK_SECONDS = 0.25


class Screens:
    """A frame or a WebSocket cannot send the session's token, so its address holds a ticket."""

    def __init__(self, sessions: Sessions, registry: Registry) -> None:
        self._sessions = sessions
        self._registry = registry
        self._tickets: dict[str, tuple[Session, str]] = {}
        self._stopped_clocks: dict[Hosted, asyncio.Task[None]] = {}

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
            while not relaying.done() and self._sessions.is_open(session) and not _holds_up_a_pause(hosted):
                self._mind_the_clock(hosted)
                await asyncio.wait([relaying], timeout=_RECHECK_SECONDS)
            relaying.cancel()
        with contextlib.suppress(RuntimeError, WebSocketDisconnect):  # the page has closed it already
            await socket.close()

    def _mind_the_clock(self, hosted: Hosted) -> None:
        if hosted.is_attended and hosted not in self._stopped_clocks:
            task = self._stopped_clocks[hosted] = asyncio.create_task(takeover.stop_the_clock(hosted))
            task.add_done_callback(lambda _: self._stopped_clocks.pop(hosted))

    def _redeem(self, connection: HTTPConnection) -> tuple[Session, Hosted]:
        session, sandbox_id = self._tickets.get(connection.path_params["ticket"], (None, ""))
        if not (session and session.has_cookie(sessions.cookie_of(connection)) and self._sessions.is_open(session)):
            raise Problem(401, "Open the live view from the console.")
        if hosted := self._registry.get(sandbox_id):
            return session, hosted
        raise Problem(404, "This desktop has ended.")


def control_of(hosted: Hosted | None) -> dict[str, object] | None:
    holder = hosted and hosted.controller
    return {"holder": holder, "is_abandoned": not hosted.is_attended} if hosted and holder else None


async def hand_back(hosted: Hosted | None, holder: str, operator: str) -> None:
    """`holder` is the person whom the operator was shown."""
    if hosted is None or hosted.controller != holder:
        raise Problem(409, f"{holder} no longer has control of a running desktop with that id.")
    assert isinstance(hosted.box, ServedDesktop)
    try:
        await hosted.box.hand_back_as(operator)
    except DesktopError as error:
        raise Problem(409, str(error)) from None


def _holds_up_a_pause(hosted: Hosted) -> bool:
    """A pause waits for every open view. Only a person who has control is worth that."""
    return bool(hosted.processes.refusal) and not hosted.is_attended


async def _relay(socket: WebSocket, hosted: Hosted, operator: str) -> None:
    async def receive() -> bytes | str | None:
        message = await socket.receive()
        data: bytes | None = message.get("bytes")
        return message.get("text") if data is None else data

    async def send(data: bytes | str) -> None:
        await (socket.send_bytes(data) if isinstance(data, bytes) else socket.send_text(data))

    assert isinstance(hosted.box, ServedDesktop)
    await hosted.box.serve_view(operator, receive, send)
