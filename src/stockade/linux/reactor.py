"""A small event loop. asyncio would add megabytes to every supervisor and slow every fork."""

import select
import time
from collections.abc import Callable

Callback = Callable[[], object]

_READABLE = select.EPOLLIN | select.EPOLLHUP | select.EPOLLERR
_WRITABLE = select.EPOLLOUT | select.EPOLLHUP | select.EPOLLERR


class Reactor:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._registered: set[int] = set()
        self._timers: dict[Callback, float] = {}

    def on_readable(self, descriptor: int, callback: Callback | None) -> None:
        self._watch(self._readers, descriptor, callback)

    def on_writable(self, descriptor: int, callback: Callback | None) -> None:
        self._watch(self._writers, descriptor, callback)

    def after(self, seconds: float, callback: Callback) -> None:
        """Schedules `callback`, replacing any time that it already had."""
        self._timers[callback] = time.monotonic() + seconds

    def cancel(self, callback: Callback) -> None:
        self._timers.pop(callback, None)

    def turn(self) -> None:
        """Waits for something to happen and handles it."""
        timers = self._timers
        wait = min(3600.0, max(0.0, min(timers.values()) - time.monotonic())) if timers else None
        for descriptor, events in self._epoll.poll(wait, 32):
            if events & _READABLE and (reader := self._readers.get(descriptor)):
                reader()
            if events & _WRITABLE and (writer := self._writers.get(descriptor)):
                writer()
        now = time.monotonic()
        for callback in [callback for callback, due in timers.items() if due <= now]:
            if timers.pop(callback, None) is not None:
                callback()

    def _watch(self, table: dict[int, Callback], descriptor: int, callback: Callback | None) -> None:
        was_watched = descriptor in table
        if callback:
            table[descriptor] = callback
        else:
            table.pop(descriptor, None)
        if was_watched == (callback is not None):
            return
        events = select.EPOLLIN * (descriptor in self._readers) | select.EPOLLOUT * (descriptor in self._writers)
        if not events:
            self._registered.remove(descriptor)
            self._epoll.unregister(descriptor)
        elif descriptor in self._registered:
            self._epoll.modify(descriptor, events)
        else:
            self._registered.add(descriptor)
            self._epoll.register(descriptor, events)
