"""The console's routes, none of which takes an API key. It is its own application, so that all get its headers."""

import asyncio
import importlib.resources
import json
import posixpath
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.types import Message, Receive, Scope, Send

from stockade.errors import StockadeError
from stockade.gate.approval import Decision
from stockade.redrawing import redrawn
from stockade.server.console import history, live, sessions
from stockade.server.console.history import Text
from stockade.server.console.live import ApprovalQueue, Screens
from stockade.server.console.sessions import LIFETIME, PREFIX, Credentials, Session, Sessions, cookie_name
from stockade.server.credentials import LONGEST_PASSWORD, OperatorStore
from stockade.server.hosted import Hosted
from stockade.server.problems import Problem, problem_for
from stockade.server.registry import Registry

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_MOST_LISTED = 100
_LARGEST_BODY = 32 << 10
T = TypeVar("T")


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


class Console:
    """An ASGI application, to be mounted at PREFIX."""

    def __init__(self, registry: Registry) -> None:
        self.queue = ApprovalQueue()
        self._sessions = Sessions(OperatorStore())
        static = importlib.resources.files(__package__) / "static"
        self._files = {each.name: each.read_bytes() for each in static.iterdir() if each.name.endswith(tuple(_TYPES))}
        self._registry = registry
        self._screens = screens = Screens(self._sessions, registry)
        # Its own, so that searches can never use up the threads that the API needs.
        self._readers = ThreadPoolExecutor(2, "stockade-console")
        routes = [
            Route("/", self._file),
            Route("/static/{name}", self._file),
            Mount("/api", routes=self.api_routes()),
            WebSocketRoute("/view/{ticket}/socket", screens.socket),
            Route("/view/{ticket}/{path:path}", screens.asset),
        ]
        self._app = Starlette(routes=routes, exception_handlers={Problem: _refuse, StockadeError: _refuse})

    def invitation(self, url: str) -> str:
        """For the server to print. The token is in the fragment, which no proxy or log sees."""
        if token := self._sessions.setup_token:
            return f"Console: {url}{PREFIX}/#setup={token}  (open it to become the first operator)"
        return f"Console: {url}{PREFIX}/"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)  # the live view has a policy of its own
            await send(message)

        await self._app(scope, receive, send_with_headers)

    async def _file(self, request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in self._files:
            raise Problem(404, "The console has no such file.")
        return Response(self._files[name], media_type=_TYPES[posixpath.splitext(name)[1]])

    def api_routes(self) -> list[Route]:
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
            sessions.require_own_origin(request)
            session = self._sessions.find(sessions.cookie_of(request), request.headers.get(sessions.TOKEN_HEADER, ""))
            if session is None:
                raise Problem(401, "Sign in as an operator. An API key cannot do this.")
            result = await handle(request, session)
            return result if isinstance(result, Response) else _answer(result)

        return Route(path, endpoint, methods=[method])

    async def _welcome(self, request: Request) -> Response:
        return _answer({"has_operators": self._sessions.has_operators})

    async def _set_up(self, request: Request) -> Response:
        sessions.require_own_origin(request)
        given = await _body_of(request, _SetUp)
        return _signed_in(request, await self._sessions.set_up(given.token, given.name, given.password))

    async def _sign_in(self, request: Request) -> Response:
        sessions.require_own_origin(request)
        given, address = await _body_of(request, _SignIn), request.client.host if request.client else ""
        return _signed_in(request, await self._sessions.sign_in(given.name, given.password, address))

    async def _sign_out(self, request: Request, session: Session) -> Response:
        self._sessions.end(session)
        response = _answer({})
        response.delete_cookie(cookie_name(request), path=PREFIX)
        return response

    async def _overview(self, request: Request, session: Session) -> object:
        waiting = [live.in_brief(each, self._registry.get(each.request.sandbox_id)) for each in self.queue.waiting()]
        return {"operator": session.operator.name, "sandboxes": len(self._registry.all()), "approvals": waiting}

    async def _sandboxes(self, request: Request, session: Session) -> object:
        text, running = _query_of(request, _Filter).text, self._registry.all()
        matching = [each for each in reversed(running) if live.holds_text(each, text)]
        return {
            "sandboxes": await live.describe(matching[:_MOST_LISTED], self.queue.waiting()),
            "matching": len(matching),
            "total": len(running),
            "memory": sum(each.box.policy.memory for each in running),
        }

    async def _sandbox(self, request: Request, session: Session) -> object:
        found = await self._read(lambda: history.sandbox(request.path_params["id"]))
        if found is None:
            raise Problem(404, "The audit log has no sandbox with that id. Its records may have been pruned.")
        hosted = self._registry.get(found["sandbox_id"])
        described = await live.describe([hosted] if hosted else [], self.queue.waiting())
        return {**found, "live": described[0] if described else None}

    async def _kill(self, request: Request, session: Session) -> object:
        await self._registry.kill(self._running(request).record, session.operator.name, "an operator killed it")
        return {}

    async def _view(self, request: Request, session: Session) -> object:
        return {"address": await self._screens.admit(session, self._running(request))}

    async def _approval(self, request: Request, session: Session) -> object:
        waiting = self.queue.get(request.path_params["id"])
        return live.in_full(waiting, self._registry.get(waiting.request.sandbox_id))

    async def _decide(self, request: Request, session: Session) -> object:
        given = await _body_of(request, _Answer)
        if not self._sessions.is_open(session):  # a body can be held back for any length of time
            raise Problem(401, "The session ended meanwhile. Sign in again.")
        decision = Decision(given.allow, session.operator.name, given.reason, given.scope if given.allow else "once")
        self.queue.decide(request.path_params["id"], decision)
        return {}

    async def _search(self, request: Request, session: Session) -> object:
        page = await self._read(lambda: history.search(_query_of(request, history.Search)))
        rows = [{**row, "is_live": bool(self._registry.get(row["sandbox_id"]))} for row in page.rows]
        return {"rows": rows, "before": page.before}

    async def _record(self, request: Request, session: Session) -> object:
        seq = request.path_params["seq"]
        found = await self._read(lambda: history.record(int(seq))) if re.fullmatch("[0-9]{1,18}", seq) else None
        if found is None:
            raise Problem(404, "The audit log has no such record. It may have been pruned.")
        outputs = {name: found.body.get(name) for name in ("stdout", "stderr", "results", "error")}
        return {**found.to_dict(), "shown": {name: redrawn(str(text)) for name, text in outputs.items() if text}}

    def _running(self, request: Request) -> Hosted:
        if hosted := self._registry.get(request.path_params["id"]):
            return hosted
        raise Problem(404, "That sandbox is not running.")

    async def _read(self, query: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._readers, query)


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, Problem | StockadeError)
    return problem_for(error).response()


def _answer(content: object) -> Response:
    """Escaped to ASCII, since a sandbox's text need not be valid Unicode."""
    return Response(json.dumps(content, default=datetime.isoformat), media_type="application/json")


def _signed_in(request: Request, given: Credentials) -> Response:
    response = _answer({"name": given.name, "token": given.token})
    # Behind a proxy that ends TLS, only the browser knows that the page is secure.
    is_secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https://")
    response.set_cookie(
        cookie_name(request), given.cookie, LIFETIME, path=PREFIX, secure=is_secure, httponly=True, samesite="strict"
    )
    return response


async def _body_of(request: Request, form: type[T]) -> T:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Problem(415, "The body must be application/json.")
    body = b""
    try:
        async for piece in request.stream():
            if len(body := body + piece) > _LARGEST_BODY:
                raise Problem(413, f"The body is larger than {_LARGEST_BODY:,} bytes.")
        return msgspec.json.decode(body, type=form)
    except (msgspec.DecodeError, UnicodeError, RecursionError, ClientDisconnect) as error:
        raise Problem(400, f"The body is not valid: {error}.") from None


def _query_of(request: Request, form: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), form, strict=False)
    except msgspec.ValidationError as error:
        raise Problem(400, f"The query is not valid: {error}.") from None
