"""`stockade approvals`, and the client with which it calls a running server's console."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from stockade.cli import exits
from stockade.cli.exits import UsageError
from stockade.cli.flags import flag, with_options
from stockade.cli.listing import findings_from_json, whole_code
from stockade.cli.operators import read_password
from stockade.cli.printing import Printer, aligned, one_line
from stockade.errors import StockadeError

_USUAL_URL = "http://127.0.0.1:8900"
_TIMEOUT = 60
_SHORT_ID = 8
_LONGEST_SUMMARY = 60
_SIGNING_IN = "Signs in as an operator. The password is asked for, or read from a pipe or STOCKADE_OPERATOR_PASSWORD."

approvals_app = typer.Typer(rich_markup_mode=None, epilog=_SIGNING_IN)

_Id = Annotated[str, typer.Argument(metavar="ID", help="The request's id, or at least its first 4 characters.")]
_Reason = Annotated[str | None, flag("--reason", "TEXT", "For the audit log. The agent is told why it was denied.")]
_Json = Annotated[bool, flag("--json", None, "Print JSON.")]


@dataclass(frozen=True)
class _SignIn:
    url: Annotated[str | None, flag("--url", "URL", f"The server (STOCKADE_URL, or {_USUAL_URL}).")] = None
    operator: Annotated[str | None, flag("--operator", "NAME", "Who you are (STOCKADE_OPERATOR).")] = None


@approvals_app.callback(invoke_without_command=True)
def _approvals(context: typer.Context) -> None:
    """See and answer what waits for approval on a running server. With no command, list it."""
    if context.invoked_subcommand is None:
        list_waiting(url=None, operator=None)


@approvals_app.command("list", epilog=_SIGNING_IN)
@with_options(_SignIn)
def list_waiting(options: _SignIn, as_json: _Json = False) -> None:
    """List the waiting requests, oldest first."""
    with exits.reporting_failures(as_json) as printer, _signed_in(options) as console:
        waiting = console.call("GET", "overview")["approvals"]
        if as_json:
            printer.json(waiting)
        else:
            headings = "ID", "WAITED", "SANDBOX", "KEY", "KIND", "RISK", "CODE"
            printer.table(headings, list(map(_cells, waiting)), "Nothing is waiting for approval.")


@approvals_app.command(epilog=_SIGNING_IN)
@with_options(_SignIn)
def show(options: _SignIn, name: _Id, as_json: _Json = False) -> None:
    """Show all of a request's code, with the flagged lines marked."""
    with exits.reporting_failures(as_json) as printer, _signed_in(options) as console:
        request = console.call("GET", _path_of(console, name))
        if as_json:
            printer.json(request)
        else:
            _print(printer, request)


@approvals_app.command(epilog=_SIGNING_IN)
@with_options(_SignIn)
def approve(
    options: _SignIn,
    name: _Id,
    for_sandbox: Annotated[
        bool, flag("--for-sandbox", None, "Also approve what the same rules flag later, in that sandbox.")
    ] = False,
    reason: _Reason = None,
) -> None:
    """Let a request run."""
    with exits.reporting_failures() as printer, _signed_in(options) as console:
        scope = "sandbox" if for_sandbox else "once"
        console.call("POST", _path_of(console, name), {"allow": True, "scope": scope, "reason": reason})
        printer.notice(f"Approved {name}.")


@approvals_app.command(epilog=_SIGNING_IN)
@with_options(_SignIn)
def deny(options: _SignIn, name: _Id, reason: _Reason = None) -> None:
    """Refuse a request."""
    with exits.reporting_failures() as printer, _signed_in(options) as console:
        console.call("POST", _path_of(console, name), {"allow": False, "reason": reason})
        printer.notice(f"Denied {name}.")


@contextlib.contextmanager
def _signed_in(options: _SignIn) -> Iterator["_ConsoleClient"]:
    console = _ConsoleClient(options.url or os.environ.get("STOCKADE_URL") or _USUAL_URL)
    if not console.call("GET", "welcome")["has_operators"]:
        raise UsageError("The server has no operator yet. Beside it, run: stockade operators add NAME")
    name = options.operator or os.environ.get("STOCKADE_OPERATOR") or _only_operator()
    with console.session(name, os.environ.get("STOCKADE_OPERATOR_PASSWORD") or read_password(f"Password for {name}: ")):
        yield console


def _only_operator() -> str:
    from stockade.server.credentials import OperatorStore

    if len(operators := OperatorStore().all()) != 1:
        raise UsageError("Say who you are, with --operator NAME or STOCKADE_OPERATOR.")
    return operators[0].name


def _path_of(console: "_ConsoleClient", name: str) -> str:
    if len(name) < 4:
        raise UsageError("Give at least 4 characters of an id from `stockade approvals list`.")
    ids = [each["id"] for each in console.call("GET", "overview")["approvals"] if each["id"].startswith(name.lower())]
    if not ids:
        raise UsageError(f"No waiting request has the id {name}. It may have been answered, or timed out.")
    if len(ids) > 1:
        raise UsageError(f"{name} is ambiguous: it could be {' or '.join(ids[:5])}.")
    return f"approvals/{ids[0]}"


def _cells(request: dict[str, Any]) -> tuple[str, ...]:
    origin = request["sandbox_id"], request["key"] or "-"
    what = request["kind"], request["severity"] or "-", request["summary"][:_LONGEST_SUMMARY]
    return request["id"][:_SHORT_ID], f"{request['seconds_waited']:.0f} s", *origin, *what


def _print(printer: Printer, request: dict[str, Any]) -> None:
    findings = findings_from_json(request["findings"])
    fields = {name: request[name] for name in ("id", "kind", "sandbox_id", "key", "template", "metadata")}
    lines = [
        *aligned([(name, str(value)) for name, value in (fields | request["details"]).items() if value]),
        "",
        *whole_code(request["code"], findings),
        "",
        *(one_line(str(finding)) for finding in findings),
    ]
    printer.stdout.write_line("\n".join(lines).rstrip("\n"))


class ServerError(StockadeError):
    """The server cannot be reached, or refused."""


class _ConsoleClient:
    """It follows no redirect and uses no proxy, since it carries a password."""

    def __init__(self, url: str) -> None:
        from http.client import HTTPConnection, HTTPSConnection

        kinds: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}
        try:
            parts = urlsplit(url)
            self._connect = kinds[parts.scheme]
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
        from http.client import HTTPException

        try:
            with contextlib.closing(self._connect(self._host, self._port, timeout=_TIMEOUT)) as connection:
                content = None if body is None else json.dumps(body)
                connection.request(method, f"/console/api/{path}", content, self._headers)
                reply = connection.getresponse()
                answer = json.loads(reply.read())
        except OSError as error:
            cure = "Start it with `stockade serve`, or pass --url"
            raise ServerError(f"Cannot reach a server at {self._url}: {error.strerror or error}. {cure}.") from None
        except (HTTPException, ValueError):
            answer = None
        if not isinstance(answer, dict) or (path == "welcome" and "has_operators" not in answer):
            raise ServerError(f"What answers at {self._url} is not `stockade serve`. Check --url, and http or https.")
        if reply.status != 200:
            raise ServerError(str(answer.get("message", f"The server answered with status {reply.status}.")))
        if cookie := reply.getheader("Set-Cookie"):
            self._headers["Cookie"] = cookie.partition(";")[0]
        return answer
