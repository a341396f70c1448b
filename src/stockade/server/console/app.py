"""The console as an application of its own, so that none of its routes can miss its headers."""

import importlib.resources
import posixpath

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.types import Message, Receive, Scope, Send

from stockade.errors import StockadeError
from stockade.server.console import web
from stockade.server.console.approvals import ApprovalQueue
from stockade.server.console.routes import Routes
from stockade.server.console.screens import Screens
from stockade.server.console.sessions import Sessions
from stockade.server.operators import OperatorStore
from stockade.server.problems import Problem, problem_for
from stockade.server.registry import Registry

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


class Console:
    """An ASGI application, to be mounted at `web.PREFIX`."""

    def __init__(self, registry: Registry) -> None:
        self.queue = ApprovalQueue()
        self._sessions = Sessions(OperatorStore())
        static = importlib.resources.files(__package__) / "static"
        self._files = {each.name: each.read_bytes() for each in static.iterdir() if _suffix(each.name) in _TYPES}
        screens = Screens(self._sessions, registry)
        routes = [
            Route("/", self._file),
            Route("/static/{name}", self._file),
            Mount("/api", routes=Routes(registry, self._sessions, self.queue, screens).all()),
            WebSocketRoute("/view/{ticket}/socket", screens.socket),
            Route("/view/{ticket}/{path:path}", screens.asset),
        ]
        self._app = Starlette(routes=routes, exception_handlers={Problem: _refuse, StockadeError: _refuse})

    def invitation(self, url: str) -> str:
        """For the server to print. The token is in the fragment, which no proxy or log sees."""
        if token := self._sessions.setup_token:
            return f"Console: {url}{web.PREFIX}/#setup={token}  (open it to become the first operator)"
        return f"Console: {url}{web.PREFIX}/"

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
        return Response(self._files[name], media_type=_TYPES[_suffix(name)])


def _suffix(name: str) -> str:
    return posixpath.splitext(name)[1]


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, Problem | StockadeError)
    return problem_for(error).response()
