"""Starts guests, and keeps a few ready for any backend. A guest is handed out once and never comes back."""

import asyncio
import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakValueDictionary

from stockade import runtime
from stockade.backends.base import Backend, Instance, Spec
from stockade.errors import BackendUnavailable, CloseReason, InstanceReplaced, SandboxClosed, StockadeError
from stockade.protocol import messages
from stockade.protocol.channel import Channel

_MOST_SPECS = 4
_STARTS_AT_ONCE = 8
_IDLE_SECONDS = 300
# While a spare is left, making the next one is put off, so that it does not compete with the caller's first cell.
_REFILL_DELAY = 0.02

Key = tuple[Backend, Spec]


class Guest:
    """A running instance and its channel. Closing the channel, for any reason, destroys the instance."""

    def __init__(self, instance: Instance, channel: Channel) -> None:
        self.instance = instance
        self.channel = channel
        self.destroyed: asyncio.Future[SandboxClosed] = asyncio.get_running_loop().create_future()
        self.on_closing: Callable[[], None] = lambda: None
        self.on_end: Callable[[SandboxClosed], Awaitable[None]] | None = None
        self.is_replaced = False
        self.kills_survived = 0  # memory kills after which it still answered
        self.expires = math.inf  # by time.monotonic()
        channel.on_close = self._on_close

    async def destroy(self, reason: CloseReason = CloseReason.CLOSED) -> None:
        self.channel.close(reason)
        await asyncio.shield(self.destroyed)

    def _on_close(self, closed: SandboxClosed) -> SandboxClosed:
        if self.is_replaced:
            closed = InstanceReplaced(CloseReason.CLOSED)
        elif closed.reason == CloseReason.CRASHED and not closed.detail:
            if time.monotonic() >= self.expires:  # it ended itself, while we were stopped
                closed = SandboxClosed(CloseReason.LIFETIME)
            elif self.instance.ending:
                closed = self.instance.ending
            elif self.instance.memory_kills() > self.kills_survived:
                closed = SandboxClosed(CloseReason.MEMORY)
        runtime.current().spawn(self._tear_down(closed))
        self.on_closing()
        return closed

    async def _tear_down(self, closed: SandboxClosed) -> None:
        try:
            await self.instance.destroy()
            if self.on_end and not self.is_replaced:
                await self.on_end(closed)
        finally:
            self.destroyed.set_result(closed)


class Pool:
    def __init__(self) -> None:
        self._spares: dict[Key, deque[asyncio.Task[Guest]]] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._starting: dict[asyncio.Task[Guest], Backend] = {}
        self._turns: WeakValueDictionary[Key, asyncio.Semaphore] = WeakValueDictionary()
        self._recent_with_mounts: deque[Key] = deque(maxlen=_MOST_SPECS)
        self._live: set[Guest] = set()
        self._backends: set[Backend] = set()
        self._closing = False
        runtime.current().at_exit.append(self._shut_down)

    async def take(self, backend: Backend, spec: Spec) -> Guest:
        key = backend, spec
        guest = await self._take_spare(key) or await self._claim(self._launch(key))
        if backend.spares and not spec.copies and (not spec.mounts or self._keeps_mounts_ready(key, guest)):
            self._schedule_refill(key)
            guest.on_closing = functools.partial(self._refill, key)
        return guest

    def _keeps_mounts_ready(self, key: Key, guest: Guest) -> bool:
        """Only when they are asked for again, since a spare keeps a host's filesystem in use."""
        is_repeated = key in self._spares or key in self._recent_with_mounts
        self._recent_with_mounts.append(key)
        return is_repeated and guest.instance.notices_changed_mounts

    async def prepare(self, backend: Backend, spec: Spec) -> None:
        """Returns once a guest of this kind has started, so that the next ones are quick."""
        if not self._closing:
            await (await self.take(backend, spec)).destroy()

    async def settle(self) -> None:
        """Waits until no guest is being started or destroyed."""
        for key in list(self._spares):
            self._refill(key)
        closing: list[asyncio.Future[Any]] = [guest.destroyed for guest in self._live if guest.channel.closed]
        if self._starting or closing:
            await asyncio.wait([*self._starting, *closing])

    async def release(self, backend: Backend) -> None:
        """Shuts down a backend that nobody will use again, with its spares and whatever it is still starting."""
        keys = [key for key in self._spares if key[0] == backend]
        launches = {spare for key in keys for spare in self._spares[key]}
        launches.update(task for task, owner in self._starting.items() if owner == backend)
        for key in keys:
            self._drop(key)
        for launch in launches:
            launch.cancel()
        if launches:
            await asyncio.wait(launches)
        await asyncio.gather(*(launch.result().destroy() for launch in launches if not _has_failed(launch)))
        await backend.shut_down()
        self._backends.discard(backend)

    async def _take_spare(self, key: Key) -> Guest | None:
        spares = self._spares.get(key)
        if not spares:
            return None
        spare = spares.popleft()
        if not (spares and spares[0].done()):
            self._refill(key)
        with contextlib.suppress(StockadeError):
            guest = await self._claim(spare)
            if guest.instance.is_stale():
                guest.channel.close(CloseReason.CLOSED)
            return None if guest.channel.closed else guest
        return None

    async def _claim(self, launch: asyncio.Task[Guest]) -> Guest:
        try:
            return await asyncio.shield(launch)
        except asyncio.CancelledError:
            launch.cancel()  # a cluster may otherwise keep it in a queue for long
            launch.add_done_callback(_discard)
            await asyncio.wait([launch])
            raise

    def _launch(self, key: Key) -> asyncio.Task[Guest]:
        self._backends.add(key[0])
        task = runtime.current().spawn(self._start_in_turn(key))
        self._starting[task] = key[0]
        task.add_done_callback(self._starting.pop)
        return task

    async def _start_in_turn(self, key: Key) -> Guest:
        """A burst of starts would otherwise take more descriptors at once than the sandboxes ever need."""
        async with self._turns.setdefault(key, asyncio.Semaphore(_STARTS_AT_ONCE)):
            return await self._start(*key)

    async def _start(self, backend: Backend, spec: Spec) -> Guest:
        instance = await backend.start(spec)
        try:
            guest = Guest(instance, await Channel.over(instance.stream))
        except BaseException:
            await instance.destroy()
            raise
        self._live.add(guest)
        guest.destroyed.add_done_callback(lambda _: self._live.discard(guest))
        if guest.channel.closed:  # before we could ask to be told
            guest.channel.on_close(guest.channel.closed)
        try:
            await guest.channel.greeting.reply(messages.Done)
        except asyncio.CancelledError:
            await guest.destroy()
            raise
        except SandboxClosed as closed:
            await asyncio.shield(guest.destroyed)
            cause = closed.detail or closed.reason
            raise BackendUnavailable(f"The sandbox died as it started ({cause}). Run `stockade doctor`.") from closed
        return guest

    def _schedule_refill(self, key: Key) -> None:
        self._spares[key] = self._spares.pop(key, deque())
        if len(self._spares) > _MOST_SPECS:
            self._drop(next(iter(self._spares)))

        def refill_then_idle() -> None:
            self._refill(key)
            self._timers[key] = loop.call_later(_IDLE_SECONDS, self._drop, key)

        loop = asyncio.get_running_loop()
        if key in self._timers:
            self._timers[key].cancel()
        self._timers[key] = loop.call_later(_REFILL_DELAY, refill_then_idle)

    def _refill(self, key: Key) -> None:
        spares = self._spares.get(key)
        while spares is not None and len(spares) < key[0].spares and not self._closing:
            spares.append(self._launch(key))

    def _drop(self, key: Key) -> None:
        self._timers.pop(key).cancel()
        for spare in self._spares.pop(key):
            spare.add_done_callback(_discard)

    async def _shut_down(self) -> None:
        self._closing = True
        for task in self._starting:
            task.cancel()
        if self._starting:
            await asyncio.wait(self._starting)
        await asyncio.gather(*(guest.destroy() for guest in list(self._live)))
        for backend in self._backends:
            await backend.shut_down()


def _has_failed(launch: asyncio.Task[Guest]) -> bool:
    return launch.cancelled() or launch.exception() is not None


def _discard(launch: asyncio.Task[Guest]) -> None:
    if not _has_failed(launch):
        launch.result().channel.close(CloseReason.CLOSED)
