"""What the API, the console and the metrics share."""

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import dataclass, field

from stockade.errors import StockadeError
from stockade.gate.approval import Approver
from stockade.server.bodies import Account
from stockade.server.config import Config
from stockade.server.keys import KeyStore
from stockade.server.registry import SERVER, Registry

_SWEEP_SECONDS = 0.5


@dataclass
class Service:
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
                        self.registry.begin_kill(hosted, SERVER, "its key was revoked")
