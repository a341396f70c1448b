"""What all routes share: who is asking, the base of their models, and their part of the OpenAPI document.

The caller is identified before a byte of the body is read, so a stranger can make us hold nothing.
"""

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel
from starlette.types import Receive, Scope, Send

from stockade.server.bodies import USUAL_LIMIT, Body, check_json
from stockade.server.credentials import Key
from stockade.server.hosted import ID_PATTERN, Hosted
from stockade.server.problems import NO_ROOT, Problem, no_such_sandbox, not_offered
from stockade.server.registry import Service

_MOST_REQUESTS_OF_A_KEY = 2048
_OWN_PORTS = ("49983", "49999")  # of envd and the interpreter, in E2B's sandboxes
_ENDLESS = ("/WatchDir", "/StreamInput")  # a drain does not wait for these
_SCHEMES = {
    "apiKey": ("header", "X-API-Key"),
    "sandboxId": ("header", "E2b-Sandbox-Id"),
    "accessToken": ("header", "X-Access-Token"),
    "signature": ("query", "signature"),
}
_BY_TOKEN: dict[str, list[str]] = {"sandboxId": [], "accessToken": []}
_SECURITY: dict[str, Any] = {"sandboxes": [{"apiKey": []}], "transfers": [_BY_TOKEN, {"signature": []}]}  # by tag


class _CheckedRequest(Request):
    async def json(self) -> Any:
        check_json(await self.body())
        return await super().json()


class _Guarded(APIRoute):
    body_limit: ClassVar[int] = USUAL_LIMIT

    def identify(self, request: Request, service: Service) -> Key:
        raise NotImplementedError

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        answer = super().get_route_handler()

        async def answer_within_bounds(request: Request) -> Response:
            response = await answer(_CheckedRequest(request.scope, request.receive))
            Body.of(request.scope).hold_reply(len(getattr(response, "body", b"")))
            return response

        return answer_within_bounds

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, body = Request(scope), Body.of(scope)
        service = request.state.service = request.app.state.service
        key = request.state.key = self.identify(request, service)
        body.limit, body.account = self.body_limit, service.accounts[key.id]
        if body.account.requests >= _MOST_REQUESTS_OF_A_KEY:
            message = f"This key has {_MOST_REQUESTS_OF_A_KEY} requests under way. Let some finish."
            raise Problem(429, message, reason="busy")
        is_work = not self.path.endswith(_ENDLESS)
        body.account.requests += 1
        service.work += is_work
        try:
            await super().handle(scope, receive, send)
        finally:
            body.account.requests -= 1
            service.work -= is_work
            service.last_work = time.monotonic()


class _KeyRoute(_Guarded):
    """The control plane."""

    def identify(self, request: Request, service: Service) -> Key:
        if key := service.keys.authenticate(request.headers.get("x-api-key")):
            return key
        raise Problem(401, "The X-API-Key header holds no key of this server. `stockade keys add` makes one.")


class _SandboxRoute(_Guarded):
    """A sandbox's own routes, which take a token that was issued with it."""

    body_limit = 16 << 20  # the most code that the core takes, with room for JSON's escapes

    def identify(self, request: Request, service: Service) -> Key:
        hosted = request.state.hosted = self.find(request, service)
        key = service.keys.get(hosted.key.id)
        if key is None:
            raise Problem(401, "The key that made this sandbox has been revoked.")
        _check_user(request)
        return key

    def find(self, request: Request, service: Service) -> Hosted:
        return sandbox_of(request, service)


class _FileRoute(_SandboxRoute):
    """These also take a signed URL, which does not name its sandbox."""

    def find(self, request: Request, service: Service) -> Hosted:
        query = request.query_params
        if "signature" not in query:
            return sandbox_of(request, service)
        operation = "write" if request.method == "POST" else "read"
        expiry = query.get("signature_expiration")
        start = hashlib.sha256(f"{query.get('path', '')}:{operation}:{query.get('username', '')}:".encode())
        for hosted in service.registry.all():
            digest = start.copy()
            digest.update((hosted.access_token if expiry is None else f"{hosted.access_token}:{expiry}").encode())
            if _same(query["signature"], "v1_" + base64.b64encode(digest.digest()).decode().rstrip("=")):
                if expiry is not None and not (re.fullmatch("[0-9]{1,18}", expiry) and int(expiry) >= time.time()):
                    raise Problem(401, "signature is already expired")  # the SDKs' tests compare these words
                return hosted
        raise Problem(401, "The signature is not that of a running sandbox for this path and method.")


def sandbox_of(request: Request, service: Service) -> Hosted:
    headers = request.headers
    sandbox_id, token = headers.get("e2b-sandbox-id", ""), headers.get("x-access-token", "")
    if not ID_PATTERN.fullmatch(sandbox_id):
        raise Problem(400, "The E2b-Sandbox-Id header must hold a sandbox's id. If E2B_DEBUG is set, unset it.")
    hosted = service.registry.get(sandbox_id)
    if hosted is None:
        raise no_such_sandbox(sandbox_id, 502, service.registry.ending_of(sandbox_id, token=token))
    # The SDKs send no access token with their calls about contexts.
    traffic_token = headers.get("e2b-traffic-access-token", "") if request.scope["path"].startswith("/contexts") else ""
    if not (_same(token, hosted.access_token) or _same(traffic_token, hosted.traffic_token)):
        raise Problem(401, "The X-Access-Token header does not hold this sandbox's token. Connect to it again.")
    if refusal := port_refusal(request):
        raise refusal
    return hosted


def port_refusal(request: Request) -> Problem | None:
    is_own = request.headers.get("e2b-sandbox-port", _OWN_PORTS[0]) in _OWN_PORTS
    return None if is_own else not_offered("connections to a sandbox's ports")


def _check_user(request: Request) -> None:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    names = [request.query_params.get("username", "")]
    if scheme.lower() == "basic":
        try:
            names.append(base64.b64decode(credentials).decode(errors="replace").partition(":")[0])
        except ValueError:
            raise Problem(400, "The Authorization header must hold a user's name and a colon, in base64.") from None
    for name in names:
        if name not in ("", "user"):
            raise not_offered(f"root or other users, such as {name[:50]!r}", NO_ROOT)


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _from_state(name: str) -> Any:
    async def read(request: Request) -> Any:
        return getattr(request.state, name)

    return Depends(read)


TheService = Annotated[Service, _from_state("service")]
TheKey = Annotated[Key, _from_state("key")]
TheSandbox = Annotated[Hosted, _from_state("hosted")]


class Model(BaseModel):
    # A limit on strings also makes pydantic refuse one that is not valid Unicode.
    model_config = ConfigDict(str_max_length=16 << 20, strict=True)


class CamelModel(Model):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class Empty(Model):
    pass


class Error(Model):
    code: int | str  # the HTTP status; for an RPC, the Connect protocol's word for it
    message: str


def router(tag: str, prefix: str = "") -> APIRouter:
    guard = {"sandboxes": _KeyRoute, "transfers": _FileRoute}.get(tag, _SandboxRoute)
    failure = {"model": Error, "description": "The message names the cause."}
    return APIRouter(prefix=prefix, tags=[tag], route_class=guard, responses={"default": failure})


def describe_security(app: FastAPI) -> None:
    """FastAPI knows only of credentials that a dependency reads, which would be after the body."""
    generate = app.openapi

    def document() -> dict[str, Any]:
        whole = generate()
        schemes = whole.setdefault("components", {}).setdefault("securitySchemes", {})
        schemes |= {key: {"type": "apiKey", "in": place, "name": name} for key, (place, name) in _SCHEMES.items()}
        for operation in (each for path in whole["paths"].values() for each in path.values()):
            if tags := operation.get("tags"):
                operation["security"] = _SECURITY.get(tags[0], [_BY_TOKEN])
        return whole

    app.openapi = document  # type: ignore[method-assign]
