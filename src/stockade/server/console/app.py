"""The console's routes, none of which takes an API key. It is its own application, so that all get its headers."""

import asyncio
import importlib.resources
import json
import posixpath
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import Message, Receive, Scope, Send

from stockade.errors import StockadeError
from stockade.redrawing import redrawn
from stockade.server.console import biography, sessions
from stockade.server.console.history import History, Search, Text
from stockade.server.console.sessions import LIFETIME, PREFIX, Credentials, Session, Sessions, cookie_name
from stockade.server.credentials import LONGEST_PASSWORD, OperatorStore
from stockade.server.problems import Problem, problem_for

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
_LARGEST_BODY = 32 << 10
T = TypeVar("T")
Handler = Callable[[Request, Session], Awaitable[object]]


class _SignIn(Struct, forbid_unknown_fields=True):
    name: Text
    password: Annotated[str, Meta(max_length=LONGEST_PASSWORD)]


class _SetUp(_SignIn):
    token: Text


class Console:
    """An ASGI application, to be mounted at PREFIX. By itself it only reads the audit log and kept changes."""

    def __init__(self) -> None:
        self._sessions = Sessions(OperatorStore())
        static = importlib.resources.files(__package__) / "static"
        self._files = {each.name: each.read_bytes() for each in static.iterdir() if each.name.endswith(tuple(_TYPES))}
        # Its own, so that searches can never use up the threads that the API needs.
        self._readers = ThreadPoolExecutor(3, "stockade-console")
        routes = [
            Route("/", self._file),
            Route("/static/{name}", self._file),
            Mount("/api", routes=self.api_routes()),
            *self.other_routes(),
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
            *(self._guarded(*each) for each in self.handlers()),
        ]

    def handlers(self) -> list[tuple[str, str, Handler]]:
        """Each is for an operator who has signed in."""
        return [
            ("DELETE", "/session", self._sign_out),
            ("GET", "/overview", self._overview),
            ("GET", "/sandboxes/{id}", self._sandbox),
            ("GET", "/sandboxes/{id}/surroundings", self._surroundings),
            ("GET", "/sandboxes/{id}/changes", self._changes),
            ("GET", "/audit", self._search),
            ("GET", "/audit/{seq}", self._record),
        ]

    def other_routes(self) -> list[BaseRoute]:
        return []

    def _guarded(self, method: str, path: str, handle: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            sessions.require_own_origin(request)
            session = self._sessions.find(sessions.cookie_of(request), request.headers.get(sessions.TOKEN_HEADER, ""))
            result = await handle(request, session)
            return result if isinstance(result, Response) else _answer(result)

        return Route(path, endpoint, methods=[method])

    async def _welcome(self, request: Request) -> Response:
        return _answer({"has_operators": self._sessions.has_operators})

    async def _set_up(self, request: Request) -> Response:
        sessions.require_own_origin(request)
        given = await body_of(request, _SetUp)
        return _signed_in(request, await self._sessions.set_up(given.token, given.name, given.password))

    async def _sign_in(self, request: Request) -> Response:
        sessions.require_own_origin(request)
        given, address = await body_of(request, _SignIn), request.client.host if request.client else ""
        return _signed_in(request, await self._sessions.sign_in(given.name, given.password, address))

    async def _sign_out(self, request: Request, session: Session) -> Response:
        self._sessions.end(session)
        response = _answer({})
        response.delete_cookie(cookie_name(request), path=PREFIX)
        return response

    async def _overview(self, request: Request, session: Session) -> dict[str, Any]:
        return {"operator": session.operator.name, "has_server": False, "sandboxes": 0, "approvals": []}

    async def _sandbox(self, request: Request, session: Session) -> dict[str, Any]:
        return await self._read(lambda history: _summary(history, request)) | {"live": None}

    async def _surroundings(self, request: Request, session: Session) -> dict[str, Any]:
        return await self._read(lambda history: biography.surroundings(history, _summary(history, request)))

    async def _changes(self, request: Request, session: Session) -> object:
        return {"folders": await self._read(lambda history: biography.changes(_summary(history, request)["sandbox"]))}

    async def _search(self, request: Request, session: Session) -> object:
        return vars(await self._read(lambda history: history.search(query_of(request, Search))))

    async def _record(self, request: Request, session: Session) -> object:
        seq = request.path_params["seq"]
        found = await self._read(lambda history: history.record(int(seq))) if re.fullmatch("[0-9]{1,18}", seq) else None
        if found is None:
            raise Problem(404, "The audit log has no such record. It may have been pruned.")
        outputs = {name: found.body.get(name) for name in ("stdout", "stderr", "results", "error")}
        return {**found.to_dict(), "shown": {name: redrawn(str(text)) for name, text in outputs.items() if text}}

    async def _read(self, query: Callable[[History], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._readers, lambda: query(History()))


def _summary(history: History, request: Request) -> dict[str, Any]:
    if found := biography.summary(history, request.path_params["id"]):
        return found
    raise Problem(404, "The audit log has no sandbox with that id. Its records may have been pruned.")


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


async def body_of(request: Request, form: type[T]) -> T:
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


def query_of(request: Request, form: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), form, strict=False)
    except msgspec.ValidationError as error:
        raise Problem(400, f"The query is not valid: {error}.") from None
