"""Bounds every request's body: its size, its pauses, and how much one key can have us hold of bodies and replies."""

import asyncio
import itertools
import re
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stockade.policy.values import format_size
from stockade.server.problems import Problem

USUAL_LIMIT = 1 << 20
_LONGEST_PAUSE = 60
_MOST_HELD_FOR_A_KEY = 256 << 20
_PIECE = 64 << 10
_MOST_VALUES = 10_000
# A string, or else what comes before a value. The closing quote is optional, so that no text is read twice.
_JSON_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([,\[{])', re.DOTALL)
_IN_SCOPE = "stockade.body"


@dataclass
class Account:
    """What one key has under way."""

    requests: int = 0
    held: int = 0  # bytes of bodies, and of replies that the client has not taken


class Body:
    """A route may change the limits before it reads."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._receive = receive
        self._declared = next((int(value) for name, value in scope["headers"] if name == b"content-length"), 0)
        self._received = self._held = 0
        self._is_complete = False
        self.limit: int | None = USUAL_LIMIT
        self.longest_pause: float | None = _LONGEST_PAUSE
        self.account = Account()

    @staticmethod
    def of(scope: Scope) -> "Body":
        body: Body = scope[_IN_SCOPE]
        return body

    async def receive(self) -> Message:
        if self._is_complete:
            return await self._receive()
        self._check(self._declared)
        try:
            async with asyncio.timeout(self.longest_pause):
                message = await self._receive()
        except TimeoutError:
            raise Problem(408, f"No more of the request's body came for {self.longest_pause:g} s.") from None
        size = len(message.get("body", b""))
        self._is_complete = not message.get("more_body")
        self._received += size
        self._check(self._received)
        self._hold(size)
        return message

    def hold_reply(self, size: int) -> None:
        """A small one always goes out, so that a client learns what its call did."""
        if size > _PIECE:
            self._hold(size)

    def _hold(self, size: int) -> None:
        self._held += size
        self.account.held += size
        if self.account.held > _MOST_HELD_FOR_A_KEY:
            most = format_size(_MOST_HELD_FOR_A_KEY)
            raise Problem(429, f"This key's requests under way hold over {most}. Let some finish.", reason="busy")

    def release(self) -> None:
        """What has been read so far is held no longer."""
        self.account.held -= self._held
        self._held = 0

    def _check(self, size: int) -> None:
        if self.limit is not None and size > self.limit:
            raise too_large(self.limit)


def too_large(limit: int) -> Problem:
    return Problem(413, f"The request's body is over its limit of {format_size(limit)}.", reason="too_large")


def check_json(text: bytes | bytearray) -> None:
    """Before it is parsed. A tiny value takes a hundred times its size as an object, and more as a fault."""
    if b"\0" in text:  # the parser would also take UTF-16, which cannot be counted like this
        raise Problem(400, "The body must be JSON in UTF-8.", reason="malformed")
    values = itertools.accumulate(bool(token.lastindex) for token in _JSON_TOKEN.finditer(text))
    # A value has at most two strings, its name and itself.
    if any(count > _MOST_VALUES or place > 4 * _MOST_VALUES for place, count in enumerate(values)):
        raise Problem(413, f"The body's JSON has over {_MOST_VALUES:,} values.", reason="too_large")


class BoundedBodies:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_in_pieces(message: Message) -> None:
            """uvicorn takes a reply's last piece whole, and keeps it for as long as the client does not read."""
            content = message.get("body", b"")
            if len(content) > _PIECE and not message.get("more_body"):
                for start in range(0, len(content), _PIECE):
                    await send({**message, "body": content[start : start + _PIECE], "more_body": True})
                message = {**message, "body": b""}
            await send(message)

        body = scope[_IN_SCOPE] = Body(scope, receive)
        try:
            await self._app(scope, body.receive, send_in_pieces)
        finally:
            body.release()
