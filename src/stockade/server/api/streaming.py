"""A reply that is sent as it is made, and whose making stops when the client hangs up."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stockade.errors import StockadeError
from stockade.server.problems import Problem, problem_for

Emit = Callable[[bytes], Awaitable[None]]


class Streamed(Response):
    """The status goes with the first piece, so a failure before that is an ordinary error.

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

        producing, listening = asyncio.create_task(self._produce(emit)), asyncio.create_task(_hang_up(receive))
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


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
