"""The backend's methods, each in a blocking and an async form."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from deepagents.backends import protocol
from deepagents.backends.protocol import SandboxBackendProtocol

from stockade.agents import descriptions as say
from stockade.agents.deepagents import operations
from stockade.agents.toolbox import AnySandbox
from stockade.runtime import run_awaiting, run_blocking
from stockade.sandbox.facades import as_async

T = TypeVar("T")


class SandboxBackend(SandboxBackendProtocol):
    """Gives a deep agent's `execute` and file tools a sandbox, which stays yours to close."""

    def __init__(self, sandbox: AnySandbox) -> None:
        self._box = as_async(sandbox)
        self.sandbox = sandbox
        self._changing = asyncio.Lock()

    @property
    def id(self) -> str:
        return self.sandbox.sandbox_id

    @property
    def description(self) -> str:
        """The policy, for a system prompt: deepagents writes its tools' descriptions itself."""
        rules = (say.folders, say.commands, say.limits, say.network, say.review)
        return " ".join(filter(None, ["Work in /workspace.", *(rule(self.sandbox.policy) for rule in rules)]))

    def execute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        return run_blocking(operations.execute(self._box, command, timeout))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        return await run_awaiting(operations.execute(self._box, command, timeout))

    def ls(self, path: str) -> protocol.LsResult:
        return run_blocking(operations.ls(self._box, path))

    async def als(self, path: str) -> protocol.LsResult:
        return await run_awaiting(operations.ls(self._box, path))

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> protocol.ReadResult:
        return run_blocking(operations.read(self._box, file_path, offset, limit))

    async def aread(self, file_path: str, offset: int = 0, limit: int = 2000) -> protocol.ReadResult:
        return await run_awaiting(operations.read(self._box, file_path, offset, limit))

    def write(self, file_path: str, content: str) -> protocol.WriteResult:
        return run_blocking(self._in_turn(operations.write, file_path, content))

    async def awrite(self, file_path: str, content: str) -> protocol.WriteResult:
        return await run_awaiting(self._in_turn(operations.write, file_path, content))

    def edit(self, file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> protocol.EditResult:
        return run_blocking(self._in_turn(operations.edit, file_path, old_string, new_string, replace_all))

    async def aedit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> protocol.EditResult:
        return await run_awaiting(self._in_turn(operations.edit, file_path, old_string, new_string, replace_all))

    def glob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        return run_blocking(operations.glob(self._box, pattern, path))

    async def aglob(self, pattern: str, path: str | None = None) -> protocol.GlobResult:
        return await run_awaiting(operations.glob(self._box, pattern, path))

    def grep(self, pattern: str, path: str | None = None, glob: str | None = None) -> protocol.GrepResult:
        return run_blocking(operations.grep(self._box, pattern, path, glob))

    async def agrep(self, pattern: str, path: str | None = None, glob: str | None = None) -> protocol.GrepResult:
        return await run_awaiting(operations.grep(self._box, pattern, path, glob))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[protocol.FileUploadResponse]:
        return run_blocking(operations.upload_files(self._box, files))

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[protocol.FileUploadResponse]:
        return await run_awaiting(operations.upload_files(self._box, files))

    def download_files(self, paths: list[str]) -> list[protocol.FileDownloadResponse]:
        return run_blocking(operations.download_files(self._box, paths))

    async def adownload_files(self, paths: list[str]) -> list[protocol.FileDownloadResponse]:
        return await run_awaiting(operations.download_files(self._box, paths))

    async def _in_turn(self, change: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """A turn's calls run side by side, and each of these reads before it writes: one would undo another."""
        async with self._changing:
            return await change(self._box, *arguments)
