"""The console with no server behind it, for the library's own log."""

import contextlib
import socket
from collections.abc import Callable

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import RedirectResponse
from starlette.routing import Mount, Route

from stockade.errors import InvalidArgument
from stockade.server.console.app import Console
from stockade.server.console.sessions import PREFIX

_HOST = "127.0.0.1"


def serve(port: int, announce: Callable[[str], object]) -> None:
    """Until Ctrl-C."""
    console = Console()
    routes = [Route("/", RedirectResponse(f"{PREFIX}/")), Mount(PREFIX, console)]
    # Another site's name may resolve to loopback, and its pages would then have our origin.
    app = Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=[_HOST, "localhost"])])
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise InvalidArgument(f"Cannot listen on port {port}: {cause}. Choose another --port.") from None
    settings = uvicorn.Config(app, log_level="warning", access_log=False, server_header=False, proxy_headers=False)
    with listener, contextlib.suppress(KeyboardInterrupt):
        announce(console.invitation(f"http://{_HOST}:{listener.getsockname()[1]}"))
        uvicorn.Server(settings).run([listener])
