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
_UNTRIED = "It is still being tried."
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
        if self._faults is None:
            self._faults = {each.name: _UNTRIED for each in templates}
        if self._faults and not self._trying and time.monotonic() - self._ended > _BETWEEN_TRIALS:
            untried = [each for each in templates if each.name in self._faults]
            self._faults = {each.name: self._faults[each.name] for each in untried}
            self._trying = asyncio.create_task(self._try(untried, self._faults))
        if self._trying:
            await asyncio.wait([self._trying], timeout=_LONGEST_WAIT)
        return dict(self._faults)

    async def _try(self, untried: list[Template], faults: dict[str, str]) -> None:
        """Each cause is told as it comes, since another template may wait minutes for a node."""

        async def try_one(template: Template) -> None:
            if (fault := await fault_of(template)) is None:
                del faults[template.name]
            elif fault != faults[template.name]:
                faults[template.name] = fault
                _logger.error("The template %s cannot start: %s", template.name, fault)

        try:
            await asyncio.gather(*map(try_one, untried))
        finally:
            self._trying, self._ended = None, time.monotonic()
