"""A code executor for AutoGen."""

# ruff: noqa: E402
import asyncio
import contextlib
from dataclasses import dataclass, field

from stockade.errors import require_extra

require_extra("autogen_core", "autogen")

from autogen_core import CancellationToken
from autogen_core.code_executor import CodeBlock, CodeExecutor, CodeResult

from stockade.agents import replies
from stockade.agents.replies import Figure, Reply
from stockade.agents.toolbox import Toolbox
from stockade.policy import values
from stockade.sandbox.facades import AsyncSandbox, Sandbox, as_async

_PYTHON = ("python", "python3", "py", "ipython")
_SHELL = ("sh", "bash", "shell")
_CANCELLED = 125


@dataclass
class SandboxCodeResult(CodeResult):
    figures: list[Figure] = field(default_factory=list)  # AutoGen gives a model only `output`


class SandboxCodeExecutor(CodeExecutor):
    """Runs Python blocks as cells, whose variables last, and shell blocks with bash."""

    def __init__(self, sandbox: Sandbox | AsyncSandbox | None = None) -> None:
        """A sandbox that you give stays yours to close. Without one, it has its own, from start() until stop()."""
        self._owns_sandbox = sandbox is None
        self._use(AsyncSandbox() if sandbox is None else sandbox)

    @property
    def sandbox(self) -> Sandbox | AsyncSandbox:
        return self._toolbox.sandbox

    @property
    def description(self) -> str:
        """What Python blocks may do under the policy, for a system message."""
        return self._toolbox.definitions[0].description

    async def start(self) -> None:
        await as_async(self.sandbox).start()

    async def stop(self) -> None:
        if self._owns_sandbox:
            used = self.sandbox
            self._use(AsyncSandbox())
            await as_async(used).close()

    async def restart(self) -> None:
        await as_async(self.sandbox).restart()

    async def execute_code_blocks(
        self, code_blocks: list[CodeBlock], cancellation_token: CancellationToken
    ) -> SandboxCodeResult:
        """Stops at the first block that fails. Once the token is cancelled, it returns when the code has stopped."""
        done: list[Reply] = []
        exit_code = 0
        for block in code_blocks:
            reply = await self._unless_cancelled(block, cancellation_token)
            if reply is None:
                reply, exit_code = Reply("[cancelled] The code was stopped before its end."), _CANCELLED
            else:
                exit_code = replies.exit_code(reply.execution) if reply.execution else replies.REFUSED
            done.append(reply)
            if exit_code:
                break
        figures = [figure for reply in done for figure in reply.figures]
        return SandboxCodeResult(exit_code, "\n".join(reply.text for reply in done), figures)

    def _use(self, sandbox: Sandbox | AsyncSandbox) -> None:
        self._toolbox = Toolbox(sandbox, ["run_code", "run_command"], figures=False)

    async def _unless_cancelled(self, block: CodeBlock, token: CancellationToken) -> Reply | None:
        if token.is_cancelled():
            return None
        loop, running = asyncio.get_running_loop(), [asyncio.create_task(self._execute(block))]

        def cancel() -> None:  # from any thread, and perhaps long after this call
            for task in running.copy():
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(task.cancel)

        token.add_callback(cancel)
        try:
            return await running[0]
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            return None
        finally:
            running.clear()  # a token never drops its callbacks

    async def _execute(self, block: CodeBlock) -> Reply:
        language = block.language.strip().lower()
        if language in _PYTHON:
            return await self._toolbox.acall("run_code", {"code": block.code})
        if language in _SHELL:
            return await self._toolbox.acall("run_command", {"command": block.code})
        return Reply(f"[error] Cannot run a {values.shown(language)} block. Use python or sh.", is_error=True)
