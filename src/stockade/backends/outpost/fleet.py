"""Spreads a batch's sandboxes over a few outposts, which are taken on first use and again if all are lost."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from stockade import runtime
from stockade.backends.base import Instance, Spec
from stockade.backends.outpost.caller import Outpost
from stockade.errors import BackendUnavailable, StockadeError

# A cluster that has just refused is not asked again by each of thousands of jobs.
_SECONDS_BETWEEN_TRIES = 30


class Holding(NamedTuple):
    shares: Mapping[Outpost, int]  # how many sandboxes each has room for
    release: Callable[[], Awaitable[None]]  # gives the machines back; called once, after the outposts have closed


class Fleet:
    def __init__(self, take: Callable[[Spec], Awaitable[Holding]]) -> None:
        """`take` is given the spec of the sandbox that needs it, and cleans up if it fails or is cancelled."""
        self._take = take
        self._holding: Holding | None = None
        self._taking: asyncio.Task[None] | None = None
        self._refusal: StockadeError | None = None
        self._next_try = 0.0
        self._is_closed = False

    async def start(self, spec: Spec) -> Instance:
        if not self._open_shares() and not self._is_closed and time.monotonic() >= self._next_try:
            if self._taking is None or self._taking.done():
                self._taking = runtime.current().spawn(self._renew(spec))
            taking = self._taking
            await asyncio.wait([taking])
            if not taking.cancelled():
                taking.result()
        if shares := self._open_shares():
            return await min(shares, key=lambda outpost: (outpost.load + 1) / shares[outpost]).start(spec)
        raise copy.copy(self._refusal) or BackendUnavailable("The batch's machines have been given back or lost.")

    async def close(self) -> None:
        self._is_closed = True
        if self._taking:
            self._taking.cancel()
            await asyncio.wait([self._taking])
        await self._give_back()

    def _open_shares(self) -> dict[Outpost, int]:
        return {each: share for each, share in self._holding.shares.items() if each.is_open} if self._holding else {}

    async def _renew(self, spec: Spec) -> None:
        await self._give_back()
        try:
            self._holding, self._refusal = await self._take(spec), None
        except StockadeError as error:
            self._refusal, self._next_try = error, time.monotonic() + _SECONDS_BETWEEN_TRIES
        else:
            for outpost in self._holding.shares:
                outpost.is_shared = True

    async def _give_back(self) -> None:
        holding, self._holding = self._holding, None
        if holding:
            try:
                await asyncio.gather(*(outpost.close() for outpost in holding.shares))
            finally:
                await holding.release()
