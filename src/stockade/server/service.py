"""What the API, the console and the metrics share."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from stockade.errors import StockadeError
from stockade.gate.approval import Approver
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
    on_drain: list[Callable[[], object]] = field(default_factory=list)  # each ends streams that would never end

    async def sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.registry.release_ended()
            with contextlib.suppress(StockadeError):  # while the keys cannot be read, every request is refused
                valid = {key.id for key in self.keys.all()}
                for hosted in self.registry.all():
                    if hosted.key.id not in valid:
                        self.registry.begin_kill(hosted, SERVER, "its key was revoked")
