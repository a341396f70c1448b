"""The web server behind watch(). It listens on loopback, for as long as its desktop lasts."""

import asyncio
import hmac
import logging
import secrets
from http import HTTPStatus

from websockets.asyncio import server as websockets
from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from stockade.desktop.screen import Screen
from stockade.desktop.view import assets
from stockade.desktop.view.bridge import Bridge
from stockade.errors import SandboxClosed

_LOOPBACK = "127.0.0.1"
_OUR_NAMES = (_LOOPBACK, "localhost")
_LONGEST_MESSAGE = 1 << 16
# At its usual levels the library would log each URL, with its token, and what a person types.
_silent_logger = logging.Logger("stockade.view", logging.CRITICAL + 1)


class ViewServer:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._tokens: dict[str, str] = {}  # by person
        self._starting = asyncio.Lock()
        self._listener: websockets.Server | None = None

    async def url_for(self, name: str) -> str:
        """The token is in the path, not in a cookie, which every other port of this machine would be sent too."""
        assets.novnc_folder()
        async with self._starting:
            await self._screen.session.gate()
            self._listener = self._listener or await websockets.serve(
                self._serve,
                _LOOPBACK,
                0,
                process_request=self._answer,
                compression=None,
                max_size=_LONGEST_MESSAGE,
                close_timeout=1,
                server_header=None,
                logger=_silent_logger,
            )
        try:
            await self._screen.session.gate()
        except SandboxClosed:  # it ended before there was a listener to close
            self.close()
            raise
        port = next(iter(self._listener.sockets)).getsockname()[1]
        return f"http://{_LOOPBACK}:{port}/{self._tokens.setdefault(name, secrets.token_urlsafe(32))}/"

    def close(self) -> None:
        """Each open page ends by itself, once it has been told why."""
        if self._listener:
            self._listener.close(close_connections=False)

    def _answer(self, connection: websockets.ServerConnection, request: Request) -> Response | None:
        """None lets the WebSocket open."""
        name, path = self._read_path(request)
        hosts, origins = request.headers.get_all("Host"), request.headers.get_all("Origin")
        # Any port, since a tunnel may lead here from another. Another name would be DNS rebinding.
        if name is None or len(hosts) != 1 or hosts[0].partition(":")[0] not in _OUR_NAMES:
            return _response(HTTPStatus.FORBIDDEN, "Open the whole URL that watch() gave.")
        if origins not in ([], [f"http://{hosts[0]}"]):
            return _response(HTTPStatus.FORBIDDEN, "Other pages may not use this view.")
        if path == "socket":
            return None
        if asset := assets.find(path):
            return _response(HTTPStatus.OK, asset)
        return _response(HTTPStatus.NOT_FOUND, "There is no such file.")

    async def _serve(self, connection: websockets.ServerConnection) -> None:
        async def receive() -> bytes | str | None:
            try:
                return await connection.recv()
            except ConnectionClosed:
                return None

        name = connection.request and self._read_path(connection.request)[0]
        assert name
        await Bridge(self._screen, name, receive, connection.send).run()

    def _read_path(self, request: Request) -> tuple[str | None, str]:
        """The person whose token it starts with, and the rest of it."""
        path = request.path.partition("?")[0]
        for name, token in self._tokens.items():
            start = f"/{token}/"
            if hmac.compare_digest(path[: len(start)].encode(errors="replace"), start.encode()):
                return name, path[len(start) :]
        return None, ""


def _response(status: HTTPStatus, content: assets.Asset | str) -> Response:
    body, kind = (f"{content}\n".encode(), "text/plain; charset=utf-8") if isinstance(content, str) else content
    about = {"Content-Type": kind, "Content-Length": str(len(body)), "Connection": "close"}
    return Response(status, status.phrase, Headers({**assets.HEADERS, **about}), body)
