"""The console's JSON routes. An API key opens none of them."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stockade.gate.approval import Decision
from stockade.server.console import history, live, web
from stockade.server.console.approvals import ApprovalQueue
from stockade.server.console.screens import Screens
from stockade.server.console.sessions import Session, Sessions
from stockade.server.hosted import Hosted
from stockade.server.operators import LONGEST_PASSWORD
from stockade.server.problems import Problem
from stockade.server.registry import Registry

_MOST_LISTED = 100

T = TypeVar("T")
Text = Annotated[str, Meta(max_length=256)]


class _SignIn(Struct, forbid_unknown_fields=True):
    name: Text
    password: Annotated[str, Meta(max_length=LONGEST_PASSWORD)]


class _SetUp(_SignIn):
    token: Text


class _Answer(Struct, forbid_unknown_fields=True):
    allow: bool
    scope: Literal["once", "sandbox"] = "once"
    reason: Annotated[str, Meta(max_length=2000)] | None = None


class _Filter(Struct, forbid_unknown_fields=True):
    text: Text = ""


class Routes:
    def __init__(self, registry: Registry, sessions: Sessions, queue: ApprovalQueue, screens: Screens) -> None:
        self._registry = registry
        self._sessions = sessions
        self._queue = queue
        self._screens = screens
        # Its own, so that searches can never use up the threads that the API needs.
        self._readers = ThreadPoolExecutor(2, "stockade-console")

    def all(self) -> list[Route]:
        return [
            Route("/welcome", self._welcome),
            Route("/setup", self._set_up, methods=["POST"]),
            Route("/session", self._sign_in, methods=["POST"]),
            self._guarded("DELETE", "/session", self._sign_out),
            self._guarded("GET", "/overview", self._overview),
            self._guarded("GET", "/sandboxes", self._sandboxes),
            self._guarded("GET", "/sandboxes/{id}", self._sandbox),
            self._guarded("DELETE", "/sandboxes/{id}", self._kill),
            self._guarded("POST", "/sandboxes/{id}/view", self._view),
            self._guarded("GET", "/approvals/{id}", self._approval),
            self._guarded("POST", "/approvals/{id}", self._decide),
            self._guarded("GET", "/audit", self._search),
            self._guarded("GET", "/audit/{seq}", self._record),
        ]

    def _guarded(self, method: str, path: str, handle: Callable[[Request, Session], Awaitable[object]]) -> Route:
        async def endpoint(request: Request) -> Response:
            web.require_own_origin(request)
            session = self._sessions.find(web.cookie_of(request), request.headers.get(web.TOKEN_HEADER, ""))
            if session is None:
                raise Problem(401, "Sign in as an operator. An API key cannot do this.")
            result = await handle(request, session)
            return result if isinstance(result, Response) else web.answer(result)

        return Route(path, endpoint, methods=[method])

    async def _welcome(self, request: Request) -> Response:
        return web.answer({"has_operators": self._sessions.has_operators})

    async def _set_up(self, request: Request) -> Response:
        web.require_own_origin(request)
        given = await web.body_of(request, _SetUp)
        return web.signed_in(request, await self._sessions.set_up(given.token, given.name, given.password))

    async def _sign_in(self, request: Request) -> Response:
        web.require_own_origin(request)
        given, address = await web.body_of(request, _SignIn), request.client.host if request.client else ""
        return web.signed_in(request, await self._sessions.sign_in(given.name, given.password, address))

    async def _sign_out(self, request: Request, session: Session) -> Response:
        self._sessions.end(session)
        return web.signed_out(request)

    async def _overview(self, request: Request, session: Session) -> object:
        waiting = [live.in_brief(each, self._registry.get(each.request.sandbox_id)) for each in self._queue.waiting()]
        return {"operator": session.operator.name, "sandboxes": len(self._registry.all()), "approvals": waiting}

    async def _sandboxes(self, request: Request, session: Session) -> object:
        text, running = web.query_of(request, _Filter).text, self._registry.all()
        matching = [each for each in reversed(running) if live.holds_text(each, text)]
        return {
            "sandboxes": await live.describe(matching[:_MOST_LISTED], self._queue.waiting()),
            "matching": len(matching),
            "total": len(running),
            "memory": sum(each.box.policy.memory for each in running),
        }

    async def _sandbox(self, request: Request, session: Session) -> object:
        found = await self._read(lambda: history.sandbox(request.path_params["id"]))
        if found is None:
            raise Problem(404, "The audit log has no sandbox with that id. Its records may have been pruned.")
        hosted = self._registry.get(found["sandbox_id"])
        described = await live.describe([hosted] if hosted else [], self._queue.waiting())
        return {**found, "live": described[0] if described else None}

    async def _kill(self, request: Request, session: Session) -> object:
        await self._registry.kill(self._running(request), by=session.operator.name)
        return {}

    async def _view(self, request: Request, session: Session) -> object:
        return {"address": await self._screens.admit(session, self._running(request))}

    async def _approval(self, request: Request, session: Session) -> object:
        waiting = self._queue.get(request.path_params["id"])
        return live.in_full(waiting, self._registry.get(waiting.request.sandbox_id))

    async def _decide(self, request: Request, session: Session) -> object:
        given = await web.body_of(request, _Answer)
        if not self._sessions.is_open(session):  # a body can be held back for any length of time
            raise Problem(401, "The session ended meanwhile. Sign in again.")
        decision = Decision(given.allow, session.operator.name, given.reason, given.scope if given.allow else "once")
        self._queue.decide(request.path_params["id"], decision)
        return {}

    async def _search(self, request: Request, session: Session) -> object:
        page = await self._read(lambda: history.search(web.query_of(request, history.Search)))
        rows = [{**row, "is_live": bool(self._registry.get(row["sandbox_id"]))} for row in page.rows]
        return {"rows": rows, "before": page.before}

    async def _record(self, request: Request, session: Session) -> object:
        seq = request.path_params["seq"]
        found = await self._read(lambda: history.record(int(seq))) if re.fullmatch("[0-9]{1,18}", seq) else None
        if found is None:
            raise Problem(404, "The audit log has no such record. It may have been pruned.")
        return found.to_dict()

    def _running(self, request: Request) -> Hosted:
        if hosted := self._registry.get(request.path_params["id"]):
            return hosted
        raise Problem(404, "That sandbox is not running.")

    async def _read(self, query: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._readers, query)
