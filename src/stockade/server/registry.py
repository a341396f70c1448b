"""The live sandboxes of all keys, and the quotas that they count against. Used from the server's event loop only."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterable

from stockade.policy.values import format_size
from stockade.server.config import Config, Quota
from stockade.server.hosted import Hosted
from stockade.server.keys import Key
from stockade.server.problems import Problem

SERVER = "server"  # who killed a sandbox, where no person or key did
_ENDINGS_REMEMBERED = 2000


class Observer:
    """Told what happens, on the server's event loop. A subclass overrides what it cares about, and must not block."""

    def created(self, hosted: Hosted, seconds: float) -> None:
        pass

    def ended(self, hosted: Hosted) -> None:
        """`hosted.box.info().close_reason` says why."""

    def refused(self, problem: Problem) -> None:
        pass


class Registry:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._held: dict[str, Hosted] = {}  # from before a sandbox starts until its processes are gone
        self._endings: OrderedDict[str, tuple[str, str, str]] = OrderedDict()
        self._kills: dict[str, asyncio.Task[None]] = {}
        self._starting: set[str] = set()
        self.observers: list[Observer] = []
        self.draining = False

    def get(self, sandbox_id: str) -> Hosted | None:
        hosted = self._held.get(sandbox_id)
        return hosted if hosted and hosted.running else None

    def all(self) -> list[Hosted]:
        """Oldest first."""
        return [hosted for hosted in self._held.values() if hosted.running]

    def made_for(self, key: Key, idempotency_key: str) -> Hosted | None:
        """It may still be starting."""
        alive = (each for each in self._held.values() if each.running or each.id in self._starting)
        return next((each for each in alive if (each.key.id, each.request[0]) == (key.id, idempotency_key)), None)

    async def start(self, hosted: Hosted) -> None:
        if self.draining:
            raise Problem(503, "The server is shutting down, and starts no more sandboxes.", reason="draining")
        # One that has just run out its time is not counted, though no sweep has found it yet.
        held = [each for each in self._held.values() if each.running or each.id in self._starting | self._kills.keys()]
        key, usual = hosted.key, self._config.key_quota
        own = Quota(usual.sandboxes if key.max_sandboxes is None else key.max_sandboxes, key.max_memory or usual.memory)
        _check(own, (each for each in held if each.key.id == key.id), hosted, "This key's", "key_quota")
        _check(self._config.quota, held, hosted, "The server's", "server_quota")
        self._held[hosted.id] = hosted
        self._starting.add(hosted.id)
        began = asyncio.get_running_loop().time()
        try:
            await hosted.box.start()
        except BaseException:
            await self.kill(hosted)
            raise
        else:
            for observer in self.observers:
                observer.created(hosted, asyncio.get_running_loop().time() - began)
        finally:
            self._starting.discard(hosted.id)

    async def kill(self, hosted: Hosted, by: str | None = None, why: str | None = None) -> None:
        """With `by`, the audit log says who did it. Killing again does nothing."""
        if task := self.begin_kill(hosted, by, why):
            await asyncio.shield(task)

    def begin_kill(self, hosted: Hosted, by: str | None = None, why: str | None = None) -> asyncio.Task[None] | None:
        if hosted.id in self._held and hosted.id not in self._kills:
            self._kills[hosted.id] = asyncio.create_task(self._destroy(hosted, by, why))
        return self._kills.get(hosted.id)

    def release_ended(self) -> None:
        """Frees the quota of those that ended by themselves."""
        for hosted in list(self._held.values()):
            if not hosted.running and hosted.id not in self._starting:
                self.begin_kill(hosted)

    async def kill_all(self, why: str) -> None:
        await asyncio.gather(*(self.kill(hosted, SERVER, why) for hosted in list(self._held.values())))

    def ending_of(self, sandbox_id: str, *, key: Key | None = None, token: str = "") -> str:
        """Why a sandbox ended, for whoever has its key or its access token."""
        key_id, own_token, ending = self._endings.get(sandbox_id) or _ending(self._held.get(sandbox_id))
        return ending if (key_id == key.id if key else own_token == token) else ""

    async def _destroy(self, hosted: Hosted, by: str | None, why: str | None) -> None:
        had_started = hosted.id not in self._starting
        try:
            await hosted.destroy(by, why)
        finally:
            del self._held[hosted.id], self._kills[hosted.id]
        self._endings[hosted.id] = _ending(hosted)
        if len(self._endings) > _ENDINGS_REMEMBERED:
            self._endings.popitem(last=False)
        for observer in self.observers if had_started else ():
            observer.ended(hosted)


def _ending(hosted: Hosted | None) -> tuple[str, str, str]:
    if hosted is None:
        return "", "", ""
    return hosted.key.id, hosted.access_token, str(hosted.box.ending or "")


def _check(quota: Quota, held: Iterable[Hosted], new: Hosted, whose: str, reason: str) -> None:
    sizes = [each.box.policy.memory for each in held]
    wanted = new.box.policy.memory
    if not quota.sandboxes:
        raise Problem(429, f"{whose} quota is 0 sandboxes, so it cannot make any.", reason=reason)
    if len(sizes) >= quota.sandboxes:
        raise Problem(429, f"{whose} quota of {quota.sandboxes} sandboxes is used up. Kill one first.", reason=reason)
    if sum(sizes) + wanted > quota.memory:
        message = f"{whose} quota of {format_size(quota.memory)} of memory has no room for {format_size(wanted)} more."
        raise Problem(429, f"{message} Kill a sandbox first, or ask for less with memoryMB.", reason=reason)
