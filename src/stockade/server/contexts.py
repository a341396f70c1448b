"""A sandbox's contexts for run_code: each has a language, a folder, its own state and its own queue."""

import asyncio
import itertools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from stockade.results import Execution
from stockade.sandbox.served import ServedCell, ServedSandbox
from stockade.server.problems import Problem, not_offered, sudo_refusal

HOME = "/home/user"

_LANGUAGES = {"python": "python", "python3": "python", "bash": "bash", "sh": "bash"}
_MOST_CONTEXTS = 16
_KERNELS = range(1, 256)  # 0 is the one that starts with the sandbox


def _state_file() -> str:
    return f"/tmp/.stockade-bash-{uuid.uuid4().hex}"


@dataclass(eq=False)
class CodeContext:
    language: str
    cwd: str
    kernel: int  # for Python
    state_file: str = field(default_factory=_state_file)  # for bash
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    count: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    cells: set[asyncio.Task[Execution]] = field(default_factory=set)  # running or waiting


class Contexts:
    def __init__(self, box: ServedSandbox) -> None:
        self._box = box
        self._all = [CodeContext("python", HOME, 0)]
        self._defaults = {"python": self._all[0]}
        self._kernels = itertools.cycle(_KERNELS)

    def all(self) -> list[CodeContext]:
        return list(self._all)

    def find(self, context_id: str) -> CodeContext:
        for context in self._all:
            if context.id == context_id:
                return context
        raise Problem(404, f"There is no context {context_id[:100]!r}.")

    def default_for(self, language: str | None) -> CodeContext:
        language = _known(language)
        if self._defaults.get(language) not in self._all:
            self._defaults[language] = self.add(language, HOME)
        return self._defaults[language]

    def add(self, language: str | None, cwd: str) -> CodeContext:
        language = _known(language)
        if len(self._all) >= _MOST_CONTEXTS:
            raise Problem(429, f"The sandbox has {_MOST_CONTEXTS} contexts. Remove one first.", reason="busy")
        kernel = next(number for number in self._kernels if all(each.kernel != number for each in self._all))
        self._all.append(CodeContext(language, cwd, kernel))
        return self._all[-1]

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
            raise Problem(409, "The context was restarted or removed, which ended this cell.") from None
        finally:
            context.cells.discard(task)

    async def restart(self, context: CodeContext) -> None:
        _end_cells(context)
        async with context.turn:
            context.count, context.state_file = 0, _state_file()
            if context.language == "python":
                await self._box.restart(context.kernel)

    async def remove(self, context: CodeContext) -> None:
        self._all.remove(context)
        _end_cells(context)
        async with context.turn:
            if context.language == "python":
                await self._box.stop_kernel(context.kernel)

    async def _run(self, context: CodeContext, make_cell: Callable[[int], ServedCell]) -> Execution:
        async with context.turn:
            context.count += 1
            cell = make_cell(context.count)
            if context.language == "python":
                return await self._box.run_python_cell(cell, context.kernel)
            return await self._box.run_bash_cell(cell, context.state_file, sudo_refusal(cell.code))


def _end_cells(context: CodeContext) -> None:
    for task in context.cells:
        if not task.cancelling():
            task.cancel()


def _known(language: str | None) -> str:
    if known := _LANGUAGES.get((language or "python").strip().lower()):
        return known
    raise not_offered(f"a kernel for {(language or '')[:50]!r}", "It runs python and bash.")
