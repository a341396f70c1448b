"""Keeps the process that sandboxes are forked from, for as long as it is in use and a little longer."""

import asyncio
import contextlib
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

from stockade.errors import BackendUnavailable

_IDLE_SECONDS = 120
_SECONDS_BETWEEN_CHECKS = 1
# For a sandbox to be built, by a process that may have stalled and then by a new one.
_BUILD_TIMEOUTS = (10, 60)


class _Shared(Protocol):
    has_stalled: bool

    @property
    def is_usable(self) -> bool: ...

    async def load(self) -> None: ...

    async def stop(self) -> None: ...


class _Instance(Protocol):
    async def build(self) -> None: ...

    async def destroy(self) -> None:
        """It also releases the lease."""


T = TypeVar("T", bound=_Shared)
Built = TypeVar("Built", bound=_Instance)


class Lease(Generic[T]):
    """One that is loading or loaded, and a count of those who use it."""

    def __init__(self, cache: "Leases[T]", key: Hashable, held: T) -> None:
        self._cache = cache
        self.key = key
        self.held = held
        self.loading = asyncio.create_task(held.load())
        self.users = 0
        self.expiry: asyncio.TimerHandle | None = None

    @property
    def is_broken(self) -> bool:
        if not self.loading.done():
            return False
        return self.loading.cancelled() or bool(self.loading.exception()) or not self.held.is_usable

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self._retire_by(asyncio.get_running_loop().time() + _IDLE_SECONDS)

    def _retire_by(self, deadline: float) -> None:
        """It may break while idle, and its last sandbox may end before the break shows."""
        loop = asyncio.get_running_loop()
        if self.is_broken or loop.time() >= deadline:
            self.expiry = loop.call_later(0, self._cache.retire, self)
        else:
            self.expiry = loop.call_later(_SECONDS_BETWEEN_CHECKS, self._retire_by, deadline)


class Leases(Generic[T]):
    def __init__(self) -> None:
        self._current: dict[Hashable, Lease[T]] = {}
        self._all: set[Lease[T]] = set()
        self._stopping: set[asyncio.Task[None]] = set()

    async def start(self, key: Hashable, create: Callable[[], T], instance_of: Callable[[Lease[T]], Built]) -> Built:
        try:
            for timeout in _BUILD_TIMEOUTS:
                instance = instance_of(lease := await self._lease(key, create))
                try:
                    async with asyncio.timeout(timeout):
                        await instance.build()
                    return instance
                except TimeoutError:
                    lease.held.has_stalled = True
                    await instance.destroy()
                except BaseException:
                    await instance.destroy()
                    raise
        except OSError as error:
            raise BackendUnavailable(f"The sandbox could not be started: {error}. Run `stockade doctor`.") from error
        raise BackendUnavailable(
            f"The sandbox was not built in {timeout} s. The host may be overloaded, or `cpus` too low."
        )

    async def load_ahead(self, key: Hashable, create: Callable[[], T]) -> None:
        """Returns at the load's first wait. Unless it is used, it is retired like any idle one."""
        self._take(key, create).release()
        await asyncio.sleep(0)

    def _take(self, key: Hashable, create: Callable[[], T]) -> Lease[T]:
        lease = self._current.get(key)
        if lease is None or lease.is_broken:
            if lease and not lease.users:
                self.retire(lease)
            lease = self._current[key] = Lease(self, key, create())
            self._all.add(lease)
        lease.users += 1
        if lease.expiry:
            lease.expiry.cancel()
        return lease

    async def _lease(self, key: Hashable, create: Callable[[], T]) -> Lease[T]:
        lease = self._take(key, create)
        try:
            await asyncio.shield(lease.loading)
        except BaseException:
            lease.release()
            raise
        return lease

    def retire(self, lease: Lease[T]) -> None:
        if lease not in self._all:
            return
        self._all.remove(lease)
        if self._current.get(lease.key) is lease:
            del self._current[lease.key]
        task = asyncio.create_task(_stop(lease))
        self._stopping.add(task)
        task.add_done_callback(self._stopping.discard)

    async def clear(self) -> None:
        for lease in list(self._all):
            self.retire(lease)
        await asyncio.gather(*self._stopping)


async def _stop(lease: Lease[T]) -> None:
    lease.loading.cancel()
    with contextlib.suppress(asyncio.CancelledError, Exception):
        await lease.loading
    await lease.held.stop()
