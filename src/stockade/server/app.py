"""Puts the web application together."""

from fastapi import FastAPI, Request
from starlette.responses import RedirectResponse

from stockade import __version__
from stockade.server import metrics
from stockade.server.api import access, commands, failures, filesystem, interpreter, sandboxes, schema, transfers
from stockade.server.bodies import BoundedBodies
from stockade.server.console.app import Console
from stockade.server.console.web import PREFIX
from stockade.server.problems import Problem
from stockade.server.service import Service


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
    failures.install(app)
    schema.describe_security(app)
    for module in (sandboxes, interpreter, commands, filesystem, transfers):
        app.include_router(module.routes)

    @app.get("/health", responses={"default": {"model": schema.Error}})
    async def health(request: Request) -> dict[str, str]:
        """The server's, which fails while it drains. With a sandbox's id and token, that sandbox's."""
        if "e2b-sandbox-id" in request.headers:
            access.sandbox_of(request, service)
        elif service.registry.draining:
            raise Problem(503, "The server is shutting down.", reason="draining")
        return {"status": "ok"}

    console = Console(service.registry)
    service.approver = console.queue.ask
    service.banner.append(console.invitation(service.url))
    for path in ("/", PREFIX):
        app.add_route(path, _to_the_console, include_in_schema=False)
    app.mount(PREFIX, console)
    metrics.install(app, service, lambda: len(console.queue.waiting()))
    app.add_middleware(BoundedBodies)
    return app


async def _to_the_console(request: Request) -> RedirectResponse:
    return RedirectResponse(f"{PREFIX}/")
