"""A sandbox's verbs. They live on the runtime's thread, and the public classes only forward to them."""

import asyncio
import contextlib
import os
import platform
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from stockade import backends, home, runtime
from stockade.analysis.notebook import repair_cell, without_fence
from stockade.backends.base import Backend
from stockade.errors import InvalidArgument, StockadeError
from stockade.gate.actions import Action
from stockade.gate.approval import Approver
from stockade.policy import Policy
from stockade.protocol import messages
from stockade.results import Denial, Execution, Usage
from stockade.sandbox import arguments
from stockade.sandbox.arguments import Callback, Content, PathLike
from stockade.sandbox.lifecycle import Lifecycle, Origin
from stockade.sandbox.record import Record
from stockade.sandbox.run import Io, Run
from stockade.sandbox.state import carrying

if TYPE_CHECKING:
    from stockade.sandbox.project.changes import Changes

MOST_EXPOSED_CONNECTIONS = 256  # at once, over all the ports of a sandbox

# A thread, the clock in Linux's own pages, a block that grows, and an open file.
_BEFORE_THE_TRIAL = """
import concurrent.futures, time
pool, block, file = concurrent.futures.ThreadPoolExecutor(1), bytearray(b"x" * 300_000), open("file", "w+")
pool.submit(file.write, "text").result()
"""
_AFTER_THE_TRIAL = """
block += bytes(3_000_000)
print(pool.submit(file.seek, 0).result(), file.read(), block.count(b"x"), time.time() > 0, end="")
"""
_trials: "dict[int, asyncio.Task[str | None]]" = {}  # by process


class Session(Lifecycle):
    def __init__(
        self,
        record: Record,
        backend: Backend,
        env: dict[str, str],
        approver: Approver | None,
        origin: Origin | None = None,
    ) -> None:
        super().__init__(record, backend, env, approver, origin)
        self.places_for_connections = asyncio.Semaphore(MOST_EXPOSED_CONNECTIONS)
        self._kernel_turns: dict[tuple[str, int], asyncio.Lock] = {}  # by language and number
        self._new_kernels = asyncio.Lock()
        self._imported: set[str] | None = None

    @contextlib.asynccontextmanager
    async def between_cells(self) -> AsyncIterator[None]:
        """Once no cell runs. None starts meanwhile, and the instance stays."""
        self.require_own_process()
        if any(turn.locked() for turn in self._kernel_turns.values()):
            self.refuse_to_wait_for_itself("take a snapshot of its sandbox")
        async with self._new_kernels, contextlib.AsyncExitStack() as turns:
            for turn in list(self._kernel_turns.values()):
                await turns.enter_async_context(turn)
            async with self.carrying:
                yield

    async def is_exact_possible(self) -> bool:
        return await why_not_exact() is None

    async def set_lifetime(self, seconds_from_now: float) -> None:
        """Moves the moment at which the sandbox destroys itself, as far as `max_lifetime` from its start."""
        seconds = arguments.seconds("seconds_from_now", seconds_from_now)
        await self.gate()
        assert self.record.started_at
        left = self.policy.max_lifetime - (datetime.now(UTC) - self.record.started_at).total_seconds()
        action = Action(code=f"set the lifetime to {seconds:g} s", requests=[messages.Expire(seconds)])
        if seconds > left:
            limit = self.policy.max_lifetime
            message = f"`max_lifetime` is {limit:g} s from the start, so seconds_from_now can be at most {left:.0f}."
            action.violation = Denial("max_lifetime", f"{seconds:g} s", message)
        await self._control(action)
        self.expire_in(seconds)

    async def restart(self, kernel: int = 0) -> None:
        """Replaces the kernel in every language, ending any cell that runs. Files and background commands stay."""
        await self._end_kernel("restart", messages.Restart(arguments.kernel(kernel)))

    async def stop_kernel(self, kernel: int) -> None:
        """Ends a kernel and what its cells started, to free their memory. Its next cell starts a new one."""
        await self._end_kernel("stop", messages.Stop(arguments.kernel(kernel)))

    async def usage(self) -> Usage:
        """The memory, processor time and disk in use, as the guest reports them."""
        return Usage(*await (await self.gate()).usage())

    async def placed(self, path: str) -> str:
        await self.gate()
        return self.guest.instance.placed(path)

    async def changes(self, folder: PathLike | None = None) -> "Changes":
        """What it has done to the project so far, frozen. `folder` names another copy-on-write mount."""
        self.require_own_process()
        if not self.policy.layered_mounts:
            raise InvalidArgument("changes() needs a sandbox with a `project`, or with a copy-on-write mount.")
        if self.closed and self._guest:
            await self.wait_for_end()
        else:
            await self.gate()
        assert self.copies
        return await self.copies.changes(None if folder is None else arguments.path("folder", folder))

    async def run_code(
        self,
        code: str,
        *,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
        on_result: Callback | None = None,
        kernel: int = 0,
        language: str = "python",
    ) -> Execution:
        """Runs a notebook cell. Variables last from one cell to the next, and cells wait their turn.

        Each `kernel` of each `language` has its own variables and its own queue, and starts at its first cell.
        """
        request = self.cell_request(code, language, kernel, env, timeout)
        io = Io.checked(on_stdout, on_stderr, on_result=on_result)
        async with await self.turn_of(request):
            return await (await self.launch(request, io)).complete()

    def cell_request(
        self,
        code: object,
        language: object,
        kernel: object,
        env: object,
        timeout: float | None,
        folder: str | None = None,
    ) -> messages.Cell | messages.BashCell:
        """`folder` is where one of the server's contexts starts."""
        text, language, kernel = arguments.code(code), arguments.language(language), arguments.kernel(kernel)
        env, timeout = arguments.env(env), self.timeout_or_default(timeout)
        if language == "python":
            return messages.Cell(repair_cell(text), kernel, env, timeout, folder)
        text = without_fence(text)
        if language == "bash":
            return messages.BashCell(arguments.words("code", [text])[0], kernel, folder, env, timeout)
        return messages.Cell(text, kernel, env, timeout, folder, language)

    async def turn_of(self, cell: messages.Cell | messages.BashCell) -> asyncio.Lock:
        """To hold while it runs."""
        self.require_own_process()
        kernel = getattr(cell, "language", "bash"), cell.kernel
        if self.functions and self._kernel_turns.get(kernel, self._new_kernels).locked():
            self.refuse_to_wait_for_itself(f"run a cell in the busy kernel {cell.kernel}")
        if kernel not in self._kernel_turns:
            async with self._new_kernels:
                self._kernel_turns.setdefault(kernel, asyncio.Lock())
        return self._kernel_turns[kernel]

    async def run_script(
        self,
        code: str | bytes,
        *,
        args: Sequence[PathLike] = (),
        stdin: Content | None = None,
        filename: PathLike | None = None,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
        binary: bool = False,
    ) -> Execution:
        """Does what `python file.py` does, apart from the kernel's variables.

        The script is saved as `filename`, or else in a temporary file. With `binary`, the callbacks get bytes.
        """
        request = messages.Script(
            arguments.source(code).decode("latin-1"),
            arguments.words("args", args),
            None if filename is None else arguments.path("filename", filename),
            arguments.env(env),
            self.timeout_or_default(timeout),
            stdin is not None,
        )
        return await (await self.launch(request, Io.checked(on_stdout, on_stderr, binary, stdin))).complete()

    def timeout_or_default(self, timeout: float | None) -> float:
        return self.policy.timeout if timeout is None else arguments.seconds("timeout", timeout)

    async def launch(self, request: messages.Runnable, io: Io, refusal: Denial | None = None) -> Run:
        """`refusal` is for a caller that knows already why it must not run."""
        stdin = io.stdin if isinstance(io.stdin, memoryview) else None
        if self.functions and not self.functions.workers.is_served:
            self.functions.caller = runtime.detached_caller()
        follow = None
        if self.policy.layered_mounts and await self.gate() and self.copies:
            follow = await self.copies.follow()
        permit = await self.admit(Action(requests=[request], stdin=stdin, violation=refusal))
        run = Run(self.guest, self.policy, request, io, permit)
        if self.habit and isinstance(request, messages.Cell | messages.Script) and not run.is_for_jupyter:
            code = request.code if isinstance(request, messages.Cell) else request.source
            self._imported = self.habit.note(self._imported, code, request.env)
        if follow:
            follow(run)
        return run

    async def _end_kernel(self, verb: str, request: messages.Restart | messages.Stop) -> None:
        which = f"kernel {request.kernel}" if request.kernel else "the kernel"
        await self._control(Action(code=f"{verb} {which}", requests=[request]))
        (await self.gate()).forget_aliases(request.kernel)

    async def _control(self, action: Action) -> None:
        async with await self.admit(action) as permit:
            await permit.open(*action.requests).reply(messages.Done)


async def why_not_exact() -> str | None:
    """None if this host can make exact snapshots. It is tried once, and a success is remembered on disk."""
    if (pid := os.getpid()) not in _trials:
        _trials[pid] = runtime.current().spawn(_try_exact())
    return await asyncio.shield(_trials[pid])


async def _try_exact() -> str | None:
    if platform.machine() != "x86_64" or platform.system() != "Linux":
        return "they need Linux on x86-64"
    passed = os.path.join(home.cache_folder(), f"exact-{await runtime.in_thread(carrying.build)}")
    if os.path.exists(passed):
        return None
    policy, backend, purpose = Policy(timeout=10), backends.without_spares("native"), "a trial of exact snapshots"
    try:
        async with Session.apart(policy, backend, purpose) as first:
            await first.run_code(_BEFORE_THE_TRIAL)
            state = await first.carrier.take(await first.carrier.survey(), messages.PackFiles(), exact=True)
        async with Session.apart(policy, backend, purpose, Origin(state, "trial", "", {})) as second:
            if (run := await second.run_code(_AFTER_THE_TRIAL)).stdout != "0 text 300000 True":
                return f"a restored process went wrong ({run.outcome})"
    except StockadeError as error:
        return str(error)
    with contextlib.suppress(OSError):
        os.makedirs(home.cache_folder(), mode=0o700, exist_ok=True)
        os.close(os.open(passed, os.O_CREAT, 0o600))
    return None
