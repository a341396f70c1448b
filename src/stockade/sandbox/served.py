"""The sandbox as the server uses it, with the verbs that the E2B API needs. Like all others, each passes the gate."""

import asyncio
import errno
import functools
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

from stockade import runtime
from stockade.errors import SandboxClosed, file_error
from stockade.gate.actions import Action
from stockade.gate.approval import Decision
from stockade.gate.audit.store import new_id
from stockade.gate.audit.trail import Trail
from stockade.gate.network import Spent
from stockade.protocol import messages, wire
from stockade.protocol.channel import Stream
from stockade.protocol.messages import Change, Entry
from stockade.results import Denial, Execution, Usage
from stockade.sandbox import arguments
from stockade.sandbox import snapshot as snapshots
from stockade.sandbox.arguments import Callback
from stockade.sandbox.commands import Background, Command, command_request
from stockade.sandbox.facades import AsyncFiles, AsyncSandbox, Facade, awaitable, giving_async_process
from stockade.sandbox.files import Files
from stockade.sandbox.ports import Forwarded
from stockade.sandbox.run import Io
from stockade.sandbox.session import Session

_NO_LIMIT = 1 << 62
# All output is passed on, and one client may run many commands, so only what the audit log takes is kept.
_KEPT_OUTPUT = 64 << 10
_LONGEST_INPUT_LINE = 256 << 10
_MOST_CHANGES_AT_ONCE = 1 << 20  # bytes
_WATCH_TIMEOUT = 30


@dataclass(frozen=True, kw_only=True)
class ServedCell:
    code: str
    folder: str  # where its context starts
    env: Mapping[str, str] | None
    on_start: Callable[[], object]  # once the gate has admitted it
    on_stdout: Callback
    on_stderr: Callback
    on_result: Callback


async def _run_cell(
    session: Session, cell: ServedCell, language: str, kernel: int, refusal: Denial | None
) -> Execution:
    request = session.cell_request(cell.code, language, kernel, cell.env, None, cell.folder)
    io = Io(cell.on_stdout, cell.on_stderr, on_result=cell.on_result, most_kept=_KEPT_OUTPUT)
    async with await session.turn_of(request):
        run = await session.launch(request, io, refusal)
        # Not awaited: once launched, only complete() may take a cancellation.
        announce = functools.partial(runtime.detached_caller().invoke, cell.on_start)
        if run.is_for_jupyter:  # so that a missing kernel is still a refusal
            run.on_started = announce
        else:
            announce()
        execution = await run.complete()
    # All of the text has been passed on, so only results can be missing.
    if execution.truncated and run.stdout.size + run.stderr.size > session.policy.max_output:
        return replace(execution, truncated=False)
    return execution


async def _start_command(
    session: Session,
    cmd: Command,
    on_stdout: Callback,
    on_stderr: Callback,
    *,
    cwd: str,
    env: Mapping[str, str],
    timeout: float,
    has_stdin: bool,
    terminal: tuple[int, int] | None,
    refusal: Denial | None,
) -> Background:
    """The callbacks get bytes."""
    size = terminal and arguments.terminal_size("the terminal's size", terminal)
    request = command_request(cmd, cwd, env, session.timeout_or_default(timeout), has_stdin or bool(size), size)
    run = await session.launch(request, Io(on_stdout, on_stderr, binary=True, most_kept=_KEPT_OUTPUT), refusal)
    return await Background(session, run, bool(size), _LONGEST_INPUT_LINE).started()


async def record_apart(
    subject: str, trail_id: str | None, what: str, by: str, ends: SandboxClosed | None = None
) -> None:
    """For what is done to a sandbox that need not be running, or to a key's volume, snapshot or secret."""
    trail = Trail(subject, {})
    trail.id = trail_id or trail.id

    async def record() -> None:
        await trail.record("control", new_id(), {"code": what, "decision": {"allow": True}}, by)
        if ends:
            await trail.record("closed", trail.id, {"reason": ends.reason, "detail": ends.detail})

    await runtime.run_awaiting(record())


async def _glance_at_usage(session: Session) -> Usage | None:
    """None while it is paused. It does not put off `idle_pause` or `idle_timeout`."""
    return Usage(*await gate.usage()) if (gate := session.gate_as_it_is) else None


@dataclass
class Standing:
    """What a sandbox takes from one run to the next."""

    trail_id: str | None = None
    grants: dict[str, Decision] = field(default_factory=dict)
    spent: Spent = field(default_factory=Spent)


class _Changes:
    """The host's end of a watch. The guest holds back what has not been fetched."""

    def __init__(self, stream: Stream, path: str) -> None:
        self._stream = stream
        self._path = path
        self._marks = self._received = 0
        self._turn = asyncio.Lock()

    async def wait(self) -> list[Change]:
        """The next changes, once there are some."""
        return [change for change in await self._batch() if change.kind != "mark"]

    async def so_far(self) -> list[Change]:
        """The changes up to this moment. Where there are very many, the rest come with the next call."""
        found: list[Change] = []
        async with self._turn:
            self._marks += 1
            mark = Change("mark", str(self._marks))
            self._stream.control(messages.Mark(mark.name))
            try:
                async with asyncio.timeout(_WATCH_TIMEOUT):
                    batch: list[Change] = []
                    enough = self._received + _MOST_CHANGES_AT_ONCE
                    while self._received < enough and mark not in batch:
                        found += (batch := await self._batch())
            except TimeoutError:
                raise file_error(errno.ETIMEDOUT, "The sandbox did not report its changes", self._path) from None
        return [change for change in found if change.kind != "mark"]

    async def stop(self) -> None:
        self._stream.cancel()

    async def _batch(self) -> list[Change]:
        if received := await self._stream.receive():
            self._received += wire.cost(received[1])
            return self._stream.parse(received[1], list[Change])
        await self._stream.reply(messages.Done, self._path)
        raise file_error(errno.ENOENT, "The watch has ended", self._path)


class FolderWatch(Facade[_Changes]):
    wait = awaitable(_Changes.wait)
    so_far = awaitable(_Changes.so_far)
    stop = awaitable(_Changes.stop)


async def _stat_in_detail(files: Files, path: str) -> Entry:
    return await files.entry(messages.Stat(arguments.path("path", path), detailed=True))


async def _list_in_detail(files: Files, path: str, depth: int) -> list[Entry]:
    return await files.entries(messages.List(arguments.path("path", path), depth, detailed=True))


async def _make_folder(files: Files, path: str) -> Entry | None:
    """Gives None for a folder that is there already."""
    request = messages.Mkdir(arguments.path("path", path))
    if await (await files.session.gate()).is_folder(path):
        await _stat_in_detail(files, path)  # so that the log has the call
        return None
    async with files.admitted(Action.on_file(request, reads_under=path)) as remote:
        await remote.change(request)
        return await remote.stat(messages.Stat(path, detailed=True))


async def _read_into(files: Files, path: str, consume: Callable[[bytes], Awaitable[object]]) -> None:
    """The guest sends no faster than `consume` takes, so the file may be of any size."""
    request = messages.Read(arguments.path("path", path), _NO_LIMIT)
    async with files.admitted(Action.on_file(request)) as remote:
        size = await remote.read(request, lambda piece: runtime.call_back(functools.partial(consume, piece)))
        remote.permit.result = {"size": size}


async def _write_from(
    files: Files, path: str, pull: Callable[[], Awaitable[bytes]], attributes: Mapping[str, str]
) -> None:
    request = messages.Write(arguments.path("path", path), attributes=attributes)
    async with files.admitted(Action.on_file(request)) as remote:
        remote.permit.result = {"size": await remote.write_pieces(request, lambda: runtime.call_back(pull))}


async def _watch(files: Files, path: str, *, recursive: bool, with_entries: bool) -> tuple[FolderWatch, list[Change]]:
    """Returns once the watch is in place, with anything that has changed since."""
    request = messages.Watch(arguments.path("path", path), recursive, with_entries)
    async with files.admitted(Action.on_file(request)) as remote:
        changes = _Changes(remote.permit.open(request, may_idle=True), path)
        try:
            return FolderWatch(changes, owner=None), await changes.so_far()
        except BaseException:
            await changes.stop()
            raise


class ServedFiles(AsyncFiles):
    stat_in_detail = awaitable(_stat_in_detail)
    list_in_detail = awaitable(_list_in_detail)
    make_folder = awaitable(_make_folder)
    read_into = awaitable(_read_into)
    write_from = awaitable(_write_from)
    watch = awaitable(_watch)


class ServedSandbox(AsyncSandbox):
    _is_served = True

    run_cell = awaitable(_run_cell)
    start_command = giving_async_process(awaitable(_start_command))
    glance_at_usage = awaitable(_glance_at_usage)
    snapshot_files = awaitable(snapshots.take_files)
    change_network = awaitable(Session.change_network)
    end = awaitable(Session.end)

    def _after_init(self) -> None:
        self._forwarded = Forwarded(self._core)

    def carry_on(self, standing: Standing, started_at: datetime) -> None:
        """Before it starts. `max_lifetime` counts from `started_at`."""
        record = self._core.record
        record.grants, record.spent, record.started_at = standing.grants, standing.spent, started_at

    async def connect(self, port: int) -> socket.socket | None:
        return await runtime.run_awaiting(self._forwarded.connect(port))

    @property
    def forwarded_ports(self) -> list[int]:
        return sorted(self._forwarded.ports)

    @property
    def standing(self) -> Standing:
        record = self._core.record
        return Standing(record.trail_id, record.grants, record.spent)

    @property
    def files(self) -> ServedFiles:
        return ServedFiles(Files(self._core), self)

    @property
    def ending(self) -> SandboxClosed | None:
        return self._core.closed
