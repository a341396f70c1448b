"""A sandbox client for the OpenAI Agents SDK."""

# ruff: noqa: E402
import asyncio
import contextlib
import functools
import io
import itertools
import os
import posixpath
import tempfile
import uuid
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, cast

from stockade.errors import InvalidArgument, SandboxClosed, StockadeError, require_extra

require_extra("agents", "openai-agents")

from agents.sandbox import errors
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import BaseSandboxSession, SandboxSession, SandboxSessionState, pty_types
from agents.sandbox.session.sandbox_client import BaseSandboxClient
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User

from stockade.agents import programs, replies
from stockade.policy import Policy
from stockade.policy.values import format_size
from stockade.results import Execution
from stockade.sandbox import arguments
from stockade.sandbox.facades import AsyncPort, AsyncProcess, AsyncSandbox, placed
from stockade.sandbox.record import SandboxStatus

_DEFAULT_ROOT = "/workspace"
_ARCHIVE_TIMEOUT = 600
_ARCHIVE_IN_MEMORY = 16 << 20


class StockadeSessionState(SandboxSessionState):
    """It holds no policy, so a stored state cannot widen one."""

    type: Literal["stockade"] = "stockade"
    version: Literal[1] = 1
    root: str  # as the manifest gave it, since programs may find it at another path in each sandbox


class SandboxClient(BaseSandboxClient[None]):
    """Gives each session a sandbox of its own, which ends with the session."""

    backend_id = "stockade"
    supports_default_options = True

    def __init__(
        self, policy: Policy | str | os.PathLike[str] | None = None, *, exposed_ports: Sequence[int] = (), **keys: Any
    ) -> None:
        """Takes the arguments of `Sandbox`. `exposed_ports` are those that resolve_exposed_port() may open."""
        self._make = functools.partial(AsyncSandbox, policy, **keys)
        self._exposed_ports = tuple(exposed_ports)
        self._boxes: weakref.WeakValueDictionary[uuid.UUID, AsyncSandbox] = weakref.WeakValueDictionary()

    def sandbox_of(self, session: BaseSandboxSession) -> AsyncSandbox:
        """For what the SDK has no verb for, such as `changes()`."""
        if (box := self._boxes.get(session.state.session_id)) is None:
            raise InvalidArgument("This client has no sandbox for that session. Ask the client that made it.")
        return box

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        if options is not None:
            arguments.refuse("options", "left out: give the policy to SandboxClient", options)
        manifest, session_id = manifest or Manifest(), uuid.uuid4()
        stored = resolve_snapshot(snapshot, str(session_id))
        state = StockadeSessionState(session_id=session_id, manifest=manifest, snapshot=stored, root=manifest.root)
        return await self.resume(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Goes on in the session's sandbox if that still runs, and else in a new one, from the session's snapshot."""
        if not isinstance(state, StockadeSessionState):
            arguments.refuse("state", "that of a session of Stockade's", type(state))
        state.assert_path_grants_rebound()
        _check(state.manifest)
        state.exposed_ports = self._exposed_ports
        return self._wrap_session(_StockadeSession(state, functools.partial(self._box_for, state.session_id)))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        if box := self._boxes.pop(session.state.session_id, None):
            await box.close()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, StockadeSessionState)

    def _box_for(self, session_id: uuid.UUID) -> AsyncSandbox:
        box = self._boxes.get(session_id)
        if box is None or box.status == SandboxStatus.CLOSED:
            box = self._boxes[session_id] = self._make()
        return box


class _StockadeSession(BaseSandboxSession):
    state: StockadeSessionState

    def __init__(self, state: StockadeSessionState, find_box: Callable[[], AsyncSandbox]) -> None:
        self.state, self._find_box = state, find_box
        self._box = find_box()
        self._is_started = False
        self._env: dict[str, str] = {}
        self._ports: dict[int, AsyncPort] = {}
        self._processes: dict[int, AsyncProcess] = {}
        self._terminals: weakref.WeakSet[AsyncProcess] = weakref.WeakSet()
        self._numbers = itertools.count(pty_types.PTY_PROCESS_ID_MIN)

    # Its life.

    async def _ensure_backend_started(self) -> None:
        box = self._box = self._find_box()
        self._set_start_state_preserved(box.status != SandboxStatus.CREATED)
        root = await placed(box, self._root)
        if not await box.files.exists(root):
            await self._run_or_raise(["mkdir", "-p", "--", root])
        self.state.manifest = self.state.manifest.model_copy(update={"root": root})
        self._env = await self.state.manifest.environment.resolve()
        self._ports.clear()

    async def _after_start(self) -> None:
        self._is_started = True

    async def _after_start_failed(self) -> None:
        if not self._workspace_state_preserved_on_start():
            await self._box.close()

    async def _shutdown_backend(self) -> None:
        await self._box.close()

    async def running(self) -> bool:
        return self._is_started and self._box.status != SandboxStatus.CLOSED

    @property
    def _root(self) -> str:
        return self._box.policy.workdir if self.state.root == _DEFAULT_ROOT else self.state.root

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        if port not in self._ports:
            self._ports[port] = await self._box.expose(port)
        return ExposedPortEndpoint(host="127.0.0.1", port=self._ports[port].port)

    # Commands.

    def _prepare_exec_command(
        self, *command: str | Path, shell: bool | list[str], user: str | User | None
    ) -> list[str]:
        _check_user(user)
        return list(super()._prepare_exec_command(*command, shell=shell, user=None))

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        policy, exact = self._box.policy, bytearray()  # the SDK reads binary files through stdout
        seconds = min(timeout or policy.timeout, policy.timeout)

        def keep(data: bytes) -> None:
            exact.extend(data[: policy.max_output - len(exact)])

        words = list(map(str, command))
        ran = await programs.run(
            self._box, words, cwd=self._root, env=self._env, timeout=seconds, on_stdout=keep, binary=True
        )
        if ran.timed_out:
            raise errors.ExecTimeoutError(command=command, timeout_s=seconds)
        stdout = ran.stdout.encode() if ran.truncated else bytes(exact)
        return ExecResult(stdout=stdout, stderr=ran.stderr.encode(), exit_code=ran.exit_code)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        words = self._prepare_exec_command(*command, shell=shell, user=user)
        try:
            self._make_room()
            process = await self._box.commands.start(
                words, cwd=self._root, env=self._env, terminal=tty, timeout=timeout
            )
        except replies.MISTAKES as error:
            return _update(None, replies.of_error(error).text, replies.REFUSED, max_output_tokens)
        self._processes[number := next(self._numbers)] = process
        if tty:
            self._terminals.add(process)
        else:
            await process.close_stdin()
        wait = pty_types.clamp_pty_yield_time_ms(int((10 if yield_time_s is None else yield_time_s) * 1000))
        return await self._progress(number, wait, max_output_tokens)

    async def pty_write_stdin(
        self, *, session_id: int, chars: str, yield_time_s: float | None = None, max_output_tokens: int | None = None
    ) -> pty_types.PtyExecUpdate:
        process = self._resolve_pty_session_entry(pty_processes=self._processes, session_id=session_id)
        if chars and process.running:
            if process not in self._terminals:
                raise RuntimeError("stdin is not available for this process")  # the SDK matches these words
            try:
                async with asyncio.timeout(self._box.policy.timeout):
                    await process.write(chars)
            except replies.MISTAKES as error:
                return _update(session_id, replies.of_error(error).text, None, max_output_tokens)
            except TimeoutError:
                return _update(session_id, "[error] The process is not reading its input.", None, max_output_tokens)
        wait = int((yield_time_s or 0) * 1000)
        wait = pty_types.resolve_pty_write_yield_time_ms(yield_time_ms=wait, input_empty=not chars)
        return await self._progress(session_id, wait, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        while self._processes:
            with contextlib.suppress(SandboxClosed):
                await self._processes.popitem()[1].kill()

    def _make_room(self) -> None:
        if len(self._processes) >= pty_types.PTY_PROCESSES_MAX:
            self._processes = {number: each for number, each in self._processes.items() if each.running}
        if len(self._processes) >= pty_types.PTY_PROCESSES_MAX:
            raise InvalidArgument(f"{len(self._processes)} commands are still running. End one first.")

    async def _progress(self, number: int, milliseconds: int, most_tokens: int | None) -> pty_types.PtyExecUpdate:
        process = self._processes[number]
        ended: Execution | None = None
        with contextlib.suppress(TimeoutError):
            ended = await process.wait(milliseconds / 1000)
        output = await process.read(0) + await process.read(0, stderr=True)
        if ended is None:
            return _update(number, output, None, most_tokens)
        self._processes.pop(number, None)
        return _update(None, output + programs.notes(ended, output), replies.exit_code(ended), most_tokens)

    async def _run_or_raise(self, command: list[str], worst_exit_code: int = 0, **options: Any) -> None:
        ran = await programs.run(self._box, command, timeout=_ARCHIVE_TIMEOUT, **options)
        if ran.exit_code > worst_exit_code:
            result = ExecResult(stdout=b"", stderr=ran.stderr.encode(), exit_code=ran.exit_code)
            raise errors.ExecNonZeroError(result, command=command)

    # Files.

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        _check_user(user)
        place = self.normalize_path(path)
        try:
            return io.BytesIO(await self._box.files.read(place.as_posix()))
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except replies.MISTAKES as error:
            raise errors.WorkspaceArchiveReadError(path=path, context={"reason": str(error)}, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        _check_user(user)
        place = self.normalize_path(path, for_write=True)
        content = cast(IO[bytes], coerce_write_payload(path=place, data=data).stream)
        try:
            await self._box.files.write(place.as_posix(), content)
        except replies.MISTAKES as error:
            raise errors.WorkspaceArchiveWriteError(path=path, message=str(error), cause=error) from error

    # Snapshots are the SDK's own: a tar of the workspace. Only the sandbox packs or unpacks one.

    async def persist_workspace(self) -> io.IOBase:
        archive = tempfile.SpooledTemporaryFile(_ARCHIVE_IN_MEMORY)  # noqa: SIM115
        most = 2 * self._box.policy.disk + _ARCHIVE_IN_MEMORY  # with room for the headers

        def keep(data: bytes) -> None:
            if archive.tell() + len(data) > most:
                raise StockadeError(f"The workspace's archive is over {format_size(most)}. Raise the policy's `disk`.")
            archive.write(data)

        # tar exits with 1 if a file changed while it was read.
        command = ["tar", "--create", "--file=-", *self._exclusions(), "."]
        await self._run_or_raise(command, 1, cwd=self._root, on_stdout=keep, binary=True)
        archive.seek(0)
        return cast(io.IOBase, archive)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        command = ["tar", "--extract", "--file=-", "--no-overwrite-dir", "--preserve-permissions", *self._exclusions()]
        await self._run_or_raise(command, cwd=self._root, stdin=data)

    def _exclusions(self) -> list[str]:
        """What the manifest calls ephemeral, and the user's own folders."""
        root, skipped = PurePosixPath(self._root), {each.as_posix() for each in self._persist_workspace_skip_relpaths()}
        for mount in self._box.policy.all_mounts:
            if root.is_relative_to(mount.guest):
                return ["--anchored", "--exclude=./*"]
            if PurePosixPath(mount.guest).is_relative_to(root):
                skipped.add(posixpath.relpath(mount.guest, root))
        return ["--anchored", "--no-wildcards", *(f"--exclude=./{each}" for each in sorted(skipped))]

    async def _clear_workspace_root_on_resume(self) -> None:
        """A new sandbox holds nothing but the user's own folders, which the SDK would empty."""

    async def _can_skip_snapshot_restore_on_resume(self, *, is_running: bool) -> bool:
        """A sandbox that still runs is never behind its snapshot."""
        return True

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False


def _update(number: int | None, output: str, exit_code: int | None, most_tokens: int | None) -> pty_types.PtyExecUpdate:
    text, tokens = pty_types.truncate_text_by_tokens(replies.encodable(output), most_tokens)
    return pty_types.PtyExecUpdate(number, text.encode(), exit_code, tokens)


def _check_user(user: str | User | None) -> None:
    if user:
        arguments.refuse("user", "left out, since a sandbox has only one", user)


def _check(manifest: Manifest) -> None:
    if manifest.users or manifest.groups:
        raise InvalidArgument("A sandbox has only one user. Leave out `run_as`, and the manifest's users and groups.")
    if manifest.mount_targets() or any(grant.host_path for grant in manifest.extra_path_grants):
        raise InvalidArgument("A manifest cannot mount anything in a sandbox. Pass mounts=[...] to SandboxClient.")
