"""The flags of `stockade mcp --http`."""

import asyncio
import ipaddress
import os
import re
import socket
from typing import TYPE_CHECKING, NamedTuple

from stockade.cli.exits import UsageError
from stockade.cli.printing import Printer
from stockade.errors import StockadeError
from stockade.gate.approval import POLICY, ApprovalRequest, Decision
from stockade.mcp_server.clients import Offer
from stockade.sandbox import arguments

if TYPE_CHECKING:
    from stockade.mcp_server.http import HttpSettings

_TOKEN_VARIABLE = "STOCKADE_MCP_TOKEN"
_TOKEN = re.compile(r"[!-~]{16,1024}")
_HOST_NAME = re.compile(r"[A-Za-z0-9._-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\]")
_MAKE_A_TOKEN = 'Make one with: python -c "import secrets; print(secrets.token_urlsafe())"'
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_MOST_CLIENTS = 1000


class Settings(NamedTuple):
    host: str | None
    port: int | None
    token_file: str | None
    allow_host: list[str] | None
    max_clients: int | None
    idle_timeout: float | None

    def require_none(self) -> None:
        for name, value in self._asdict().items():
            if value is not None and value != []:
                raise UsageError(f"--{name.replace('_', '-')} needs --http.")


def serve(offer: Offer, settings: Settings, printer: Printer) -> None:
    from stockade.mcp_server import http

    host = "127.0.0.1" if settings.host is None else settings.host.strip("[]")
    door = _door(settings, host)
    with _listen(host, 8765 if settings.port is None else settings.port) as listener:
        asyncio.run(_try_a_sandbox(offer))
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            printer.notice("This is plain HTTP beyond loopback: put TLS in front of it, or the token can be overheard.")
        printer.notice(f"Serving MCP at http://{_in_url(address)}:{port}{http.PATH}")
        asyncio.run(http.serve(offer, door, listener))


def _door(settings: Settings, host: str) -> "HttpSettings":
    from stockade.mcp_server.http import HttpSettings

    names = settings.allow_host or []
    for name in names:
        if not _HOST_NAME.fullmatch(name):
            raise UsageError(f"--allow-host {name}: expected a name without a scheme or port, such as mcp.example.com.")
    if host not in ("", "0.0.0.0", "::"):
        names = [*names, _in_url(host)]
    elif not names:
        raise UsageError(f"--host {host} listens everywhere, so give --allow-host with the name that clients use.")
    most = 16 if settings.max_clients is None else settings.max_clients
    if not 1 <= most <= _MOST_CLIENTS:
        raise UsageError(f"--max-clients {most}: expected a number from 1 to {_MOST_CLIENTS}.")
    idle = 1800 if settings.idle_timeout is None else arguments.seconds("--idle-timeout", settings.idle_timeout)
    return HttpSettings(
        token=_token(settings.token_file), hosts=[*_LOOPBACK, *names], max_clients=most, idle_timeout=idle
    )


def _token(path: str | None) -> str:
    """Never a flag's value, which every user of the machine could read."""
    if path is None:
        source, token = _TOKEN_VARIABLE, os.environ.get(_TOKEN_VARIABLE, "")
        if not token:
            raise UsageError(f"--http needs a token, in {_TOKEN_VARIABLE} or a --token-file. {_MAKE_A_TOKEN}")
    else:
        source = f"--token-file {path}"
        try:
            with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
                token = file.read(4096)
        except OSError as error:
            raise UsageError(f"{source}: {error.strerror}.") from None
    if not _TOKEN.fullmatch(token.strip()):
        raise UsageError(f"{source}: a token is 16 to 1,024 ASCII characters without spaces. {_MAKE_A_TOKEN}")
    return token.strip()


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise UsageError(f"--port {port}: expected a number from 0 to 65535.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else error
        raise StockadeError(f"Cannot listen on {host} port {port}: {reason}. Change --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own making
    return listener


async def _try_a_sandbox(offer: Offer) -> None:
    """So that the operator hears of a host that cannot start one, rather than each client."""

    async def nobody(request: ApprovalRequest) -> Decision:
        return Decision(False, POLICY, "there is no client to ask yet")

    await (await offer.start(nobody, {"mcp_server": "start-up check"})).close()


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
