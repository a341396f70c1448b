"""What runs in a served sandbox: run_code's contexts, and commands and terminals."""

import asyncio
import contextlib
import itertools
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from stockade.errors import MissingKernel, SandboxClosed, StockadeError
from stockade.protocol import wire
from stockade.results import Execution
from stockade.sandbox import arguments
from stockade.sandbox.facades import AsyncProcess
from stockade.sandbox.served import ServedCell, ServedSandbox
from stockade.server.problems import Problem, sudo_refusal
from stockade.server.stores.records import SavedContext, SavedContexts

HOME = "/home/user"

_MOST_CONTEXTS = 16  # besides the one for JavaScript that each sandbox lists
_LAST_KERNEL = 255  # 0 is the one that starts with the sandbox
Event = tuple[str, bytes] | Execution | StockadeError  # output with its stream's name, or the end
_MOST_PROCESSES = 128
_MOST_UNSENT = 4
_IN_FLIGHT = 2 * (wire.WINDOW + wire.OVERDRAFT)  # more than can be on its way when a process is killed


@dataclass(eq=False)
class CodeContext:
    """Each has its own state and its own queue of cells."""

    id: str
    language: str
    cwd: str
    kernel: int
    count: int = 0
    is_default: bool = False  # for its language
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    cells: set[asyncio.Task[Execution]] = field(default_factory=set)  # running or waiting
    cut_by: str = ""

    def cancel_cells(self, cause: str = "The context was restarted or removed") -> None:
        self.cut_by = cause
        for task in self.cells:
            if not task.cancelling():
                task.cancel()


class Contexts:
    def __init__(self, box: ServedSandbox, saved: SavedContexts) -> None:
        self._box = box
        self._last_kernel = saved.last_kernel
        self.all = [CodeContext(*each) for each in saved.all or ()]
        if saved.all is None:
            self.all.append(CodeContext(str(uuid.uuid4()), "python", HOME, 0, is_default=True))
            self.default_for("javascript")  # E2B lists it too. Its kernel starts only with a cell

    def saved(self, with_memory: bool) -> SavedContexts:
        fields = ((each.id, each.language, each.cwd, each.kernel, each.count, each.is_default) for each in self.all)
        return SavedContexts([SavedContext(*each) for each in fields] if with_memory else None, self._last_kernel)

    def find(self, context_id: str) -> CodeContext:
        for context in self.all:
            if context.id == context_id:
                return context
        raise Problem(404, f"There is no context {context_id[:100]!r}.")

    def default_for(self, language: str | None) -> CodeContext:
        language = arguments.language(language or "python")
        found = next((each for each in self.all if each.is_default and each.language == language), None)
        context = found or self.add(language, HOME)
        context.is_default = True
        return context

    def add(self, language: str | None, cwd: str) -> CodeContext:
        language = arguments.language(language or "python")
        if len(self.all) > _MOST_CONTEXTS:
            raise Problem(429, f"The sandbox has {_MOST_CONTEXTS} contexts. Remove one first.", reason="busy")
        numbers = ((self._last_kernel + step) % _LAST_KERNEL + 1 for step in itertools.count())
        self._last_kernel = next(number for number in numbers if all(each.kernel != number for each in self.all))
        self.all.append(CodeContext(str(uuid.uuid4()), language, cwd, self._last_kernel))
        return self.all[-1]

    async def run(self, context: CodeContext, make_cell: Callable[[int], ServedCell]) -> Execution:
        """`make_cell` is given the cell's number when its turn comes."""
        self.find(context.id)  # it may have been removed since
        task = asyncio.create_task(self._run(context, make_cell))
        context.cells.add(task)
        try:
            return await task
        except asyncio.CancelledError:
            if (own := asyncio.current_task()) and own.cancelling():
                raise
            raise Problem(409, f"{context.cut_by}, which ended this cell.") from None
        except MissingKernel:
            if context.is_default and context in self.all:  # or each mistyped language would keep a place
                await self.remove(context)
            raise
        finally:
            context.cells.discard(task)

    async def restart(self, context: CodeContext) -> None:
        context.cancel_cells()
        async with context.turn:
            context.count = 0
            await (self._box.restart if context.language == "python" else self._box.stop_kernel)(context.kernel)

    async def remove(self, context: CodeContext) -> None:
        self.all.remove(context)
        context.cancel_cells()
        async with context.turn:
            await self._box.stop_kernel(context.kernel)

    async def _run(self, context: CodeContext, make_cell: Callable[[int], ServedCell]) -> Execution:
        async with context.turn:
            context.count += 1
            cell = make_cell(context.count)
            refusal = sudo_refusal(cell.code) if context.language == "bash" else None
            return await self._box.run_cell(cell, context.language, context.kernel, refusal)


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


@dataclass(eq=False, repr=False)
class Process:
    """A command or a terminal. It runs on whether or not a client is listening."""

    config: dict[str, Any]
    tag: str | None
    is_terminal: bool
    has_stdin: bool
    pid: int = 0
    handle: AsyncProcess = field(init=False)  # once it has started
    _listeners: list[Listener] = field(default_factory=list)
    _allowance: int = 0  # once it is being killed: how much more output is passed on without waiting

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
        self.refusal: SandboxClosed | None = None  # of new processes and of input, from the start of a pause

    def running(self) -> list[Process]:
        return [process for process, task in self._all.items() if task]

    def find(self, pid: int | None, tag: str | None) -> Process:
        for process in self.running():
            if process.pid == pid if pid is not None else tag is not None and process.tag == tag:
                return process
        raise Problem(404, f"No running process has the {'tag given' if pid is None else f'pid {pid}'}.")

    async def start(self, process: Process, launch: Callable[[], Awaitable[AsyncProcess]]) -> None:
        self.require_awake()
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

    def require_awake(self) -> None:
        if self.refusal:
            raise self.refusal.again()

    def cut_off(self) -> None:
        """Gives their clients the refusal now, so that none hears of a success that is then not saved."""
        assert self.refusal
        for process in self._all:
            process.tell(self.refusal.again())
            process.stop_waiting()

    async def _report_end(self, process: Process) -> None:
        try:
            process.tell(await process.handle.wait())
        except StockadeError as error:
            process.tell(error)
        finally:
            del self._all[process]
