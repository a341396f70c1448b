"""What uvicorn does not do for a connection by itself."""

import asyncio
import itertools
import logging
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

# A reply's header that becomes the phrase after its status, which ASGI has no other way to set.
PHRASE = "x-status-phrase"
_SECONDS_FOR_HEADERS = 30
_MOST_IDLE = 4096
_ARRIVALS_BETWEEN_COUNTS = 128
_arrivals = itertools.count()


class _Phrasing(h11.Connection):
    def send(self, event: Any) -> Any:
        if isinstance(event, h11.Response) and event.status_code >= 400:
            headers = [each for each in event.headers if each[0] != PHRASE.encode()]
            phrase = dict(event.headers).get(PHRASE.encode(), event.reason)
            event = h11.Response(status_code=event.status_code, headers=headers, reason=phrase)
        return super().send(event)


class Connection(H11Protocol):
    """Hangs up on a client that starts a request and does not get to the end of its headers."""

    _deadline: asyncio.TimerHandle | None = None
    _last_asked: float  # when it was made, or its latest request began

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.conn = _Phrasing(h11.SERVER)
        super().connection_made(transport)
        self._deadline = self.loop.call_later(_SECONDS_FOR_HEADERS, transport.abort)
        self._last_asked = self.loop.time()
        if next(_arrivals) % _ARRIVALS_BETWEEN_COUNTS == 0:
            self._make_room()

    def data_received(self, data: bytes) -> None:
        before = self.cycle
        super().data_received(data)
        if self.cycle is not before:
            self._last_asked = self.loop.time()
        is_under_way = self.cycle is not None and not self.cycle.response_complete
        if self.cycle is not before or is_under_way or self.transport.get_protocol() is not self:
            self._relax()
        elif self._deadline is None:  # headers so far, or the rest of a body that was refused
            self._deadline = self.loop.call_later(_SECONDS_FOR_HEADERS, self.transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._relax()
        super().connection_lost(exc)

    def _make_room(self) -> None:
        """Or a stranger could take all the file descriptors, which sandboxes need too. A key's work is never cut."""
        idle = [each for each in self.connections if isinstance(each, Connection) and not each._works_for_a_key()]
        for each in sorted(idle, key=lambda each: each._last_asked)[:-_MOST_IDLE]:
            each.transport.abort()

    def _works_for_a_key(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete and "key" in self.cycle.scope["state"]

    def _relax(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None


def is_worth_logging(record: logging.LogRecord) -> bool:
    """We cut a reply short on purpose, since that is how a client learns that its sandbox died."""
    return "returned without completing response" not in str(record.msg)
