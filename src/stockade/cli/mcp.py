"""`stockade mcp`: checks its flags, and turns them into what the MCP server offers."""

import contextlib
import functools
import ipaddress
import os
import re
import socket
from typing import TYPE_CHECKING, Annotated, NamedTuple

from stockade.cli import exits
from stockade.cli.exits import UsageError
from stockade.cli.flags import LaunchOptions, flag, with_options
from stockade.cli.printing import Printer, code_line, one_line
from stockade.errors import StockadeError, require_extra

if TYPE_CHECKING:
    from stockade.desktop.geometry import Size
    from stockade.gate.approval import ApprovalRequest
    from stockade.mcp_server.clients import AsyncApprover, Offer
    from stockade.mcp_server.http import HttpSettings

_SUBJECTS = {"code": "run this code", "command": "run this command", "file": "make this file call"}
_TOKEN_VARIABLE = "STOCKADE_MCP_TOKEN"
_TOKEN = re.compile(r"[!-~]{16,1024}")
_HOST_NAME = re.compile(r"[A-Za-z0-9._-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\]")
_MAKE_A_TOKEN = 'Make one with: python -c "import secrets; print(secrets.token_urlsafe())"'
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_MOST_CLIENTS = 1000
_IDLE_OVER_HTTP = 1800  # a client there may vanish without a word


class _HttpFlags(NamedTuple):
    host: str | None
    port: int | None
    token_file: str | None
    allow_host: list[str] | None
    max_clients: int | None

    def require_none(self) -> None:
        for name, value in self._asdict().items():
            if value is not None and value != []:
                raise UsageError(f"--{name.replace('_', '-')} needs --http.")


@with_options(LaunchOptions)
def mcp(
    options: LaunchOptions,
    tool: Annotated[list[str] | None, flag("--tool", "NAME", "Offer only this tool. Repeatable.")] = None,
    desktop: Annotated[
        bool, flag("--desktop", None, "Give each sandbox a screen, a browser and tools for them.")
    ] = False,
    size: Annotated[str | None, flag("--size", "WIDTHxHEIGHT", "With --desktop: the screen (1280x800).")] = None,
    watch: Annotated[bool, flag("--watch", None, "With --desktop: print each one's live URL on stderr.")] = False,
    http: Annotated[bool, flag("--http", None, "Serve streamable HTTP instead of stdio. Needs a token.")] = False,
    host: Annotated[str | None, flag("--host", "ADDRESS", "With --http: where to listen (127.0.0.1).")] = None,
    port: Annotated[int | None, flag("--port", "NUMBER", "With --http: the port (8765); 0 takes a free one.")] = None,
    token_file: Annotated[
        str | None, flag("--token-file", "FILE", "With --http: holds the token, instead of STOCKADE_MCP_TOKEN.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, flag("--allow-host", "NAME", "With --http: a name that clients reach it by. Repeatable.")
    ] = None,
    max_clients: Annotated[
        int | None, flag("--max-clients", "NUMBER", "With --http: how many may have a sandbox at once (16).")
    ] = None,
) -> None:
    """Offer sandboxes to an MCP host, one for each client.

    The flags set the policy, which the tools' descriptions state and no call can change. Approval is asked of the
    host's user; where the host cannot ask, what needs approval runs only in a sandbox with no writable mount, network
    or --env. Changes to a --project are kept for `stockade changes`. With --http, --idle-timeout is 1800 unless set.
    """
    with exits.reporting_failures() as printer:
        require_extra("mcp", "mcp")
        require_extra("mcp_types", "mcp")  # it came with version 2 of the SDK

        import asyncio
        import logging

        from stockade.sandbox import arguments

        logging.basicConfig(format="stockade: %(message)s", level=logging.WARNING)
        given = _HttpFlags(host, port, token_file, allow_host, max_clients)
        screen = _screen_size(desktop, size, watch)
        if "idle_timeout" in options.policy_keys:
            arguments.seconds("--idle-timeout", options.policy_keys["idle_timeout"])
        if http:
            _serve_http(_offer(options, tool, printer, screen, watch), given, printer)
        else:
            from stockade.mcp_server import server

            given.require_none()
            offer = _offer(options, tool, printer, screen, watch)
            asyncio.run(server.serve_stdio(offer, offer.policy.idle_timeout))


def _screen_size(desktop: bool, size: str | None, watch: bool) -> "Size | None":
    from stockade.desktop import geometry
    from stockade.desktop.view import assets

    if not desktop:
        if size is not None or watch:
            raise UsageError("--size and --watch go only with --desktop.")
        return None
    if watch:  # or it would fail only at a client's first call
        require_extra("websockets", "desktop")
        assets.novnc_folder()
    if size is None:
        return geometry.USUAL_SIZE
    if not (match := re.fullmatch(r"([0-9]{1,9})[xX]([0-9]{1,9})", size)):
        raise UsageError(f"--size {size}: expected WIDTHxHEIGHT, such as 1280x800.")
    return geometry.screen_size((int(match[1]), int(match[2])))


def _offer(
    options: LaunchOptions, tool_names: list[str] | None, printer: Printer, screen: "Size | None", watch: bool
) -> "Offer":
    from stockade.agents.change_tools import copied_folders
    from stockade.agents.desktop_tools import desktop_tools
    from stockade.agents.toolbox import choose
    from stockade.agents.tools import TOOLS
    from stockade.cli import launch
    from stockade.desktop.facades import AsyncDesktop
    from stockade.desktop.screen import with_desktop_limits
    from stockade.gate.approval import Decision
    from stockade.gate.audit.store import user_name
    from stockade.mcp_server import unattended
    from stockade.mcp_server.clients import Offer
    from stockade.sandbox.facades import AsyncSandbox
    from stockade.sandbox.snapshot import origin_of

    policy, env, metadata, uploads, backend, image, snapshot = launch.read_options(options, printer)
    tools = choose(tool_names or None, policy, [*TOOLS, *(desktop_tools(screen) if screen else ())], bool(screen))
    if copied_folders(policy):  # no client can apply them, so they would always be lost
        policy = policy.replace(keep_changes=True)
    upload_to = launch.uploader(uploads, printer)
    if screen and snapshot:
        raise UsageError("--snapshot does not go with --desktop, since a desktop has no snapshots.")
    kind = (
        functools.partial(AsyncDesktop, size=screen) if screen else functools.partial(AsyncSandbox, snapshot=snapshot)
    )
    said: set[str] = set()
    if screen:
        policy = with_desktop_limits(policy)  # here too, since the tools' descriptions state them

    def make(approver: "AsyncApprover | None", labels: dict[str, str]) -> AsyncSandbox:
        own = policy.replace(idle_timeout=None)  # the server keeps that time, since it has a place to free
        return kind(own, backend=backend, image=image, env=env, metadata=labels | metadata, approver=approver)

    async def start(ask_client: "AsyncApprover", labels: dict[str, str]) -> AsyncSandbox:
        is_uploading = True

        async def approver(request: "ApprovalRequest") -> Decision:
            if (
                is_uploading
                and request.kind != "connection"
                and not any(finding.is_flagged for finding in request.findings)
            ):
                return Decision(True, user_name(), "asked for on the command line")
            return await ask_client(request)

        box = make(approver, labels)
        try:
            await box.start()
            for line in launch.restore_notices(box.info().restored):
                if line not in said:
                    said.add(line)
                    printer.notice(line)
            await upload_to(box.files)
            # The start-up check's sandbox has no client, and is closed at once.
            if watch and "mcp_client" in labels and isinstance(box, AsyncDesktop):
                printer.notice(f"Watch the desktop {box.sandbox_id} at {await box.watch()}")
        except BaseException:
            await box.close()
            raise
        is_uploading = False
        return box

    make(None, {})  # starts nothing, but refuses a bad flag now rather than at the first call
    if copied_folders(policy):
        printer.notice("Changes to the project are kept until you apply or discard them. See `stockade changes list`.")
    return Offer(
        policy=policy,
        tools=tools,
        start=start,
        word_question=word_question,
        unattended=unattended.decide(policy, [*env, *(origin_of(snapshot).env if snapshot else ())]),
        after_close=lambda box: _tell_of_changes(box.sandbox_id, printer) if copied_folders(policy) else None,
    )


def _tell_of_changes(sandbox_id: str, printer: Printer) -> None:
    from stockade.sandbox import kept

    with contextlib.suppress(OSError):  # the host may have gone, and stderr with it
        for each in kept.listed():
            if each.sandbox_id == sandbox_id:
                printer.notice(f"The changes to {each.project} are kept. See `stockade changes show {each.id}`.")


def word_question(request: "ApprovalRequest") -> str:
    """All that the model wrote is spelled out and fenced, since a host may show this as Markdown or in a terminal."""
    if request.kind == "connection":  # a host's name has only letters, digits and punctuation
        return (
            f"May the agent connect to a host that the policy does not list? (audit id {request.id[:8]})\n\n"
            f"```\n{one_line(request.code)}\n```\nIt could send that host anything in its sandbox."
        )
    flagged = [finding for finding in request.findings if finding.is_flagged]
    reasons = [one_line(str(finding)) for finding in flagged] or ["The policy asks about everything."]
    details = [one_line(f"{name}: {value!a}") for name, value in request.details.items()]
    code = [f"{number:>3} | {code_line(line)}" for number, line in enumerate(request.code.split("\n"), 1)]
    body = "\n".join([*reasons, *details, "", *code])
    fence = "`" * (1 + max(map(len, re.findall("`{2,}", body)), default=2))
    subject = _SUBJECTS.get(request.kind, "do this")
    return f"May the agent {subject} in its sandbox? (audit id {request.id[:8]})\n\n{fence}\n{body}\n{fence}"


def _serve_http(offer: "Offer", given: _HttpFlags, printer: Printer) -> None:
    import asyncio

    from stockade.mcp_server import http

    host = "127.0.0.1" if given.host is None else given.host.strip("[]")
    settings = _http_settings(given, host, offer.policy.idle_timeout or _IDLE_OVER_HTTP)
    with _listen(host, 8765 if given.port is None else given.port) as listener:
        asyncio.run(_try_a_sandbox(offer))
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            printer.notice("This is plain HTTP beyond loopback: put TLS in front of it, or the token can be overheard.")
        printer.notice(f"Serving MCP at http://{_in_url(address)}:{port}{http.PATH}")
        asyncio.run(http.serve(offer, settings, listener))


def _http_settings(given: _HttpFlags, host: str, idle: float) -> "HttpSettings":
    from stockade.mcp_server.http import HttpSettings

    names = given.allow_host or []
    for name in names:
        if not _HOST_NAME.fullmatch(name):
            raise UsageError(f"--allow-host {name}: expected a name without a scheme or port, such as mcp.example.com.")
    if host not in ("", "0.0.0.0", "::"):
        names = [*names, _in_url(host)]
    elif not names:
        raise UsageError(f"--host {host} listens everywhere, so give --allow-host with the name that clients use.")
    most = 16 if given.max_clients is None else given.max_clients
    if not 1 <= most <= _MOST_CLIENTS:
        raise UsageError(f"--max-clients {most}: expected a number from 1 to {_MOST_CLIENTS}.")
    hosts = [*_LOOPBACK, *names]
    return HttpSettings(token=_token(given.token_file), hosts=hosts, max_clients=most, idle_timeout=idle)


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


async def _try_a_sandbox(offer: "Offer") -> None:
    """So that the operator hears of a host that cannot start one, rather than each client."""
    from stockade.gate.approval import POLICY, Decision

    async def nobody(request: "ApprovalRequest") -> Decision:
        return Decision(False, POLICY, "there is no client to ask yet")

    await (await offer.start(nobody, {"mcp_server": "start-up check"})).close()


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
