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
    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self._kept: deque[Sample] = deque(maxlen=_KEPT)
        self._last_at, self._last_cpu_time = time.time(), 0.0
        self._taking: asyncio.Task[None] | None = None

    def take_if_due(self) -> None:
        if time.time() - self._last_at >= _SECONDS_BETWEEN:
            self._begin()

    async def up_to_now(self) -> list[Sample]:
        if not self._kept or time.time() - self._last_at >= _SECONDS_FRESH:
            await asyncio.shield(self._begin())
        return list(self._kept)

    def _begin(self) -> asyncio.Task[None]:
        if self._taking is None or self._taking.done():
            self._taking = asyncio.create_task(self._take())
        return self._taking

    async def _take(self) -> None:
        with contextlib.suppress(StockadeError):
            usage, now = await self._box.usage(), time.time()
            available = max(now - self._last_at, 0.001) * self._box.policy.cpus
            share = min(1.0, max(0.0, usage.cpu_time - self._last_cpu_time) / available)
            self._kept.append(Sample(now, share, usage.memory, usage.disk))
            self._last_at, self._last_cpu_time = now, usage.cpu_time
