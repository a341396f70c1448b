"""Calls a running server as an operator. It follows no redirect and uses no proxy, since it carries a password."""

import contextlib
import http.client
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from stockade.cli.exits import UsageError
from stockade.errors import StockadeError

_TIMEOUT = 60
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


class ServerError(StockadeError):
    """The server cannot be reached, or refused."""


class ConsoleClient:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self._connect = _CONNECTIONS[parts.scheme]
            self._host, self._port = parts.hostname or "", parts.port or self._connect.default_port
        except (KeyError, ValueError):
            self._host = ""
        if not self._host:
            raise UsageError(f"{url} is not a server's address, such as http://127.0.0.1:8900.")
        self._url = url
        self._headers = {"Content-Type": "application/json"}

    @contextlib.contextmanager
    def session(self, name: str, password: str) -> Iterator[None]:
        self._headers["X-Console-Token"] = self.call("POST", "session", {"name": name, "password": password})["token"]
        try:
            yield
        finally:
            with contextlib.suppress(ServerError):
                self.call("DELETE", "session")

    def call(self, method: str, path: str, body: object = None) -> Any:
        try:
            with contextlib.closing(self._connect(self._host, self._port, timeout=_TIMEOUT)) as connection:
                content = None if body is None else json.dumps(body)
                connection.request(method, f"/console/api/{path}", content, self._headers)
                reply = connection.getresponse()
                answer = json.loads(reply.read())
        except OSError as error:
            cure = "Start it with `stockade serve`, or pass --url"
            raise ServerError(f"Cannot reach a server at {self._url}: {error.strerror or error}. {cure}.") from None
        except (http.client.HTTPException, ValueError):
            answer = None
        if not isinstance(answer, dict) or (path == "welcome" and "has_operators" not in answer):
            raise ServerError(f"What answers at {self._url} is not `stockade serve`. Check --url, and http or https.")
        if reply.status != 200:
            raise ServerError(str(answer.get("message", f"The server answered with status {reply.status}.")))
        if cookie := reply.getheader("Set-Cookie"):
            self._headers["Cookie"] = cookie.partition(";")[0]
        return answer
