"""Listens, serves and drains."""

import asyncio
import contextlib
import ipaddress
import logging
import resource
import signal
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import uvicorn

from stockade.errors import InvalidArgument
from stockade.server.app import create_app
from stockade.server.config import Config
from stockade.server.connections import Connection, is_worth_logging
from stockade.server.keys import KeyStore
from stockade.server.registry import Registry
from stockade.server.service import Service

_BACKLOG = 2048
_QUIET_SECONDS = 1
_LAST_ANSWERS = 2  # seconds for requests to end once their sandboxes are gone
# Longer than the SDKs keep an idle connection, or one could be closed just as it is used again.
_IDLE_SECONDS = 310
_MOST_OPEN_FILES = 65536


@dataclass(frozen=True, kw_only=True)
class Listening:
    host: str
    port: int
    certificate: str | None = None
    private_key: str | None = None
    drain: float


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would stop listening at once, but a command under way still needs its input and its signals."""
        yield

    def hang_up(self) -> None:
        """On the clients that have stopped reading."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def listen(where: Listening) -> socket.socket:
    if where.certificate:
        _check_certificate(where.certificate, where.private_key)
    try:
        family, _, _, _, address = socket.getaddrinfo(where.host, where.port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        message = f"Cannot listen on {where.host} port {where.port}: {cause}. Choose another --host or --port."
        raise InvalidArgument(message) from None
    # Connections inherit it. Without it each small reply of a stream waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket, where: Listening) -> str:
    address, port = listener.getsockname()[:2]
    host = where.host
    if ipaddress.ip_address(address).is_unspecified:
        host = socket.gethostname()
    return f"{'https' if where.certificate else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


async def serve(
    config: Config, keys: KeyStore, listener: socket.socket, where: Listening, on_ready: Callable[[Service], object]
) -> None:
    """Until SIGTERM or SIGINT. A second signal cuts the drain short."""
    _raise_limit_on_open_files()
    service = Service(config, keys, Registry(config), url_of(listener, where))
    server = _Server(
        uvicorn.Config(
            create_app(service),
            http=Connection,
            log_level="warning",
            access_log=False,  # a signed URL is a credential
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=5 * _LAST_ANSWERS,
            ssl_certfile=where.certificate,
            ssl_keyfile=where.private_key,
        )
    )
    logging.getLogger("uvicorn.error").addFilter(is_worth_logging)
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve([listener]))
        sweeping = tasks.create_task(service.sweep_forever())
        on_ready(service)
        await signals.get()
        await _drain(service, where.drain, signals)
        sweeping.cancel()
        server.should_exit = True
        asyncio.get_running_loop().call_later(_LAST_ANSWERS, server.hang_up)


async def _drain(service: Service, seconds: float, signals: asyncio.Queue[None]) -> None:
    service.registry.draining = True
    deadline = time.monotonic() + seconds
    while signals.empty() and time.monotonic() < deadline:
        # An application is often between two calls, so one quiet moment does not mean that it has finished.
        may_go_on = service.registry.all() and time.monotonic() - service.last_work < _QUIET_SECONDS
        if not (service.work or may_go_on):
            break
        await asyncio.sleep(0.05)
    await service.registry.kill_all("the server is shutting down")


def _check_certificate(certificate: str, private_key: str | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, private_key, password=lambda: "")
    except OSError as error:
        cure = "--tls-cert and --tls-key must be PEM files that belong together, the key with no passphrase"
        raise InvalidArgument(f"Cannot use the certificate ({error.strerror or error}). {cure}.") from None


def _raise_limit_on_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
    if 0 < soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
