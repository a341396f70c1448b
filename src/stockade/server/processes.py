"""A sandbox's commands and terminals. Each runs on whether or not a client is listening."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from stockade.errors import StockadeError
from stockade.protocol import wire
from stockade.results import Execution
from stockade.sandbox.facades import AsyncProcess
from stockade.server.problems import Problem

Event = tuple[str, bytes] | Execution | StockadeError  # output with its stream's name, or the end

_MOST_PROCESSES = 128
_MOST_UNSENT = 4
_IN_FLIGHT = 2 * (wire.WINDOW + wire.OVERDRAFT)  # more than can be on its way when a process is killed


class Listener:
    """One client's queue. A slow client slows the process, so that no output is lost and little is held."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._has_some, self.has_room = asyncio.Event(), asyncio.Event()
        self.has_room.set()

    def add(self, event: Event) -> None:
        self._events.append(event)
        self._has_some.set()
        if len(self._events) >= _MOST_UNSENT:
            self.has_room.clear()

    async def next(self, timeout: float) -> Event | None:
        if not self._events:
            self._has_some.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._has_some.wait()
        self.has_room.set()
        return self._events.popleft() if self._events else None


class Process:
    handle: AsyncProcess  # once it has started

    def __init__(self, config: dict[str, Any], tag: str | None, *, is_terminal: bool, has_stdin: bool) -> None:
        self.config = config
        self.tag = tag
        self.is_terminal = is_terminal
        self.has_stdin = has_stdin
        self.pid = 0
        self._listeners: list[Listener] = []
        self._allowance = 0  # once it is being killed: how much more output is passed on without waiting

    @contextlib.contextmanager
    def listening(self) -> Iterator[Listener]:
        self._listeners.append(listener := Listener())
        try:
            yield listener
        finally:
            self._listeners.remove(listener)
            listener.has_room.set()

    def stop_waiting(self) -> None:
        """It is being killed, which must not wait for a client that has stopped reading."""
        self._allowance = self._allowance or _IN_FLIGHT
        for listener in self._listeners:
            listener.has_room.set()

    def tell(self, event: Event) -> None:
        for listener in self._listeners:
            listener.add(event)

    async def pass_on(self, name: str, data: bytes) -> None:
        if self._allowance:
            self._allowance = max(1, self._allowance - wire.cost(data))
            if self._allowance > 1:  # only a hostile guest sends more
                self.tell((name, data))
            return
        self.tell((name, data))
        for listener in list(self._listeners):
            await listener.has_room.wait()


class Processes:
    def __init__(self) -> None:
        self._all: dict[Process, asyncio.Task[None] | None] = {}  # with no task while it starts

    def running(self) -> list[Process]:
        return [process for process, task in self._all.items() if task]

    def find(self, pid: int | None, tag: str | None) -> Process:
        for process in self.running():
            if process.pid == pid if pid is not None else tag is not None and process.tag == tag:
                return process
        raise Problem(404, f"No running process has the {'tag given' if pid is None else f'pid {pid}'}.")

    async def start(self, process: Process, launch: Callable[[], Awaitable[AsyncProcess]]) -> None:
        if len(self._all) >= _MOST_PROCESSES:
            raise Problem(429, f"The sandbox has {_MOST_PROCESSES} commands running. Kill one first.", reason="busy")
        self._all[process] = None
        try:
            process.handle = await launch()
        except BaseException:
            del self._all[process]
            raise
        process.pid = process.handle.pid or 0
        self._all[process] = asyncio.create_task(self._report_end(process))

    def stop_waiting(self) -> None:
        for process in self._all:
            process.stop_waiting()

    async def _report_end(self, process: Process) -> None:
        try:
            process.tell(await process.handle.wait())
        except StockadeError as error:
            process.tell(error)
        finally:
            del self._all[process]
