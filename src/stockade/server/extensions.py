"""What the server has beside the API."""

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from stockade.server import metrics
from stockade.server.console.app import Console
from stockade.server.console.web import PREFIX
from stockade.server.service import Service


def install(app: FastAPI, service: Service) -> None:
    """Called once, after the API's routes are in place and before the server listens."""
    console = Console(service.registry)
    service.approver = console.queue.ask
    service.banner.append(console.invitation(service.url))
    for path in ("/", PREFIX):
        app.add_route(path, _to_the_console, include_in_schema=False)
    app.mount(PREFIX, console)
    metrics.install(app, service, lambda: len(console.queue.waiting()))


async def _to_the_console(request: Request) -> Response:
    return RedirectResponse(f"{PREFIX}/")
