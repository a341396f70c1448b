"""A sandbox provider for Inspect, which finds it by an entry point: `Task(sandbox="stockade")`."""

# ruff: noqa: E402
import contextlib
import errno
from collections.abc import Iterator
from typing import Any, Literal, overload

from stockade.errors import FileError, SandboxClosed, file_error, require_extra

require_extra("inspect_ai", "inspect-ai")

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from stockade.agents import programs
from stockade.policy.values import format_size
from stockade.sandbox.facades import AsyncSandbox, Sandbox, as_async, placed

_USER = "user"


class StockadeEnvironment(SandboxEnvironment):
    """One sandbox for each sample. Its config is a profile's name or a policy file."""

    def __init__(self, sandbox: Sandbox | AsyncSandbox) -> None:
        super().__init__()
        self.sandbox = as_async(sandbox)

    @classmethod
    def config_files(cls) -> list[str]:
        return ["stockade.toml"]

    @classmethod
    async def sample_init(cls, task_name: str, config: Any, metadata: dict[str, str]) -> dict[str, SandboxEnvironment]:
        return {"default": cls(await AsyncSandbox(config, metadata={"task": task_name}).__aenter__())}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Any, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        with anyio.CancelScope(shield=True):
            for each in environments.values():
                await each.as_type(cls).sandbox.close()

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """The task's author chooses `timeout`, so it may be longer than the policy's."""
        box = self.sandbox
        with _translated(user):
            # Inspect writes a sample's setup script to /tmp, and then names it in a command.
            words = [await placed(box, word) if word.startswith("/") else word for word in cmd]
            ran = await programs.run(box, words, stdin=input, cwd=cwd or None, env=env, timeout=timeout)
        if ran.timed_out:
            message = f"The command was stopped at its time limit of {timeout or box.policy.timeout:g} s."
            raise SandboxTimeoutError(message, ran.stdout + ran.stderr, reason="command")
        if ran.truncated:
            raise OutputLimitExceededError(format_size(box.policy.max_output), ran.stdout + ran.stderr)
        if max(len(ran.stdout.encode()), len(ran.stderr.encode())) > SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, None)
        if words and (ran.exit_code, ran.stderr) == (126, f"{words[0]}: Permission denied\n"):
            raise file_error(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(ran.exit_code == 0, ran.exit_code, ran.stdout, ran.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _translated(user, file):
            await self.sandbox.files.write(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        try:
            with _translated(user, file):
                data = await self.sandbox.files.read(file, max_size=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
        except FileError as error:
            if error.errno != errno.EFBIG:
                raise
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
        return data.decode() if text else data


sandboxenv(name="stockade")(StockadeEnvironment)


@contextlib.contextmanager
def _translated(user: str | None, path: str = "") -> Iterator[None]:
    if user not in (None, _USER):
        raise SandboxUserUnsupportedError(f"A sandbox has one user, {_USER!r}, and no root. Leave out user={user!r}.")
    try:
        with programs.refusals_as_permission_errors(path):
            yield
    except SandboxClosed as error:
        raise SandboxUnavailableError(str(error)) from error
