"""The few calls that we make to the API server.

They go through aiohttp directly: the generated client's WebSockets ignore a kubeconfig's proxy and server name.
"""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

import aiohttp
from aiohttp.abc import ResolveResult

from stockade.backends.kubernetes import reasons
from stockade.backends.kubernetes.credentials import Credentials
from stockade.backends.kubernetes.reasons import Record, Refused
from stockade.backends.shared import streams
from stockade.errors import BackendUnavailable

PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")

_TIMEOUT = 60
_TRIES = 5
_WATCH_SECONDS = 600
_GROUPS = {"pods": "api/v1", "networkpolicies": "apis/networking.k8s.io/v1"}
_METHODS = {"create": "POST", "delete": "DELETE", "list": "GET", "watch": "GET"}


class Api:
    def __init__(self, credentials: Credentials, namespace: str) -> None:
        self.namespace = namespace
        self._credentials = credentials
        self._refreshing = asyncio.Lock()
        self._session = aiohttp.ClientSession(
            connector=_Connector(limit=0, resolver=_Resolver(), socket_factory=_new_socket),
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT),
            headers={"User-Agent": "stockade", "Accept-Encoding": "identity"},
            read_bufsize=1 << 20,
        )
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._session.detach)

    async def close(self) -> None:
        await self._session.close()

    async def create_pod(self, pod: Record) -> Record:
        return await self._call("create", "pods", json=pod)

    async def delete_pod(self, name: str) -> None:
        try:
            await self._call("delete", "pods", name)
        except Refused as refusal:
            if refusal.status != 404:
                raise

    async def list(self, resource: str, **query: str) -> Record:
        return await self._call("list", resource, params=query)

    @contextlib.asynccontextmanager
    async def watch_pods(self, **query: str) -> AsyncIterator[AsyncIterator[Record]]:
        query |= {"watch": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        timeout = aiohttp.ClientTimeout(total=_WATCH_SECONDS + _TIMEOUT, connect=_TIMEOUT)
        with self._reaching():
            async with await self._open("watch", "pods", params=query, timeout=timeout) as response:
                yield (json.loads(line) async for line in response.content)

    async def exec(self, pod: str, container: str, command: Sequence[str]) -> aiohttp.ClientWebSocketResponse:
        query = [("container", container), *((stream, "true") for stream in ("stdin", "stdout", "stderr"))]
        query += [("command", word) for word in command]
        options = await self._options()
        with self._reaching():
            try:
                websocket: aiohttp.ClientWebSocketResponse = await self._session.ws_connect(
                    self._url("pods", f"{pod}/exec"), params=query, protocols=PROTOCOLS, heartbeat=_TIMEOUT, **options
                )
            except aiohttp.WSServerHandshakeError as error:
                raise reasons.exec_refusal(error.status, self.namespace) from error
        return websocket

    async def _call(self, verb: str, resource: str, name: str = "", **arguments: Any) -> Record:
        with self._reaching():
            async with await self._open(verb, resource, name, **arguments) as response:
                return dict(json.loads(await response.read()))

    async def _open(self, verb: str, resource: str, name: str = "", **arguments: Any) -> aiohttp.ClientResponse:
        """Tries again only where the answer shows that nothing was done."""
        for tried in range(1, _TRIES + 1):
            options = await self._options()
            response = await self._session.request(
                _METHODS[verb], self._url(resource, name), allow_redirects=False, **options, **arguments
            )
            if response.status < 300:
                return response
            async with response:
                message = _message_in(await response.read())
            # A quota's count is one object, so pods that are made at once can conflict over it.
            is_busy = response.status == 429 or (response.status == 409 and "resourcequotas" in message)
            if response.status == 401 and tried == 1:
                self._credentials.doubt()
            elif is_busy and tried < _TRIES:
                await asyncio.sleep(0.1 * 2**tried)
            else:
                break
        raise reasons.refusal(response.status, message, verb, resource, self.namespace)

    async def _options(self) -> Mapping[str, Any]:
        async with self._refreshing:
            await self._credentials.refresh()
        return self._credentials.request_options

    def _url(self, resource: str, name: str) -> str:
        return f"{self._credentials.host}/{_GROUPS[resource]}/namespaces/{self.namespace}/{resource}/{name}".rstrip("/")

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError, TypeError, ValueError) as error:
            problem = reasons.plain(error) or "it does not answer"
            raise BackendUnavailable(
                f"The cluster at {self._credentials.host} cannot be reached: {problem}. Try `kubectl get pods`."
            ) from error


def _message_in(body: bytes) -> str:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return reasons.plain(json.loads(body)["message"])
    return reasons.plain(body)


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    connection = socket.socket(*address[:3])
    streams.keep_from_forks(connection)
    return connection


class _Connector(aiohttp.TCPConnector):
    def __del__(self, _warnings: Any = None) -> None:
        """Only a forked child drops one that is open, and must leave it alone: its loop is the parent's."""


class _Resolver(aiohttp.ThreadedResolver):
    """Pods are deleted as the process exits, when asyncio can no longer look a name up."""

    def __init__(self) -> None:
        super().__init__()
        self._last: dict[tuple[str, int], list[ResolveResult]] = {}

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        with contextlib.suppress(RuntimeError):
            self._last[host, port] = await super().resolve(host, port, family)
        if (host, port) not in self._last:
            raise OSError(f"{host} cannot be looked up any more")
        return self._last[host, port]
