"""The server's state: the live sandboxes of all keys and their quotas. Used from the server's event loop only."""

import asyncio
import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from stockade.errors import StockadeError
from stockade.gate.approval import Approver
from stockade.policy.values import format_size
from stockade.server.bodies import Account
from stockade.server.config import Config, Quota
from stockade.server.credentials import Key, KeyStore
from stockade.server.hosted import Hosted
from stockade.server.problems import Problem

_SERVER = "server"  # who killed a sandbox, where no person or key did
_ENDINGS_REMEMBERED = 2000
_SWEEP_SECONDS = 0.5


class Observer(Protocol):
    """Called on the server's event loop, so it must not block."""

    def created(self, hosted: Hosted, seconds: float) -> None: ...
    def ended(self, hosted: Hosted) -> None: ...
    def refused(self, problem: Problem) -> None: ...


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
        await asyncio.gather(*(self.kill(hosted, _SERVER, why) for hosted in list(self._held.values())))

    def ending_of(self, sandbox_id: str, *, key: Key | None = None, token: str = "") -> str:
        """Why a sandbox ended, for whoever has its key or its access token."""
        held = self._held.get(sandbox_id)
        key_id, own_token, ending = self._endings.get(sandbox_id, held.ending if held else ("", "", ""))
        return ending if (key_id == key.id if key else own_token == token) else ""

    async def _destroy(self, hosted: Hosted, by: str | None, why: str | None) -> None:
        had_started = hosted.id not in self._starting
        try:
            await hosted.destroy(by, why)
        finally:
            del self._held[hosted.id], self._kills[hosted.id]
        self._endings[hosted.id] = hosted.ending
        if len(self._endings) > _ENDINGS_REMEMBERED:
            self._endings.popitem(last=False)
        for observer in self.observers if had_started else ():
            observer.ended(hosted)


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


@dataclass
class Service:
    """What the API, the console and the metrics share."""

    config: Config
    keys: KeyStore
    registry: Registry
    url: str  # as a client on this machine reaches it
    approver: Approver | None = None  # for sandboxes made from now on
    banner: list[str] = field(default_factory=list)  # lines to print once the server listens
    accounts: defaultdict[str, Account] = field(default_factory=lambda: defaultdict(Account))  # by key id
    work: int = 0  # requests under way that a drain waits for
    last_work: float = 0  # when the last of them ended, by time.monotonic()

    async def sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.registry.release_ended()
            for hosted in self.registry.all():
                hosted.samples.take_if_due()
            with contextlib.suppress(StockadeError):  # while the keys cannot be read, every request is refused
                valid = {key.id for key in self.keys.all()}
                for hosted in self.registry.all():
                    if hosted.key.id not in valid:
                        self.registry.begin_kill(hosted, _SERVER, "its key was revoked")
