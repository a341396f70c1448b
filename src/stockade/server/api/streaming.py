"""Replies that are sent as they are made, and the streaming calls of the Connect protocol in its JSON form."""

import asyncio
import json
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stockade.errors import StockadeError
from stockade.server.bodies import Body, check_json, too_large
from stockade.server.problems import Problem, malformed, not_valid, problem_for

Emit = Callable[[bytes], Awaitable[None]]
M = TypeVar("M", bound=BaseModel)
CONTENT_TYPE = "application/connect+json"
_BINARY = {CONTENT_TYPE: {"schema": {"type": "string", "format": "binary"}}}
_HEAD = struct.Struct(">BI")
_LAST = 2
_LARGEST_FRAME = 16 << 20
_USUAL_KEEPALIVE = 50


class Streamed(Response):
    """`produce` is cancelled when the client hangs up.

    The status goes with the first piece, so a failure before that is an ordinary error.
    For a later one `on_failure` gives the last piece, or None to cut the connection.
    """

    def __init__(
        self,
        produce: Callable[[Emit], Coroutine[Any, Any, bytes | None]],
        headers: Mapping[str, str],
        on_failure: Callable[[Problem], bytes | None] = lambda _: None,
    ) -> None:
        """`produce` may return the last piece, which saves a write."""
        self.status_code, self.background = 200, None
        self.init_headers(headers)
        self._produce = produce
        self._on_failure = on_failure
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def emit(piece: bytes, more: bool = True) -> None:
            if not self._has_started:
                self._has_started = True
                length = [] if more else [(b"content-length", b"%d" % len(piece))]
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers + length})
            await send({"type": "http.response.body", "body": piece, "more_body": more})

        producing, listening = (
            asyncio.create_task(self._produce(emit)),
            asyncio.create_task(_wait_for_disconnect(receive)),
        )
        try:
            await asyncio.wait([producing, listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            was_cut_short = producing.cancel()
            await asyncio.gather(producing, listening, return_exceptions=True)
        if was_cut_short:
            if not self._has_started and not listening.cancelled():
                listening.result()  # raises if the request's body broke a limit
            await emit(b"")  # or uvicorn would answer for us, with a 500
            return
        try:
            last: bytes | None = producing.result() or b""
        except (Problem, StockadeError) as error:
            if not self._has_started:
                raise
            last = self._on_failure(problem_for(error))
        if last is not None:
            await emit(last, more=False)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


# For a route's decorator. A frame is a flag byte, a 4-byte length and a message in JSON.
DESCRIPTION: dict[str, Any] = {
    "response_class": Streamed,
    "status_code": 200,
    "responses": {200: {"content": _BINARY}},
    "openapi_extra": {"requestBody": {"required": True, "content": _BINARY}},
}


def frame(message: object, flags: int = 0) -> bytes:
    text = json.dumps(message, separators=(",", ":")).encode()
    return _HEAD.pack(flags, len(text)) + text


def last_frame(problem: Problem | None = None) -> bytes:
    return frame({"error": problem.as_rpc()} if problem else {}, _LAST)


def reply(produce: Callable[[Emit], Coroutine[Any, Any, bytes]]) -> Streamed:
    return Streamed(produce, {"Content-Type": CONTENT_TYPE, "X-Accel-Buffering": "no"}, last_frame)


async def _messages(request: Request, shape: type[M]) -> AsyncIterator[M]:
    if request.headers.get("content-type", "").partition(";")[0].strip() != CONTENT_TYPE:
        raise Problem(415, f"This call takes {CONTENT_TYPE}.", reason="malformed")
    pending = bytearray()
    async for piece in request.stream():
        pending += piece
        while len(pending) >= _HEAD.size:
            flags, size = _HEAD.unpack_from(pending)
            if flags:
                raise malformed("frame", "It must have no flags; compression is not offered")
            if size > _LARGEST_FRAME:
                raise too_large(_LARGEST_FRAME)
            if len(pending) < _HEAD.size + size:
                break
            message = _parse(pending[_HEAD.size : _HEAD.size + size], shape)
            del pending[: _HEAD.size + size]
            yield message
    if pending:
        raise malformed("frame", "The body ends in the middle of it")


async def stream_of(request: Request, shape: type[M]) -> AsyncIterator[M]:
    """For a call whose client goes on sending for as long as it likes."""
    body = Body.of(request.scope)
    body.limit = body.longest_pause = None
    async for message in _messages(request, shape):
        yield message
        body.release()


async def only_message(request: Request, shape: type[M]) -> M:
    sent = _messages(request, shape)
    if (first := await anext(sent, None)) is None or await anext(sent, None) is not None:
        raise malformed("body", "It must hold exactly one frame")
    return first


def timeout_of(request: Request) -> float | None:
    milliseconds = _number(request, "Connect-Timeout-Ms")
    return milliseconds / 1000 if milliseconds else None


def keepalive_of(request: Request) -> int:
    return _number(request, "Keepalive-Ping-Interval") or _USUAL_KEEPALIVE


def _parse(text: bytearray, shape: type[M]) -> M:
    check_json(text)
    try:
        return shape.model_validate_json(text)
    except ValidationError as error:
        raise not_valid(error.errors()) from None


def _number(request: Request, header: str) -> int:
    text = request.headers.get(header, "0")
    if not (text.isascii() and text.isdigit() and len(text) <= 10):
        raise malformed(header, "It must be a whole number of at most 10 digits")
    return int(text)
