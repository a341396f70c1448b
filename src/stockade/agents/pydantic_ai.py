"""A workspace for Pydantic AI."""

# ruff: noqa: E402
import contextlib
import errno
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stockade.errors import FileError, InvalidArgument, SandboxClosed, file_error, require_extra

require_extra("pydantic_ai", "pydantic-ai")

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    Workspace,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from stockade.agents import programs
from stockade.policy.values import format_size
from stockade.results import FileInfo
from stockade.sandbox import arguments
from stockade.sandbox.facades import AsyncSandbox, Sandbox, as_async, placed

_PROVIDER = "stockade"


class SandboxWorkspaceBackend:
    """Gives `ctx.workspace` a sandbox, which stays yours to close."""

    def __init__(self, sandbox: Sandbox | AsyncSandbox) -> None:
        self._box = as_async(sandbox)
        self.sandbox = sandbox

    @property
    def ref(self) -> WorkspaceRef | None:
        return WorkspaceRef(provider=_PROVIDER, id=self._box.sandbox_id) if self._box.info().started_at else None

    async def working_dir(self) -> str:
        with _translated():
            return await placed(self._box, self._box.policy.workdir)

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd=None, shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            arguments.refuse("command", "a string with shell=True, or a list without it", command)
        policy = self._box.policy
        # A model may have chosen this, so it can only shorten the policy's.
        seconds = policy.timeout if timeout is None else min(arguments.seconds("timeout", timeout), policy.timeout)
        with _translated():
            ran = await programs.run(self._box, command, cwd=cwd, env=env, timeout=seconds)
        if ran.timed_out:
            message = f"The command was stopped at its time limit of {seconds:g} s."
            raise WorkspaceTimeoutError(message, stdout=ran.stdout, stderr=ran.stderr)
        if ran.truncated:
            message = f"The command printed more than {format_size(policy.max_output)}. Send its output to a file."
            raise WorkspaceOutputLimitError(message, limit=policy.max_output, stdout=ran.stdout, stderr=ran.stderr)
        return CommandResult(exit_code=ran.exit_code, stdout=ran.stdout, stderr=ran.stderr)

    async def read_bytes(self, path: str) -> bytes:
        with _translated(path):
            return await self._box.files.read(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        with _translated(path):
            await self._box.files.write(path, data)

    async def stat(self, path: str) -> FileEntry:
        with _translated(path):
            return _entry(await self._box.files.stat(path))

    async def exists(self, path: str) -> bool:
        with _translated(path):
            return await self._box.files.exists(path)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        with _translated(path):
            return [_entry(await self._followed(each)) for each in await self._box.files.list(path)]

    async def make_dir(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if (await self.stat(path)).is_dir:
                return
            raise file_error(errno.EEXIST, "File exists", path)
        made = await self.run(["mkdir", "-p", "--", await placed(self._box, path)])
        if made.exit_code:
            raise file_error(errno.ENOSPC if "No space" in made.stderr else errno.EACCES, made.stderr.strip(), path)

    async def move(self, src: str, dst: str) -> None:
        with _translated(src):
            await self._box.files.move(src, dst)

    async def remove(self, path: str) -> None:
        workdir, path = await self.working_dir(), posixpath.normpath(path)
        if not f"{workdir}/".startswith(f"{path}/"):
            path = await placed(self._box, path)
        folder, name = posixpath.split(path)
        if name in workdir.split("/"):  # only then need links be resolved, which takes a shell
            real = posixpath.join(await Workspace(self).realpath(folder), name)
            if posixpath.commonpath([real, workdir]) == real:
                raise InvalidArgument(
                    f"{path} holds the working folder, so it cannot be removed. Remove what is in it."
                )
        with _translated(path):
            await self._box.files.remove(path)

    async def _followed(self, entry: FileInfo) -> FileInfo:
        with contextlib.suppress(FileError):  # the link leads nowhere
            return await self._box.files.stat(entry.path) if entry.kind == "link" else entry
        return entry


@dataclass
class SandboxWorkspace(AbstractCapability[Any]):
    """Gives an agent's runs a sandbox as their workspace, and tells the model its policy."""

    sandbox: Sandbox | AsyncSandbox

    def __post_init__(self) -> None:
        self._backend = SandboxWorkspaceBackend(self.sandbox)

    @classmethod
    def get_serialization_name(cls) -> None:
        """None, since no agent's spec can hold a sandbox."""

    def get_instructions(self) -> str:
        return f"Your workspace is a sandbox. {programs.describe(self.sandbox.policy)}"

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> SandboxWorkspaceBackend | None:
        """A ref in a message history leads to no sandbox but this one."""
        return self._backend if ref in (None, WorkspaceRef(provider=_PROVIDER, id=self.sandbox.sandbox_id)) else None


@contextlib.contextmanager
def _translated(path: str = "") -> Iterator[None]:
    try:
        with programs.refusals_as_permission_errors(path):
            yield
    except SandboxClosed as error:
        raise WorkspaceUnavailableError(str(error)) from error


def _entry(info: FileInfo) -> FileEntry:
    size = info.size if info.kind == "file" else None
    return FileEntry(name=info.name, path=info.path, is_dir=info.is_dir, size=size)
