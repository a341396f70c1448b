"""Puts the web application together, and turns whatever stops a request into the error format of the SDK's call."""

import logging
import re

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import RedirectResponse

from stockade import __version__
from stockade.errors import StockadeError
from stockade.server import metrics
from stockade.server.api import access, commands, files, interpreter, sandboxes, secrets, snapshots, streaming, volumes
from stockade.server.bodies import BoundedBodies
from stockade.server.console.live import ServerConsole
from stockade.server.console.sessions import PREFIX
from stockade.server.ports import Ports
from stockade.server.problems import PHRASE, Problem, no_such_sandbox, not_offered, not_valid, problem_for
from stockade.server.service import Service

# The SDKs' other calls, by their paths. They get a 400, since the SDKs take a 404 for a missing sandbox.
_NOT_OFFERED = {
    r"/sandboxes/[^/]+/(logs|refreshes)": ("that call", ""),
    r"/(default-)?templates(/.*)?": ("template builds", "The operator defines templates in the server's --config."),
}
_LONGEST_PHRASE = 1000
_logger = logging.getLogger("stockade")


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="Stockade",
        version=__version__,
        docs_url=None,  # these two pages load their scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        # Spans and logs could carry signed URLs and clients' values off the machine.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    for kind in (Problem, StockadeError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _answer)
    access.describe_security(app)
    for part in (sandboxes, snapshots, secrets, volumes, interpreter, commands, files):
        app.include_router(part.routes)
    app.include_router(files.content_routes)
    app.include_router(volumes.content_routes)

    @app.get("/health", responses={"default": {"model": access.Error}})
    async def health(request: Request) -> dict[str, str]:
        """The server's, which fails while it drains. With a sandbox's id and token, that sandbox's."""
        if "e2b-sandbox-id" in request.headers:
            if (record := access.sandbox_of(request, service)).state == "paused":
                raise no_such_sandbox(record.id, 502, "It is paused.")
        elif service.registry.draining:
            raise Problem(503, "The server is shutting down.", reason="draining")
        return {"status": "ok"}

    @app.get("/ready", responses={"default": {"model": access.Error}})
    async def ready(request: Request) -> dict[str, str]:
        """Fails until each template has started a sandbox, and while the server drains. A key is told the cause."""
        if service.registry.draining:
            raise Problem(503, "The server is shutting down.", reason="draining")
        if faults := await service.trials.faults(service.registry.config.templates.values()):
            causes = " ".join(f"{name}: {fault}" for name, fault in faults.items())
            if not access.key_in(request, request.headers.get("x-api-key")):
                causes = "The server's log says why, as does this route with an X-API-Key."
            raise Problem(503, f"A template has not started a sandbox. {causes}", reason="not_ready")
        return {"status": "ready"}

    console = ServerConsole(service)
    service.registry.approver = console.queue.ask
    service.banner.append(console.invitation(service.url))
    for path in ("/", PREFIX):
        app.add_route(path, _to_the_console, include_in_schema=False)
    app.mount(PREFIX, console)
    metrics.install(app, service, lambda: len(console.queue.waiting()))
    app.add_middleware(BoundedBodies)
    app.add_middleware(Ports, service=service)
    return app


async def _to_the_console(request: Request) -> RedirectResponse:
    return RedirectResponse(f"{PREFIX}/")


async def _answer(request: Request, error: Exception) -> Response:
    problem, path = _problem(request, error), request.scope["path"]
    if problem.status == 502 and "sandbox_id" in request.path_params:
        problem = Problem(404, problem.message, reason="no_such_sandbox")
    if problem.reason == "unavailable":  # only the operator can mend it
        _logger.error("%s", problem.message)
    for observer in request.app.state.service.registry.observers:
        observer.refused(problem)
    is_rpc = path.startswith(("/process.", "/filesystem."))
    # A client reads a streaming call's message only from its last frame.
    is_stream = (
        is_rpc and request.headers.get("content-type") == streaming.CONTENT_TYPE and hasattr(request.state, "hosted")
    )
    if is_stream and problem.reason not in ("malformed", "too_large"):
        return Response(streaming.last_frame(problem), media_type=streaming.CONTENT_TYPE)
    response = problem.response(for_rpc=is_rpc)
    if path.startswith(("/execute", "/contexts")):  # the JavaScript SDK shows the status line, and not the body
        response.headers[PHRASE] = re.sub("[^ -~]", "?", problem.message[:_LONGEST_PHRASE]).strip()
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _problem(request: Request, error: Exception) -> Problem:
    if isinstance(error.__cause__, Problem):  # FastAPI wraps what is raised while it reads a body
        return error.__cause__
    if isinstance(error, Problem | StockadeError):
        return problem_for(error)
    if isinstance(error, RequestValidationError):
        return not_valid(error.errors())
    if not isinstance(error, HTTPException):
        return Problem(400, "The client hung up before the end of its request.")
    path = request.scope["path"]
    if error.status_code in (404, 405):
        if problem := access.port_refusal(request):
            return problem
        for pattern, refusal in _NOT_OFFERED.items():
            if re.fullmatch(f"(/v[23])?({pattern})", path):
                return not_offered(*refusal)
        return Problem(error.status_code, f"{error.detail}: {request.method} {path[:200]}")
    return Problem(error.status_code, str(error.detail))
