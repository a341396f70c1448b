"""Reads the console's requests and writes its answers."""

import json
from datetime import datetime
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response

from stockade.server.console.sessions import LIFETIME, Credentials
from stockade.server.problems import Problem

PREFIX = "/console"
TOKEN_HEADER = "X-Console-Token"

_LARGEST_BODY = 32 << 10

T = TypeVar("T")


def answer(content: object) -> Response:
    """Escaped to ASCII, since a sandbox's text need not be valid Unicode."""
    return Response(json.dumps(content, default=datetime.isoformat), media_type="application/json")


def signed_in(request: Request, given: Credentials) -> Response:
    response = answer({"name": given.name, "token": given.token})
    # Behind a proxy that ends TLS, only the browser knows that the page is secure.
    is_secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https://")
    response.set_cookie(
        _cookie_name(request), given.cookie, LIFETIME, path=PREFIX, secure=is_secure, httponly=True, samesite="strict"
    )
    return response


def signed_out(request: Request) -> Response:
    response = answer({})
    response.delete_cookie(_cookie_name(request), path=PREFIX)
    return response


def cookie_of(connection: HTTPConnection) -> str:
    return connection.cookies.get(_cookie_name(connection), "")


def require_own_origin(connection: HTTPConnection) -> None:
    """SameSite alone would trust another port or subdomain. What sends neither header is not a browser."""
    headers = connection.headers
    try:
        if "sec-fetch-site" in headers:
            is_own = headers["sec-fetch-site"] == "same-origin"
        else:
            is_own = "origin" not in headers or urlsplit(headers["origin"]).netloc == headers.get("host")
    except ValueError:
        is_own = False
    if not is_own:
        raise Problem(403, "This request came from another site's page. Use the console's own.")


async def body_of(request: Request, form: type[T]) -> T:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Problem(415, "The body must be application/json.")
    body = b""
    try:
        async for piece in request.stream():
            if len(body := body + piece) > _LARGEST_BODY:
                raise Problem(413, f"The body is larger than {_LARGEST_BODY:,} bytes.")
        return msgspec.json.decode(body, type=form)
    except (msgspec.DecodeError, UnicodeError, RecursionError, ClientDisconnect) as error:
        raise Problem(400, f"The body is not valid: {error}.") from None


def query_of(request: Request, form: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), form, strict=False)
    except msgspec.ValidationError as error:
        raise Problem(400, f"The query is not valid: {error}.") from None


def _cookie_name(connection: HTTPConnection) -> str:
    """With the port, or two servers on one host would sign each other's operators out."""
    _, port = connection.scope.get("server") or ("", 0)
    return f"stockade_console_{port}"
