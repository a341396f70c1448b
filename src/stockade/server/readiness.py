"""Tries each template with a real sandbox, for `/ready` and `stockade serve --check`."""

import asyncio
import logging
import time
from collections.abc import Iterable

from stockade.errors import StockadeError
from stockade.sandbox.served import ServedSandbox
from stockade.server.config import Template
from stockade.server.hosted import ServedDesktop

_BETWEEN_TRIALS = 10  # seconds
_LONGEST_WAIT = 0.8  # a probe gives up after a second
_logger = logging.getLogger("stockade")


async def fault_of(template: Template) -> str | None:
    kind = ServedDesktop if template.desktop else ServedSandbox
    try:
        metadata = {"purpose": "a trial of its template", "template": template.name}
        async with kind(template.policy, backend=template.backend, image=template.image, metadata=metadata) as box:
            await box.usage()
    except StockadeError as error:
        return str(error)
    return None


class Trials:
    """Once all have started, the server stays ready, or one bad template in a reload would take it out of service."""

    def __init__(self) -> None:
        self._faults: dict[str, str] | None = None
        self._trying: asyncio.Task[None] | None = None
        self._ended = -float(_BETWEEN_TRIALS)

    async def faults(self, templates: Iterable[Template]) -> dict[str, str]:
        """By template. Only a request starts a trial, so a server that nobody asks makes no sandbox of its own."""
        templates = list(templates)
        if self._faults != {} and not self._trying and time.monotonic() - self._ended > _BETWEEN_TRIALS:
            self._trying = asyncio.create_task(self._try(templates))
        if self._trying:
            await asyncio.wait([self._trying], timeout=_LONGEST_WAIT)
        return {each.name: "It is still being tried." for each in templates} if self._faults is None else self._faults

    async def _try(self, templates: list[Template]) -> None:
        untried = [each for each in templates if self._faults is None or each.name in self._faults]
        try:
            found = await asyncio.gather(*map(fault_of, untried))
            faults = {each.name: fault for each, fault in zip(untried, found, strict=True) if fault}
            for name, fault in faults.items() - (self._faults or {}).items():
                _logger.error("The template %s cannot start: %s", name, fault)
            self._faults = faults
        finally:
            self._trying, self._ended = None, time.monotonic()
