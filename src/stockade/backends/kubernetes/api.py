"""The few calls that we make to the API server, the credentials for them, and what its refusals mean.

They go through aiohttp directly: the generated client's WebSockets ignore a kubeconfig's proxy and server name.
"""

import asyncio
import contextlib
import json
import os
import socket
import ssl
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp.abc import ResolveResult
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import incluster_config, kube_config

from stockade.backends.kubernetes.manifest import ApiObject
from stockade.backends.shared import streams
from stockade.backends.shared.arguments import one_line
from stockade.errors import BackendUnavailable

_FRESH_FOR = 60
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_OWN_NAMESPACE = Path(incluster_config.SERVICE_TOKEN_FILENAME).with_name("namespace")
PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")
_TIMEOUT = 60
_TRIES = 5
_WATCH_SECONDS = 600
_GROUPS = {"pods": "api/v1", "networkpolicies": "apis/networking.k8s.io/v1"}
_METHODS = {"create": "POST", "delete": "DELETE", "list": "GET", "watch": "GET"}
_GRANT = "Grant the role in deploy/kubernetes/10-role.yaml, or pick another `namespace`."
_LOG_IN = "The cluster does not accept our credentials. Log in again, or renew the kubeconfig."
# By words of the API server's message.
_CAUSES = {
    "exceeded quota": "The quota of {namespace} is used up: {message}. Close sandboxes, ask for less, or raise it.",
    "failed quota": "The quota of {namespace} refuses the pod: {message}. Add a LimitRange with a default for that.",
    "cannot {verb} resource": "We lack the permission to {verb} {resource} in {namespace}: {message}. " + _GRANT,
    "RuntimeClass": "runtime_class: {message}. `kubectl get runtimeclasses` lists those that there are.",
    'namespaces "': "namespace: {message}. Create it, or name another.",
}


class Credentials:
    """The cluster's address and who we are to it, kept fresh. Nothing is ever written back to a kubeconfig."""

    def __init__(self, paths: str | None, context: str | None) -> None:
        self._paths = paths
        self._context = context
        self._loader: kube_config.KubeConfigLoader | None = None
        self._loaded_at: float | None = None
        self._tls_files: tuple[object, ...] = ()
        self.host = self.namespace = ""
        self.request_options: dict[str, Any] = {}

    def invalidate(self) -> None:
        """Has the next refresh read everything again."""
        self._loader = self._loaded_at = None

    async def refresh(self) -> None:
        if self._loaded_at is not None and time.monotonic() < self._loaded_at + _FRESH_FOR:
            return
        try:
            settings = await self._load()
            files = settings.ssl_ca_cert, settings.cert_file, settings.key_file, settings.verify_ssl
            token = settings.api_key.get("BearerToken")
            self.request_options = {
                "headers": {"Authorization": token.strip()} if token else {},
                "ssl": self.request_options["ssl"] if files == self._tls_files else _tls(settings),
                "server_hostname": settings.tls_server_name,
                "proxy": settings.proxy or (_usual_proxy(settings.host) if self._paths else None),
            }
        except Exception as error:  # the library checks little, so a wrong file fails in every way
            self.invalidate()
            source = f"The kubeconfig {self._paths}" if self._paths else "This pod's service account"
            # A YAML error quotes the line, which may hold a token.
            mark = getattr(error, "problem_mark", None)
            problem = f"line {mark.line + 1} is not valid YAML" if mark else plain(error) or type(error).__name__
            raise BackendUnavailable(f"{source} cannot be used: {problem}. Try it with `kubectl get pods`.") from None
        self.host, self._tls_files, self._loaded_at = settings.host, files, time.monotonic()

    async def _load(self) -> Any:
        settings = Configuration(host="")
        if self._paths is None:
            incluster_config.load_incluster_config(settings, try_refresh_token=False)
            self.namespace = _OWN_NAMESPACE.read_text().strip()
            return settings
        if self._loader is None:
            self._tls_files = ()
            merger = kube_config.KubeConfigMerger(self._paths)
            # The library would take the last file's, and so perhaps another cluster than kubectl does. Once it is
            # chosen it stays, since our pods are there.
            current = (each.get("current-context") for each in merger.config_files.values())
            self._context = self._context or next(filter(None, current), None)
            self._loader = kube_config.KubeConfigLoader(merger.config, self._context, config_base_path=None)
        loader = self._loader
        await loader.load_and_set(settings)
        self.namespace = (loader.current_context or {})["context"].get("namespace") or "default"
        server = urlsplit(settings.host)
        if server.scheme not in ("http", "https"):
            raise ValueError("its cluster has no `server` address")
        if server.scheme == "http":  # for `kubectl proxy`, which needs no token
            if server.hostname not in _LOOPBACK or settings.proxy:
                raise ValueError("its `server` must be https://, or code and secrets would cross the network in clear")
            settings.api_key = {}
        return settings


def _tls(settings: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates of older clusters lack a key identifier
    if settings.cert_file:
        context.load_cert_chain(settings.cert_file, settings.key_file)
    if not settings.verify_ssl:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _usual_proxy(url: str) -> str | None:
    parts = urlsplit(url)
    if parts.hostname in _LOOPBACK or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)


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

    async def create_pod(self, pod: ApiObject) -> ApiObject:
        return await self._call("create", "pods", json=pod)

    async def delete_pod(self, name: str) -> None:
        try:
            await self._call("delete", "pods", name)
        except ApiRefusal as refusal:
            if refusal.status != 404:
                raise

    async def list(self, resource: str, **query: str) -> ApiObject:
        return await self._call("list", resource, params=query)

    @contextlib.asynccontextmanager
    async def watch_pods(self, **query: str) -> AsyncIterator[AsyncIterator[ApiObject]]:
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
                raise _exec_refusal(error.status, self.namespace) from error
        return websocket

    async def _call(self, verb: str, resource: str, name: str = "", **arguments: Any) -> ApiObject:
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
                self._credentials.invalidate()
            elif is_busy and tried < _TRIES:
                await asyncio.sleep(0.1 * 2**tried)
            else:
                break
        raise _refusal(response.status, message, verb, resource, self.namespace)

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
            problem = plain(error) or "it does not answer"
            raise BackendUnavailable(
                f"The cluster at {self._credentials.host} cannot be reached: {problem}. Try `kubectl get pods`."
            ) from error


class ApiRefusal(BackendUnavailable):
    """The API server answered, with an error."""

    status = 0


def plain(text: object) -> str:
    """Fit to stand inside a sentence of ours."""
    return one_line(text, 1000).rstrip(".")


def _refusal(status: int, message: str, verb: str, resource: str, namespace: str) -> ApiRefusal:
    other = "The cluster refused to {verb} {resource} in {namespace} ({status}): {message}."
    text = next((text for words, text in _CAUSES.items() if words.format(verb=verb) in message), other)
    facts = {"status": status, "message": message, "verb": verb, "resource": resource}
    error = ApiRefusal(_LOG_IN if status == 401 else text.format(namespace=f"the namespace {namespace!r}", **facts))
    error.status = status
    return error


def _exec_refusal(status: int, namespace: str) -> BackendUnavailable:
    if status == 403:
        return BackendUnavailable(f"We lack the permission to use pods/exec in the namespace {namespace!r}. {_GRANT}")
    cure = "The API server must reach the node, and any proxy before it must pass WebSockets."
    return BackendUnavailable(_LOG_IN if status == 401 else f"The cluster refused to enter the pod ({status}). {cure}")


def _message_in(body: bytes) -> str:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return plain(json.loads(body)["message"])
    return plain(body)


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
