"""The caller's handle on one sandbox of a node agent."""

import asyncio
from collections.abc import Awaitable, Callable

from stockade.backends.base import Instance
from stockade.backends.shared import streams
from stockade.backends.shared.node_agent import messages
from stockade.backends.shared.node_agent.link import Lane, Link
from stockade.errors import BackendUnavailable, SandboxClosed, StockadeError
from stockade.protocol import wire

START_TIMEOUT = 180
END_TIMEOUT = 30


class RemoteInstance(Instance):
    def __init__(self, link: Link, number: int, backend: str) -> None:
        self.backend = backend
        self.was_requested = False
        # For a backend that keeps a node agent for this sandbox alone.
        self.after_destroy: Callable[[], Awaitable[None]] | None = None
        self._link = link
        self._number = number
        self._lane = Lane(link, number)
        self._kills = 0
        self._verdict: asyncio.Future[StockadeError | None] = asyncio.get_running_loop().create_future()
        self._gone = asyncio.Event()

    async def launch(self, request: bytes, agent_ended: asyncio.Task[SandboxClosed]) -> None:
        self.stream, near = streams.pair()
        await self._lane.attach(near)
        if agent_ended.done():
            self.finish(agent_ended.result())
        self.was_requested = not self._gone.is_set()
        self._link.send(wire.OPEN, self._number, request)
        if not (await asyncio.wait([self._verdict], timeout=START_TIMEOUT))[0]:
            raise BackendUnavailable(f"The node did not start the sandbox in {START_TIMEOUT} s.")
        if refusal := self._verdict.result():
            raise refusal

    def deliver(self, kind: int, payload: bytes) -> None:
        if kind == wire.EOF:
            self._lane.close()
        elif kind != wire.EVENT:
            self._lane.deliver(kind, payload)
        elif isinstance(event := messages.event(payload), messages.Killed):
            self._kills = event.count
        elif not self._verdict.done():
            self.limits = event.limits
            self._verdict.set_result(None)

    def finish(self, ending: SandboxClosed | None, refusal: StockadeError | None = None) -> None:
        self.ending = ending
        if not self._verdict.done():
            cause = f" ({ending.detail or ending.reason})" if ending else ""
            self._verdict.set_result(refusal or BackendUnavailable(f"The sandbox was lost as it started{cause}."))
        self._gone.set()
        self._lane.close()

    def abandon(self) -> None:
        if hasattr(self, "stream"):
            self.stream.close()
        self._ask_to_destroy()

    def memory_kills(self) -> int:
        return self._kills

    async def destroy(self) -> None:
        self._ask_to_destroy()
        try:
            async with asyncio.timeout(END_TIMEOUT):
                await self._gone.wait()
        except TimeoutError:  # a node that will not end one sandbox is made to end them all
            self._link.abort()
        if self.after_destroy:
            await self.after_destroy()

    def _ask_to_destroy(self) -> None:
        self._lane.abort()
        if self.was_requested and not self._gone.is_set():
            self._link.send(wire.CONTROL, self._number)
