"""What the API, the ports, the console and the metrics share, and the rounds that keep it in order."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import math
import os
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field

from stockade import home
from stockade.errors import CloseReason, SandboxClosed, StockadeError
from stockade.server import readiness
from stockade.server.bodies import Account
from stockade.server.config import Config, Template
from stockade.server.credentials import GENERATED, SERVER, Key, KeyStore
from stockade.server.problems import Problem
from stockade.server.registry import Registry
from stockade.server.stores import volumes
from stockade.server.stores.store import Store
from stockade.server.throttle import Throttle

NO_DOMAIN = "stockade.invalid"  # so that get_host() never names a host of E2B's
_SWEEP_SECONDS = 0.5
_SWEEPS_IN_A_ROUND = 20  # of all that is stored
_logger = logging.getLogger("stockade")


@dataclass
class Service:
    keys: KeyStore
    store: Store
    url: str  # as a client on this machine reaches it
    domain: str  # under which sandboxes' ports are, perhaps with a port
    is_local: bool  # whether it listens on loopback alone
    config: dataclasses.InitVar[Config]
    registry: Registry = field(init=False)
    trials: readiness.Trials = field(default_factory=readiness.Trials)
    banner: list[str] = field(default_factory=list)  # lines to print once the server listens
    accounts: defaultdict[str, Account] = field(default_factory=lambda: defaultdict(Account))  # by key id
    work: int = 0  # requests under way that a drain waits for
    last_work: float = 0  # when the last of them ended, by time.monotonic()
    _guesses: Throttle = field(default_factory=Throttle)
    _last_wrong: str | None = None

    def __post_init__(self, config: Config) -> None:
        self.registry = Registry(self._settled(config), self.keys, self.store)

    def reconfigure(self, config: Config) -> None:
        """A sandbox that runs keeps its walls. The new templates are for each start, resume, fork and port."""
        self.registry.config = self._settled(config)

    def _settled(self, config: Config) -> Config:
        def settled(template: Template) -> Template:
            ports = self.is_local if template.ports is None else template.ports
            if ports and self.domain == NO_DOMAIN:
                _logger.warning("The template %s sets `ports`, which nobody can reach without --domain.", template.name)
            has_volumes = self.is_local if template.volumes is None else template.volumes
            return dataclasses.replace(template, ports=ports, volumes=has_volumes and sys.platform == "linux")

        return dataclasses.replace(config, templates={name: settled(each) for name, each in config.templates.items()})

    def authenticate(self, secret: str | None, address: str) -> Key | None:
        """A generated key is past guessing, so it gets in even from an address that others have used up."""
        key = self.keys.authenticate(secret)
        if not secret or (key and GENERATED.fullmatch(secret)) or (secret == self._last_wrong and not key):
            return key  # a client that keeps sending one wrong key is not guessing
        if wait := self._guesses.charge(None, address):
            message = f"Too many wrong keys have come from this address. Try again in {math.ceil(wait)} seconds."
            raise Problem(429, message, reason="guessing")
        if key:
            self._guesses.refund(None, address)
        else:
            self._last_wrong = secret
        return key

    async def sweep_forever(self) -> None:
        registry = self.registry
        for count in itertools.count():
            is_full = count % _SWEEPS_IN_A_ROUND == 0
            registry.sweep(with_paused=is_full)
            for hosted in registry.all():
                hosted.samples.take_if_due()
            with contextlib.suppress(StockadeError):  # while the keys cannot be read, every request is refused
                known = {key.id for key in self.keys.all()}
                for record in self.store.sandboxes if is_full else registry.awake():
                    if record.key_id not in known and registry.instance_of(record):
                        registry.begin_kill(record, SandboxClosed(CloseReason.CLOSED, "its key was revoked"), SERVER)
                if is_full:
                    await self._tidy(known)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _tidy(self, known: set[str]) -> None:
        try:
            await self.store.forget_missing_keys(known)
        except OSError as error:  # a full disk must not end the server
            _logger.error("The server's store could not be tidied: %s", error)

    async def watch_volumes_forever(self) -> None:
        """The kernel holds no limit on a volume, so a sandbox whose volume grows past the quota is killed."""
        last_free = None
        while True:
            began, due = time.monotonic(), self.registry.volumes_in_use()
            free = _free_space() if due else None
            for volume in filter(None, map(self.store.volumes.get, due if free != last_free or not free else ())):
                before, volume.size = volume.size, await asyncio.to_thread(volumes.measure, volume)
                if volume.size > before and self.store.room_for(volume.key_id, self.registry.config) < 0:
                    self._kill_users_of(volume.id)
            last_free = free
            await asyncio.sleep(max(_SWEEP_SECONDS, time.monotonic() - began))

    def _kill_users_of(self, volume_id: str) -> None:
        for hosted in self.registry.instances():
            if any(each.volume_id == volume_id for each in hosted.record.volumes):
                self.registry.begin_stop(hosted, "its volume grew past the `disk` quota")


def _free_space() -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        disk = os.statvfs(home.volumes_folder())
        return disk.f_bfree, disk.f_ffree
    return None
