"""The recent history of what a sandbox uses. The figures are the guest's own."""

import asyncio
import contextlib
import time
from collections import deque
from typing import NamedTuple

from stockade.errors import StockadeError
from stockade.sandbox.facades import AsyncSandbox

_SECONDS_BETWEEN = 10
_SECONDS_FRESH = 1
_KEPT = 360


class Sample(NamedTuple):
    at: float  # Unix time
    cpu_share: float  # of the policy's `cpus`, since the last sample
    memory: int
    disk: int


class Samples:
    """However many look, and however often, the guest is asked once a second at most and the history spans an hour."""

    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self.latest: Sample | None = None
        self._kept: deque[Sample] = deque(maxlen=_KEPT)
        self._began, self._cpu_time = time.time(), 0.0
        self._taking: asyncio.Task[None] | None = None

    def take_if_due(self) -> None:
        if time.time() - (self._kept[-1].at if self._kept else self._began) >= _SECONDS_BETWEEN:
            self.refresh()

    def refresh(self) -> asyncio.Task[None] | None:
        """The task that is replacing `latest`, unless that is fresh."""
        if self.latest and time.time() - self.latest.at < _SECONDS_FRESH:
            return None
        if self._taking is None or self._taking.done():
            self._taking = asyncio.create_task(self._take())
        return self._taking

    async def up_to_now(self) -> list[Sample]:
        if taking := self.refresh():
            await asyncio.shield(taking)
        return [*self._kept, self.latest] if self.latest and self.latest is not self._kept[-1] else list(self._kept)

    async def _take(self) -> None:
        with contextlib.suppress(StockadeError):
            usage, now = await self._box.usage(), time.time()
            available = max(now - (self.latest.at if self.latest else self._began), 0.001) * self._box.policy.cpus
            share = min(1.0, max(0.0, usage.cpu_time - self._cpu_time) / available)  # the guest can claim anything
            self.latest, self._cpu_time = Sample(now, share, usage.memory, usage.disk), usage.cpu_time
            if not self._kept or now - self._kept[-1].at >= _SECONDS_BETWEEN:
                self._kept.append(self.latest)
