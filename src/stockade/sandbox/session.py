"""One sandbox from start to end: its record, its gate, and the instance that runs now.

It lives on the runtime's thread, and the public classes only forward to it.
"""

import asyncio
import contextlib
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Protocol

from stockade import home, runtime
from stockade.analysis.notebook import repair_cell
from stockade.backends.base import Backend, Instance, Spec
from stockade.errors import (
    BackendUnavailable,
    CloseReason,
    FileError,
    InvalidArgument,
    PolicyError,
    SandboxClosed,
    StockadeError,
)
from stockade.gate.actions import Action
from stockade.gate.approval import Approver
from stockade.gate.audit.trail import ClientTrail, Trail
from stockade.gate.gate import Gate, Permit
from stockade.policy import Policy
from stockade.policy.mounts import check_mounts
from stockade.protocol import messages
from stockade.results import Denial, Execution, Usage
from stockade.sandbox import arguments
from stockade.sandbox.arguments import Callback, Content, PathLike
from stockade.sandbox.pool import Guest, Pool
from stockade.sandbox.record import Record, SandboxInfo, SandboxStatus
from stockade.sandbox.run import Io, Run

if TYPE_CHECKING:
    from stockade.sandbox.project.changes import Changes
    from stockade.sandbox.project.copies import Copies

TOOL_HISTORY = "mcp_metadata"  # our own key in `metadata`
MOST_EXPOSED_CONNECTIONS = 256  # at once, over all the ports of a sandbox

_logger = logging.getLogger("stockade")


class Extension(Protocol):
    """A part that a subclass of the public classes adds to its sandbox, as the desktop adds a display."""

    async def prepare(self, gate: Gate) -> None:
        """Runs once for each instance, before any other action."""

    def end(self) -> None:
        """The sandbox has ended."""


class Session:
    def __init__(
        self,
        record: Record,
        backend: Backend,
        env: dict[str, str],
        approver: Approver | None,
        extend: Callable[["Session"], Extension | None],
    ) -> None:
        self.record = record
        self._backend = backend
        self._env = env
        self._approver = approver
        self.dependants: list[Callable[[], Awaitable[None]]] = []  # closes what must not outlive the sandbox
        self.places_for_connections = asyncio.Semaphore(MOST_EXPOSED_CONNECTIONS)
        self._gate: Gate | None = None
        self._runtime = runtime.current()
        self._starting: asyncio.Task[None] | None = None
        self._waiting_for_start = 0
        self._guest: Guest | None = None
        self._closed_unstarted: SandboxClosed | None = None
        self._kernel_turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._expiry: runtime.Alarm | None = None
        self._preparing: asyncio.Task[None] | None = None
        self.copies: Copies | None = None  # of a project, and other copy-on-write folders
        self._keeps_changes = True  # unless close() ends it
        self._is_saved = False
        self.extension = extend(self)

    @property
    def policy(self) -> Policy:
        return self.record.policy

    @property
    def status(self) -> SandboxStatus:
        if self.closed:
            return SandboxStatus.CLOSED
        return SandboxStatus.RUNNING if self._guest else SandboxStatus.CREATED

    @property
    def closed(self) -> SandboxClosed | None:
        return self._closed_unstarted or (self._guest.channel.closed if self._guest else None)

    @property
    def instance(self) -> Instance:
        """The one that runs now. Ask for the gate first."""
        assert self._guest
        return self._guest.instance

    def info(self) -> SandboxInfo:
        return SandboxInfo(
            sandbox_id=self.record.sandbox_id,
            status=self.status,
            backend=self.record.backend,
            policy=self.policy,
            metadata=self.record.metadata,
            limits=dict(self._guest.instance.limits) if self._guest else {},
            started_at=self.record.started_at,
            expires_at=self.record.expires_at,
            close_reason=self.closed.reason if self.closed else None,
        )

    async def start(self) -> None:
        """Starts the sandbox, unless it has started. Any other call does so too."""
        await self.gate()

    async def close(self) -> None:
        """Destroys the sandbox and waits until all its processes are gone. Closing again does nothing.

        Changes to the project that were not applied go with it, unless the policy has `keep_changes`.
        """
        await self.end(self.policy.keep_changes)

    async def end(self, keep_changes: bool = True) -> None:
        if self._runtime.pid != os.getpid():
            return
        if self.copies and not self.closed:
            self._keeps_changes = keep_changes
            is_ready = self._preparing and self._preparing.done() and not self._preparing.cancelled()
            if keep_changes and is_ready and self._preparing and not self._preparing.exception():
                self._is_saved = await self.copies.save()
        if self._guest is None:
            self._closed_unstarted = self._closed_unstarted or SandboxClosed(CloseReason.CLOSED)
            await self._call_off_start()
        if self._guest:
            await self._guest.destroy()

    async def close_dependants(self) -> None:
        if self.dependants and self._runtime.pid == os.getpid():
            await asyncio.gather(*(close() for close in self.dependants))

    def abandon(self) -> None:
        """Closes a sandbox that was garbage-collected. Safe on any thread, at any moment."""
        if not self.closed:
            self._runtime.spawn_soon(self.end)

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
        self._expire_in(seconds)

    async def restart(self, kernel: int = 0) -> None:
        """Replaces the kernel with a new one, ending any cell that runs. Files and background commands stay."""
        await self._end_kernel("restart", messages.Restart(arguments.kernel(kernel)))

    async def stop_kernel(self, kernel: int) -> None:
        """Ends a kernel and what its cells started, to free their memory. Its next cell starts a new one."""
        await self._end_kernel("stop", messages.Stop(arguments.kernel(kernel)))

    async def usage(self) -> Usage:
        """The memory, processor time and disk in use, as the guest reports them."""
        return Usage(*await (await self.gate()).usage())

    async def changes(self, folder: PathLike | None = None) -> "Changes":
        """What it has done to the project so far, frozen. `folder` names another copy-on-write mount."""
        self.require_own_process()
        if not self.policy.layered_mounts:
            raise InvalidArgument("changes() needs a sandbox with a `project`, or with a copy-on-write mount.")
        if self.closed and self._guest:
            await asyncio.shield(self._guest.destroyed)
        else:
            await self.gate()
        assert self.copies
        return await self.copies.changes(None if folder is None else arguments.path("folder", folder))

    async def replace_instance(self) -> None:
        """Puts a new instance in place of the running one, whose processes and files end with it.

        The record, the gate and the audit trail stay. If no instance can be started, the old one runs on.
        """
        gate = await self.gate()
        async with await gate.admit(Action(code="replace the instance")):
            await runtime.in_thread(lambda: check_mounts(self.policy.all_mounts, self.policy.hide))
            new = await self._take_guest()
            if self.closed:
                await new.destroy()
                raise self.closed.again()
            old, expires_at = self._guest, self.record.expires_at
            assert old and expires_at
            old.is_replaced, new.expires = True, old.expires
            self._attach(gate, new, (expires_at - datetime.now(UTC)).total_seconds())
            await old.destroy()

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
    ) -> Execution:
        """Runs a notebook cell. Variables last from one cell to the next, and cells wait their turn.

        Each `kernel` has its own variables and its own queue, and starts at its first cell.
        """
        kernel, code = arguments.kernel(kernel), repair_cell(arguments.code(code))
        request = messages.Cell(code, kernel, arguments.env(env), self.timeout_or_default(timeout))
        io = Io.checked(on_stdout, on_stderr, on_result=on_result)
        self.require_own_process()
        async with self._kernel_turns[kernel]:
            return await (await self.launch(request, io)).complete()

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
        gate = await self.gate()
        follow = await self.copies.follow() if self.copies else None
        permit = await gate.admit(Action(requests=[request], stdin=stdin, violation=refusal))
        assert self._guest
        run = Run(self._guest, self.policy, request, io, permit)
        if follow:
            follow(run)
        return run

    async def admit(self, action: Action) -> Permit:
        return await (await self.gate()).admit(action)

    def require_own_process(self) -> None:
        if self._runtime.pid != os.getpid():
            raise StockadeError("This sandbox belongs to the process that made it. Make a new one after a fork.")

    async def gate(self) -> Gate:
        """The only way to the guest. It starts the sandbox if need be, and raises if that has ended."""
        self.require_own_process()
        while self._gate is None and not self.closed:
            await self._join_start()
        if self.closed:
            raise self.closed.again()
        assert self._gate
        if self.extension or self.copies or self.policy.workdir != "/workspace":
            self._preparing = self._preparing or self._runtime.spawn(self._prepare(self._gate))
            await asyncio.shield(self._preparing)
        return self._gate

    async def _prepare(self, gate: Gate) -> None:
        assert self._guest
        if self.copies:
            await self.copies.prepare(gate, self._guest)
        if self.policy.workdir not in ("/workspace", self.policy.project):
            request = messages.Mkdir(self.policy.workdir)
            try:
                async with await gate.admit(
                    Action(code=f"make {request.path}", requests=[request], is_own=True)
                ) as permit:
                    await permit.open(request).reply(messages.Done)
            except FileError as error:
                cure = "Choose a folder in /workspace, /tmp, the project or a mount."
                raise PolicyError(f"workdir: cannot make {request.path}: {error.strerror}. {cure}") from None
        if self.extension:
            await self.extension.prepare(gate)

    async def _join_start(self) -> None:
        if self._starting is None or self._starting.done():
            self._starting = self._runtime.spawn(self._start())
        starting = self._starting
        self._waiting_for_start += 1
        try:
            await asyncio.wait([starting])
        except asyncio.CancelledError:
            if self._waiting_for_start == 1:
                await self._call_off_start()
            raise
        finally:
            self._waiting_for_start -= 1
        if not starting.cancelled():
            starting.result()

    async def _call_off_start(self) -> None:
        if self._starting:
            if self._gate is None and not self._starting.cancelling():
                self._starting.cancel()
            await asyncio.wait([self._starting])

    async def _start(self) -> None:
        record = self.record
        labels = arguments.as_json(
            "metadata", {key: each for key, each in record.metadata.items() if key != TOOL_HISTORY}
        )
        trail = (ClientTrail if record.is_served else Trail)(record.sandbox_id, labels)
        trail.hide(self._env)
        await trail.record_start(record.policy, self._backend.name, self._env)
        try:
            if record.policy.all_mounts or record.policy.programs:
                await self._open_folders(trail.id)
            guest = await self._take_guest()
        except BaseException as error:
            if self.copies:
                copies, self.copies = self.copies, None
                await runtime.in_thread(copies.discard)
            await trail.record_outcome(trail.id, error)
            raise
        record.trail_id, record.started_at = trail.id, datetime.now(UTC)
        self._gate = Gate(record.policy, self._approver, trail, record.grants, record.spent)
        self._attach(self._gate, guest, record.policy.lifetime)
        self._expire_in(record.policy.lifetime)
        if record.backend != self._backend.name:  # "auto" has chosen
            await trail.record_afterwards("backend", trail.id, {"backend": record.backend})

    async def _open_folders(self, trail_id: str) -> None:
        def open_folders() -> None:
            check_mounts(self.policy.all_mounts, self.policy.hide)
            if self.policy.layered_mounts or self.policy.programs:
                if sys.platform == "win32":
                    raise BackendUnavailable("`project` and copy-on-write mounts need Linux or macOS. Use WSL 2.")
                from stockade.sandbox.project.copies import Copies  # most sandboxes never need it

                self.copies = Copies.open(self.record, trail_id)

        opening = runtime.in_thread(open_folders)
        try:
            await asyncio.shield(opening)
        except asyncio.CancelledError:
            await asyncio.wait([opening])  # so that what it makes is removed
            raise

    async def _take_guest(self) -> Guest:
        spec = spec_for(self.record)
        return await self._runtime.local(Pool).take(self._backend, self.copies.added_to(spec) if self.copies else spec)

    def _attach(self, gate: Gate, guest: Guest, lifetime: float) -> None:
        self._guest, self._preparing = guest, None
        self.record.backend = guest.instance.backend
        guest.on_end = self._ended
        gate.attach(guest.channel, self._env, lifetime, **self.copies.settings(guest) if self.copies else {})

    async def _ended(self, closed: SandboxClosed) -> None:
        if self._expiry:
            self._expiry.cancel()
        if self.extension:
            self.extension.end()
        assert self._gate
        await self.close_dependants()
        await self._gate.close(closed)
        for store in await self.copies.end(self._keeps_changes, self._is_saved) if self.copies else ():
            if not self.policy.keep_changes:
                _logger.warning(
                    "The changes to %s are kept. See `stockade changes show %s`.", store.origin.project, store.id
                )

    async def _end_kernel(self, verb: str, request: messages.Restart | messages.Stop) -> None:
        which = f"kernel {request.kernel}" if request.kernel else "the kernel"
        await self._control(Action(code=f"{verb} {which}", requests=[request]))
        (await self.gate()).forget_aliases(request.kernel)

    async def _control(self, action: Action) -> None:
        async with await self.admit(action) as permit:
            await permit.open(*action.requests).reply(messages.Done)

    def _expire_in(self, seconds: float) -> None:
        if self._expiry:
            self._expiry.cancel()
        assert self._guest
        self._expiry = runtime.Alarm(seconds, self._expire)
        self._guest.expires = self._expiry.due
        self.record.expires_at = datetime.now(UTC) + timedelta(seconds=seconds)

    def _expire(self) -> None:
        assert self._guest
        self._guest.channel.close(CloseReason.LIFETIME)


def spec_for(record: Record) -> Spec:
    policy = record.policy
    private = [os.path.expanduser("~"), home.state_folder(), home.cache_folder()]
    with contextlib.suppress(FileNotFoundError):
        private.append(os.getcwd())
    return Spec(
        memory=policy.memory,
        cpus=policy.cpus,
        processes=policy.processes,
        disk=policy.disk,
        max_file_size=policy.max_file_size,
        strict_limits=policy.strict_limits,
        mounts=tuple(sorted(set(policy.mounts) - set(policy.layered_mounts), key=lambda mount: mount.guest)),
        paths=None if policy.paths is None else tuple(sorted(policy.paths)),
        preload=policy.preload,
        packages=policy.packages,
        image=record.image,
        cgroup=os.environ.get("STOCKADE_CGROUP"),
        private_folders=tuple(private),
        max_lifetime=policy.max_lifetime,
        uses_network=bool(policy.allowed_domains),
        desktop=record.is_desktop,
    )
