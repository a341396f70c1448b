"""What all routes share: who is asking, the base of their models, and their part of the OpenAPI document.

The caller is identified before a byte of the body is read, so a stranger can make us hold nothing.
"""

import base64
import contextlib
import hashlib
import hmac
import re
import time
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel
from starlette.types import Receive, Scope, Send

from stockade.server import takeover
from stockade.server.api.streaming import timeout_of
from stockade.server.bodies import USUAL_LIMIT, Body, check_json
from stockade.server.credentials import Key
from stockade.server.hosted import ID_PATTERN, Hosted
from stockade.server.problems import NO_ROOT, Problem, no_such_sandbox, not_offered
from stockade.server.service import Service
from stockade.server.shelves import Owned
from stockade.server.stores.records import SandboxRecord
from stockade.server.stores.volumes import VolumeRecord

_MOST_REQUESTS_OF_A_KEY = 2048
ENVD_PORTS = ("49983", "49999")  # of envd and the interpreter, in E2B's sandboxes
_ENDLESS = ("/WatchDir", "/StreamInput")  # a drain does not wait for these
# A pause waits for none of these either, since a process can be frozen with its client still listening.
_FOLLOW_A_PROCESS = (*_ENDLESS, "/Start", "/Connect")
# The gate would hold these too, but then carry some out for a client that had given up.
_WAIT_FOR_A_PERSON = ("/Start", "/SendInput", "/files", "/Stat", "/MakeDir", "/Move", "/Remove", "/ListDir")
T = TypeVar("T", bound=Owned)
_SCHEMES = {
    "volumeToken": ("header", "Authorization"),
    "apiKey": ("header", "X-API-Key"),
    "sandboxId": ("header", "E2b-Sandbox-Id"),
    "accessToken": ("header", "X-Access-Token"),
    "signature": ("query", "signature"),
}
_BY_TOKEN: dict[str, list[str]] = {"sandboxId": [], "accessToken": []}
_BY_KEY = ("sandboxes", "snapshots", "secrets", "volumes")
_SECURITY: dict[str, Any] = {  # by tag
    **{tag: [{"apiKey": []}] for tag in _BY_KEY},
    "transfers": [_BY_TOKEN, {"signature": []}],
    "volume content": [{"volumeToken": []}],
}


class _CheckedRequest(Request):
    async def json(self) -> Any:
        check_json(await self.body())
        return await super().json()


class _Guarded(APIRoute):
    body_limit: ClassVar[int] = USUAL_LIMIT

    def identify(self, request: Request, service: Service) -> Key:
        raise NotImplementedError

    async def answer(self, request: Request, receive: Receive, send: Send) -> None:
        await super().handle(request.scope, receive, send)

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
            await self.answer(request, receive, send)
        finally:
            body.account.requests -= 1
            service.work -= is_work
            service.last_work = time.monotonic()


class _KeyRoute(_Guarded):
    """The control plane."""

    def identify(self, request: Request, service: Service) -> Key:
        if key := key_in(request, request.headers.get("x-api-key")):
            return key
        cure = "It may have been revoked. `stockade keys add` makes one."
        raise Problem(401, f"The X-API-Key header holds no key of this server. {cure}")


class _VolumeRoute(_Guarded):
    def identify(self, request: Request, service: Service) -> Key:
        volume = request.state.volume = service.store.volumes.get(request.path_params["volume_id"])
        token = request.headers.get("authorization", "").partition(" ")[2]
        if volume and _same(token, volume.token) and (key := service.keys.get(volume.key_id)):
            return key
        raise Problem(401, "The Authorization header does not hold the token of a volume with that id.")


class _SandboxRoute(_Guarded):
    """A sandbox's own routes, which take a token that was issued with it."""

    body_limit = 16 << 20  # the most code that the core takes, with room for JSON's escapes

    def identify(self, request: Request, service: Service) -> Key:
        record = request.state.record = self.find(request, service)
        key = service.keys.get(record.key_id)
        if key is None:
            raise Problem(401, "The key that made this sandbox has been revoked.")
        _check_user(request)
        return key

    async def answer(self, request: Request, receive: Receive, send: Send) -> None:
        record = request.state.record
        held = request.state.service.registry.get(record.id)
        if held and held.controller and self.path.endswith(_WAIT_FOR_A_PERSON):
            request.state.hosted = held  # so that a streaming call is refused in its last frame
            await takeover.wait_for_hand_back(held, timeout_of(request))
        try:
            hosted = request.state.hosted = await request.state.service.registry.reach(record, resumes=True)
        except Problem as problem:
            raise no_such_sandbox(record.id, 502, problem.message) if problem.reason == "paused" else problem from None
        with contextlib.nullcontext() if self.path.endswith(_FOLLOW_A_PROCESS) else hosted.call():
            await super().answer(request, receive, send)

    def find(self, request: Request, service: Service) -> SandboxRecord:
        return sandbox_of(request, service)


class _FileRoute(_SandboxRoute):
    """These also take a signed URL, which does not name its sandbox."""

    def find(self, request: Request, service: Service) -> SandboxRecord:
        query = request.query_params
        if "signature" not in query:
            return sandbox_of(request, service)
        operation = "write" if request.method == "POST" else "read"
        expiry = query.get("signature_expiration")
        start = hashlib.sha256(f"{query.get('path', '')}:{operation}:{query.get('username', '')}:".encode())
        for record in service.registry.awake():
            digest = start.copy()
            digest.update((record.access_token if expiry is None else f"{record.access_token}:{expiry}").encode())
            if _same(query["signature"], "v1_" + base64.b64encode(digest.digest()).decode().rstrip("=")):
                if expiry is not None and not (re.fullmatch("[0-9]{1,18}", expiry) and int(expiry) >= time.time()):
                    raise Problem(401, "signature is already expired")  # the SDKs' tests compare these words
                return record
        raise Problem(401, "The signature is not that of a running sandbox for this path and method.")


def key_in(request: Request, secret: str | None) -> Key | None:
    service: Service = request.app.state.service
    return service.authenticate(secret, request.client.host if request.client else "")


def sandbox_of(request: Request, service: Service) -> SandboxRecord:
    headers = request.headers
    sandbox_id, token = headers.get("e2b-sandbox-id", ""), headers.get("x-access-token", "")
    if not ID_PATTERN.fullmatch(sandbox_id):
        raise Problem(400, "The E2b-Sandbox-Id header must hold a sandbox's id. If E2B_DEBUG is set, unset it.")
    record = service.registry.find(sandbox_id)
    if record is None:
        raise no_such_sandbox(sandbox_id, 502, service.registry.ending_of(sandbox_id, token=token))
    # The SDKs send no access token with their calls about contexts.
    traffic_token = headers.get("e2b-traffic-access-token", "") if request.scope["path"].startswith("/contexts") else ""
    if not (_same(token, record.access_token) or _same(traffic_token, record.traffic_token)):
        raise Problem(401, "The X-Access-Token header does not hold this sandbox's token. Connect to it again.")
    if refusal := port_refusal(request):
        raise refusal
    return record


def port_refusal(request: Request) -> Problem | None:
    is_own = request.headers.get("e2b-sandbox-port", ENVD_PORTS[0]) in ENVD_PORTS
    return None if is_own else not_offered("reaching a sandbox's ports by that header", "Use get_host(port).")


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
TheVolume = Annotated[VolumeRecord, _from_state("volume")]


@dataclass(frozen=True)
class Window:
    limit: int
    after: int | None

    def page_of(self, records: Iterable[T], response: Response, is_newest_first: bool = True) -> list[T]:
        """X-Next-Token in the reply leads to the next page."""
        sign = -1 if is_newest_first else 1
        found = [each for each in records if self.after is None or sign * each.place > sign * self.after]
        found.sort(key=lambda each: sign * each.place)
        if len(found) > self.limit:
            response.headers["X-Next-Token"] = str(found[self.limit - 1].place)
        return found[: self.limit]


async def _window(
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    next_token: Annotated[str, Query(alias="nextToken", pattern="^[0-9]{0,18}$")] = "",
) -> Window:
    return Window(limit, int(next_token) if next_token else None)


Paging = Annotated[Window, Depends(_window)]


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
    guards = {**dict.fromkeys(_BY_KEY, _KeyRoute), "transfers": _FileRoute, "volume content": _VolumeRoute}
    failure = {"model": Error, "description": "The message names the cause."}
    return APIRouter(
        prefix=prefix, tags=[tag], route_class=guards.get(tag, _SandboxRoute), responses={"default": failure}
    )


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
