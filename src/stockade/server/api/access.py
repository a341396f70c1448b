"""Who is asking. It is settled before a byte of the body is read, so a stranger can make us hold nothing."""

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, ClassVar

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from stockade.server.bodies import USUAL_LIMIT, Body, check_json
from stockade.server.hosted import ID_PATTERN, Hosted
from stockade.server.keys import Key
from stockade.server.privilege import NO_ROOT
from stockade.server.problems import Problem, no_such_sandbox, not_offered
from stockade.server.service import Service

USER = "user"

_MOST_REQUESTS_OF_A_KEY = 2048
_OWN_PORTS = ("49983", "49999")  # of envd and the interpreter, in E2B's sandboxes
_ENDLESS = ("/WatchDir", "/StreamInput")  # a drain does not wait for these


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
        service: Service = request.app.state.service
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


class KeyRoute(_Guarded):
    """The control plane."""

    def identify(self, request: Request, service: Service) -> Key:
        if key := service.keys.authenticate(request.headers.get("x-api-key")):
            return key
        raise Problem(401, "The X-API-Key header holds no key of this server. `stockade keys add` makes one.")


class SandboxRoute(_Guarded):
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


class FileRoute(SandboxRoute):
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
        if name not in ("", USER):
            raise not_offered(f"root or other users, such as {name[:50]!r}", NO_ROOT)


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _key(request: Request) -> Key:
    key: Key = request.state.key
    return key


async def _sandbox(request: Request) -> Hosted:
    hosted: Hosted = request.state.hosted
    return hosted


TheService = Annotated[Service, Depends(_service)]
TheKey = Annotated[Key, Depends(_key)]
TheSandbox = Annotated[Hosted, Depends(_sandbox)]
