"""Listens, bounds each connection, serves, reloads and stops."""

import asyncio
import contextlib
import ipaddress
import itertools
import logging
import signal
import socket
import ssl
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from stockade import open_files
from stockade.errors import InvalidArgument, in_words
from stockade.server import shelves
from stockade.server.app import create_app
from stockade.server.config import Config
from stockade.server.credentials import KeyStore
from stockade.server.problems import PHRASE
from stockade.server.service import NO_DOMAIN, Service
from stockade.server.stores.store import Store

_HEADERS_TIMEOUT = 30
_MOST_IDLE = 4096
_ARRIVALS_BETWEEN_COUNTS = 128
_arrivals = itertools.count()
_BACKLOG = 2048
_QUIET_SECONDS = 1
_LAST_ANSWERS_TIMEOUT = 2  # seconds for requests to end once their sandboxes are gone
# Longer than the SDKs keep an idle connection, or one could be closed just as it is used again.
_IDLE_SECONDS = 310
_MOST_OPEN_FILES = 65536
_logger = logging.getLogger("stockade")


class _WithStatusPhrase(h11.Connection):
    def send(self, event: Any) -> Any:
        if isinstance(event, h11.Response) and event.status_code >= 400:
            headers = [each for each in event.headers if each[0] != PHRASE.encode()]
            phrase = dict(event.headers).get(PHRASE.encode(), event.reason)
            event = h11.Response(status_code=event.status_code, headers=headers, reason=phrase)
        return super().send(event)


class _BoundedConnection(H11Protocol):
    """Hangs up on a client that starts a request and does not get to the end of its headers."""

    _deadline: asyncio.TimerHandle | None = None
    _last_asked: float  # when it was made, or its latest request began

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.conn = _WithStatusPhrase(h11.SERVER)
        super().connection_made(transport)
        self._deadline = self.loop.call_later(_HEADERS_TIMEOUT, transport.abort)
        self._last_asked = self.loop.time()
        if next(_arrivals) % _ARRIVALS_BETWEEN_COUNTS == 0:
            self._make_room()

    def data_received(self, data: bytes) -> None:
        before = self.cycle
        super().data_received(data)
        if self.cycle is not before:
            self._last_asked = self.loop.time()
        is_under_way = self.cycle is not None and not self.cycle.response_complete
        if self.cycle is not before or is_under_way or self.transport.get_protocol() is not self:
            self._cancel_deadline()
        elif self._deadline is None:  # headers so far, or the rest of a body that was refused
            self._deadline = self.loop.call_later(_HEADERS_TIMEOUT, self.transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    def _make_room(self) -> None:
        """Closes the oldest idle connections, or a stranger could take the file descriptors that sandboxes need."""
        idle = [
            each for each in self.connections if isinstance(each, _BoundedConnection) and not each._works_for_a_key()
        ]
        for each in sorted(idle, key=lambda each: each._last_asked)[:-_MOST_IDLE]:
            each.transport.abort()

    def _works_for_a_key(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete and "key" in self.cycle.scope["state"]

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """We cut a reply short on purpose, since that is how a client learns that its sandbox died."""
    return not any(f"returned without {each} response" in str(record.msg) for each in ("completing", "starting"))


@dataclass(frozen=True, kw_only=True)
class Listening:
    host: str
    port: int
    certificate: str | None = None
    private_key: str | None = None
    domain: str | None = None
    drain: float
    save_time: float


class _DrainingServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would stop listening at once, but a command under way still needs its input and its signals."""
        yield

    def hang_up(self) -> None:
        """Drops the clients that have stopped reading."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def listen(where: Listening) -> socket.socket:
    check_certificate(where)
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


def _url_of(listener: socket.socket, where: Listening) -> str:
    address, port = listener.getsockname()[:2]
    host = where.host
    if ipaddress.ip_address(address).is_unspecified:
        host = socket.gethostname()
    return f"{'https' if where.certificate else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _service(config: Config, keys: KeyStore, listener: socket.socket, where: Listening) -> Service:
    address, port = listener.getsockname()[:2]
    is_local = ipaddress.ip_address(address).is_loopback
    # Browsers and curl take every name under `localhost` for this machine.
    domain = where.domain or (f"sandbox.localhost:{port}" if is_local else NO_DOMAIN)
    try:
        store = Store(shelves.claim_folder())
    except OSError as error:
        raise InvalidArgument(f"The server cannot keep its state: {in_words(error)} Set STOCKADE_HOME.") from None
    return Service(keys, store, _url_of(listener, where), domain, is_local, config)


async def serve(
    load: Callable[[], Config],
    config: Config,
    keys: KeyStore,
    listener: socket.socket,
    where: Listening,
    on_ready: Callable[[Service], object],
) -> None:
    """Until SIGTERM or SIGINT. A second signal cuts the drain short, and a third the saving. SIGHUP calls `load`."""
    open_files.raise_limit(_MOST_OPEN_FILES)
    service = _service(config, keys, listener, where)
    server = _DrainingServer(
        uvicorn.Config(
            create_app(service),
            http=_BoundedConnection,
            log_level="warning",
            access_log=False,  # a signed URL is a credential
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=5 * _LAST_ANSWERS_TIMEOUT,
            ssl_certfile=where.certificate,
            ssl_keyfile=where.private_key,
        )
    )
    logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
    signals: asyncio.Queue[None] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        if sys.platform == "win32":
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(signals.put_nowait, None))
        else:
            loop.add_signal_handler(number, signals.put_nowait, None)
    reloads = asyncio.Event()
    if sys.platform != "win32":
        loop.add_signal_handler(signal.SIGHUP, reloads.set)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve([listener]))
        rounds = service.sweep_forever(), service.watch_volumes_forever(), _reload_forever(service, load, reloads)
        background = list(map(tasks.create_task, rounds))
        on_ready(service)
        await signals.get()
        await _drain(service, where.drain, signals)
        await _stop(service, where.save_time, signals)
        for task in background:
            task.cancel()
        server.should_exit = True
        loop.call_later(_LAST_ANSWERS_TIMEOUT, server.hang_up)


async def _reload_forever(service: Service, load: Callable[[], Config], asked: asyncio.Event) -> None:
    """Keys need no reload, since their file is read for each request."""
    while await asked.wait():
        asked.clear()
        try:
            config = await asyncio.to_thread(load)
        except Exception as error:  # whatever the file holds, it must not end the server and its sandboxes
            _logger.error("The settings stay as they were. %s", error)
        else:
            service.reconfigure(config)
            _logger.warning("The settings are reloaded, with the templates: %s", ", ".join(config.templates))


async def _stop(service: Service, seconds: float, signals: asyncio.Queue[None]) -> None:
    stopping, impatience = asyncio.create_task(service.registry.stop(seconds)), asyncio.create_task(signals.get())
    await asyncio.wait([stopping, impatience], return_when=asyncio.FIRST_COMPLETED)
    impatience.cancel()
    service.registry.give_up_saving()
    await stopping


async def _drain(service: Service, seconds: float, signals: asyncio.Queue[None]) -> None:
    service.registry.draining = True
    deadline = time.monotonic() + seconds
    while signals.empty() and time.monotonic() < deadline:
        # An application is often between two calls, so one quiet moment does not mean that it has finished.
        may_go_on = service.registry.all() and time.monotonic() - service.last_work < _QUIET_SECONDS
        if not (service.work or may_go_on):
            break
        await asyncio.sleep(0.05)
    if not signals.empty():
        signals.get_nowait()


def check_certificate(where: Listening) -> None:
    if not where.certificate:
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
            where.certificate, where.private_key, password=lambda: ""
        )
    except OSError as error:
        cure = "--tls-cert and --tls-key must be PEM files that belong together, the key with no passphrase"
        raise InvalidArgument(f"Cannot use the certificate ({error.strerror or error}). {cure}.") from None
