"""Spreads a batch's sandboxes over a few node agents. They are allocated on first use, and again if too few remain."""

import asyncio
import contextlib
import copy
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from stockade import runtime
from stockade.backends.base import Instance, Spec
from stockade.backends.shared.node_agent.caller import NodeAgent
from stockade.errors import BackendUnavailable, StockadeError

# A cluster that has just refused is not asked again by each of thousands of jobs.
_SECONDS_BETWEEN_TRIES = 30
_SECONDS_BETWEEN_LOOKS = 0.2


class Allocation(NamedTuple):
    shares: Mapping[NodeAgent, int]  # how many sandboxes each has room for
    release: Callable[[], Awaitable[None]]  # gives the machines back; called once, after the node agents have closed


class Fleet:
    def __init__(self, take: Callable[[Spec], Awaitable[Allocation]]) -> None:
        """`take` is given the spec of the sandbox that needs it, and cleans up if it fails or is cancelled."""
        self._take = take
        self._allocation: Allocation | None = None
        self._taking: asyncio.Task[None] | None = None
        self._retiring: set[asyncio.Task[None]] = set()
        self._refusal: StockadeError | None = None
        self._next_try = 0.0
        self._is_closed = False

    async def start(self, spec: Spec) -> Instance:
        if not self._usable_shares() and not self._is_closed and time.monotonic() >= self._next_try:
            if self._taking is None or self._taking.done():
                self._taking = runtime.current().spawn(self._renew(spec))
            taking = self._taking
            await asyncio.wait([taking])
            if not taking.cancelled():
                taking.result()
        if shares := self._usable_shares():
            return await min(shares, key=lambda agent: (agent.load + 1) / shares[agent]).start(spec)
        raise copy.copy(self._refusal) or BackendUnavailable("The batch's machines have been given back or lost.")

    async def close(self) -> None:
        self._is_closed = True
        if self._taking:
            self._taking.cancel()
            await asyncio.wait([self._taking])
        self._retire()
        await asyncio.gather(*self._retiring)

    def _usable_shares(self) -> dict[NodeAgent, int]:
        """Once one is lost the others keep to their shares, since code on a crowded node would time out."""
        shares = self._allocation.shares if self._allocation else {}
        is_whole = all(each.is_open for each in shares)
        return {each: share for each, share in shares.items() if each.is_open and (is_whole or each.load < share)}

    async def _renew(self, spec: Spec) -> None:
        is_in_use = self._allocation and _is_in_use(self._allocation)
        self._retire()
        if is_in_use:
            with contextlib.suppress(StockadeError):  # a quota may have room only once the old ones have gone
                return self._hold(await self._take(spec))
        if self._retiring:
            await asyncio.wait(self._retiring)
        try:
            self._hold(await self._take(spec))
        except StockadeError as error:
            self._refusal, self._next_try = error, time.monotonic() + _SECONDS_BETWEEN_TRIES

    def _hold(self, allocation: Allocation) -> None:
        self._allocation, self._refusal = allocation, None
        for agent in allocation.shares:
            agent.is_shared = True

    def _retire(self) -> None:
        allocation, self._allocation = self._allocation, None
        if allocation:
            task = runtime.current().spawn(self._give_back(allocation))
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)

    async def _give_back(self, allocation: Allocation) -> None:
        try:
            while _is_in_use(allocation) and not self._is_closed:
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            await asyncio.gather(*(agent.close() for agent in allocation.shares))
        finally:
            await allocation.release()


def _is_in_use(allocation: Allocation) -> bool:
    return any(agent.is_open and agent.load for agent in allocation.shares)
