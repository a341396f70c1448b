"""One sandbox from start to end: its record, its gate, and the instance that runs now, if any.

    created ── running ── closed
                 │ ↑
                paused       frozen in place, or on disk with no instance

It lives on the runtime's thread. A pause, a resume or a rollback is a task of its own, and calls wait for it.
"""

import asyncio
import contextlib
import functools
import logging
import os
import sys
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from stockade import home, runtime
from stockade.backends.base import Backend, Instance, Spec
from stockade.errors import (
    BackendUnavailable,
    CloseReason,
    FileError,
    PolicyError,
    SandboxClosed,
    SnapshotError,
    StockadeError,
)
from stockade.gate.actions import Action
from stockade.gate.approval import Approver
from stockade.gate.audit.trail import ClientTrail, Trail
from stockade.gate.gate import Gate, Permit
from stockade.gate.network.access import Access, Lineage
from stockade.policy import Policy
from stockade.policy.mounts import check_mounts
from stockade.protocol import messages
from stockade.protocol.channel import Stream
from stockade.results import Restored
from stockade.sandbox import arguments
from stockade.sandbox.habits import Habit, Habits
from stockade.sandbox.pool import Guest, Pool
from stockade.sandbox.record import Record, SandboxInfo, SandboxStatus
from stockade.sandbox.remote_files import RemoteFiles
from stockade.sandbox.state.carrying import Captured, Carrier, NotExact

if TYPE_CHECKING:
    from stockade.sandbox.project.copies import Copies

T = TypeVar("T")

TOOL_HISTORY = "mcp_metadata"  # our own key in `metadata`
_LEAST_TIME_TO_CARRY = 120
_BETWEEN_LOOKS = 0.01
_ACCIDENTS = (CloseReason.CRASHED, CloseReason.MEMORY, CloseReason.DISK, CloseReason.UNRESPONSIVE, CloseReason.PROTOCOL)

_logger = logging.getLogger("stockade")


class Extension(Protocol):
    """A part that a subclass of the public classes adds to its sandbox, as the desktop adds a display."""

    async def prepare(self, gate: Gate) -> None:
        """Runs once for each instance, before any other action."""

    def end(self) -> None:
        """The sandbox has ended."""


class CallService(Protocol):
    """Serves the guest's calls of the caller's functions and tools."""

    listing: str
    workers: runtime.Workers
    caller: runtime.Caller | None

    def serve(self, stream: Stream, request: messages.Connect) -> None: ...


@dataclass(frozen=True)
class Origin:
    """A snapshot, as a sandbox starts from it."""

    state: Captured
    snapshot_id: str
    sandbox_id: str
    env: dict[str, str]
    masked: Sequence[str] = ()
    # Those that a file named, also by way of an ancestor. It could otherwise blank out any code or path in the log.
    masked_in_output: Sequence[str] = ()
    lineage: Lineage | None = None

    def hide_in(self, trail: Trail) -> None:
        trail.hide({each: each for each in self.masked})
        trail.hide_in_output(self.masked_in_output)


class _OnDisk(set["Lifecycle"]):
    """Those that have no instance for the pool to end when the process exits."""

    def __init__(self) -> None:
        runtime.current().at_exit.append(self._end_all)

    async def _end_all(self) -> None:
        await asyncio.gather(*(each.end() for each in self))


class Lifecycle:
    extension: Extension | None = None
    functions: CallService | None = None
    habit: Habit | None = None

    def __init__(
        self,
        record: Record,
        backend: Backend,
        env: dict[str, str],
        approver: Approver | None,
        origin: Origin | None = None,
    ) -> None:
        self.record = record
        self.backend = backend
        self.env = {**origin.env, **env} if origin else env
        self.dependants: list[Callable[[], Awaitable[None]]] = []  # closes what must not outlive the sandbox
        self.copies: Copies | None = None  # of a project, and other copy-on-write folders
        self.rollbacks = 0
        self.carrying = asyncio.Lock()  # so that no snapshot has parts of two instances
        self._setting_network = asyncio.Lock()  # or a slow call could undo a later one
        self._own_env = env
        self._approver = approver
        self._origin = origin  # until it is restored
        self._runtime = runtime.current()
        self._gate: Gate | None = None
        self._guest: Guest | None = None
        self._carrier: Carrier | None = None
        self._restored: Restored | None = None
        self._starting: asyncio.Task[None] | None = None
        self._waiting_for_start = 0
        self._preparing: asyncio.Task[None] | None = None
        self._changing: asyncio.Task[Any] | None = None  # a pause, a resume or a rollback
        self._is_frozen = False
        self._on_disk: Captured | None = None
        self._closed: SandboxClosed | None = None  # where no instance's channel says so
        self._ending: asyncio.Task[None] | None = None  # likewise
        self._was_ended = False  # by its owner
        self._keeps_changes = True  # unless close() ends it
        self._is_saved = False
        self._expiry: runtime.Alarm | None = None
        self._idling: asyncio.TimerHandle | None = None
        self._calls = 0

    @classmethod
    @contextlib.asynccontextmanager
    async def apart(
        cls, policy: Policy, backend: Backend, purpose: str, origin: Origin | None = None
    ) -> AsyncIterator[Self]:
        """A sandbox for Stockade's own use."""
        record = Record(
            sandbox_id=str(uuid.uuid4()), policy=policy, backend=backend.name, metadata={"purpose": purpose}
        )
        self = cls(record, backend, {}, None, origin)
        try:
            await self.start()
            yield self
        finally:
            await self.close()

    @property
    def policy(self) -> Policy:
        return self.record.policy

    @property
    def status(self) -> SandboxStatus:
        if self.closed:
            return SandboxStatus.CLOSED
        if self._is_frozen or self._on_disk:
            return SandboxStatus.PAUSED
        return SandboxStatus.RUNNING if self._guest else SandboxStatus.CREATED

    @property
    def closed(self) -> SandboxClosed | None:
        return self._closed or (self._guest.channel.closed if self._guest and not self._guest.is_replaced else None)

    @property
    def guest(self) -> Guest:
        """The one that runs now. Ask for the gate first."""
        assert self._guest
        return self._guest

    @property
    def instance(self) -> Instance:
        return self.guest.instance

    @property
    def carrier(self) -> Carrier:
        assert self._carrier
        return self._carrier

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
            restored=self._restored,
            workspace=f"{self._guest.instance.root if self._guest else ''}/workspace",
            weaknesses=tuple(self._guest.instance.weaknesses) if self._guest else (),
        )

    # The way to the guest.

    def require_own_process(self) -> None:
        if self._runtime.pid != os.getpid():
            raise StockadeError("This sandbox belongs to the process that made it. Make a new one after a fork.")

    def refuse_to_wait_for_itself(self, what: str) -> None:
        """Call it where `what` is about to wait for a cell."""
        if self.functions and self.functions.workers.is_served:
            raise StockadeError(
                f"A host function cannot {what}: that waits for a cell, which may be waiting for the function. "
                "It can use files, commands, scripts and idle kernels."
            )

    async def gate(self) -> Gate:
        """The only way to the guest. It starts or resumes the sandbox if need be, and raises if that has ended."""
        self.require_own_process()
        while self._gate is None and not self.closed:
            await self._join_start()
        if self._preparing and not self.closed:
            await asyncio.shield(self._preparing)
        await self._wake()
        assert self._gate
        self._gate.last_call = time.monotonic()
        return self._gate

    @property
    def gate_as_it_is(self) -> Gate | None:
        """While it runs, for a look that neither wakes it nor counts as a call."""
        return self._gate if self.status == SandboxStatus.RUNNING and not (self._changing or self._preparing) else None

    async def admit(self, action: Action) -> Permit:
        self._calls += 1
        try:
            return await (await self.gate()).admit(action)
        finally:
            self._calls -= 1

    @contextlib.asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """For waiting on a process or a connection, which needs the sandbox awake and is no idle time."""
        self._calls += 1
        try:
            if not self.closed:
                await self._wake()
            yield
        finally:
            self._calls -= 1
            if self._gate:
                self._gate.last_call = time.monotonic()

    # Starting.

    async def start(self) -> None:
        """Starts the sandbox, unless it has started. Any other call does so too."""
        await self.gate()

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
        record, origin = self.record, self._origin
        labels = arguments.as_json(
            "metadata", {key: each for key, each in record.metadata.items() if key != TOOL_HISTORY}
        )
        if both := record.policy.secrets.keys() & self._own_env.keys():
            raise PolicyError(
                f"secrets: {min(both)} is in `env` too, where the guest could read it. Take it out of there."
            )
        self.env = {name: value for name, value in self.env.items() if name not in record.policy.secrets}
        access = await Access.read(record.policy, (origin and origin.lineage) or Lineage())
        trail = (ClientTrail if record.is_served else Trail)(record.sandbox_id, labels)
        trail.hide(self._own_env)
        if origin:
            origin.hide_in(trail)
        came_from = {"snapshot": origin.snapshot_id, "sandbox_id": origin.sandbox_id} if origin else None
        await trail.record_start(record.policy, self.backend.name, self.env, came_from)
        try:
            await self._open_folders(trail.id, origin.state if origin else None)
            habits = self._runtime.local(Habits)
            habit = None if origin or self.copies else habits.of(record, self.backend, spec_for(record), self.env)
            guest = await (habit.take() if habit else self._take_guest())
            self.habit = habit if guest.instance.backend == "native" else None
        except BaseException as error:
            if self.copies:
                copies, self.copies = self.copies, None
                await runtime.in_thread(copies.discard)
            await trail.record_outcome(trail.id, error)
            raise
        record.trail_id, record.started_at, self._origin = trail.id, record.started_at or datetime.now(UTC), None
        self._gate = gate = Gate(record.policy, self._approver, trail, record.grants, record.spent, self._wake, access)
        self._adopt(guest, self._configure(guest, record.policy.lifetime))
        self.expire_in(record.policy.lifetime)
        if origin or access.has_files or self.extension or self.copies or self.policy.workdir != "/workspace":
            self._preparing = self._runtime.spawn(self._prepare_first(origin.state if origin else None))
        self._mind_idleness()
        if record.backend != self.backend.name:  # "auto" has chosen
            await gate.trail.record_afterwards("backend", trail.id, {"backend": record.backend})

    async def _open_folders(self, trail_id: str, state: Captured | None) -> None:
        def open_folders() -> None:
            check_mounts(self.policy.all_mounts, self.policy.hide, self.policy.project)
            if self.policy.layered_mounts or self.policy.programs:
                if sys.platform == "win32":
                    raise BackendUnavailable("`project` and copy-on-write mounts need Linux or macOS. Use WSL 2.")
                from stockade.sandbox.project.copies import Copies  # most sandboxes never need it

                self.copies = Copies.open(self.record, trail_id, dict(state.projects.values()) if state else {})

        if self.policy.all_mounts or self.policy.programs:
            opening = runtime.in_thread(open_folders)
            try:
                await asyncio.shield(opening)
            except asyncio.CancelledError:
                await asyncio.wait([opening])  # so that what it makes is removed
                raise

    async def _take_guest(self) -> Guest:
        spec = spec_for(self.record)
        return await self._runtime.local(Pool).take(self.backend, self.copies.added_to(spec) if self.copies else spec)

    def _configure(self, guest: Guest, lifetime: float) -> Carrier:
        assert self._gate
        settings: dict[str, Any] = self.copies.settings(guest) if self.copies else {}
        settings |= {"functions": self.functions.listing} if self.functions else {}
        self._gate.attach(guest.channel, self.env, lifetime, **settings)
        if self.functions:
            guest.channel.services = {**guest.channel.services, "functions": self.functions.serve}
        return Carrier(self._gate, guest.instance, max(_LEAST_TIME_TO_CARRY, self.policy.timeout))

    def _adopt(self, guest: Guest, carrier: Carrier) -> None:
        self._guest, self._carrier, self.record.backend = guest, carrier, guest.instance.backend
        guest.on_end = self._ended

    async def _prepare_first(self, state: Captured | None) -> None:
        self._restored = await self._prepare(self.guest, self.carrier, state, reseeds=True)
        self._preparing = None
        assert self._gate
        self._gate.last_call = time.monotonic()

    async def _prepare(self, guest: Guest, carrier: Carrier, state: Captured | None, reseeds: bool) -> Restored | None:
        gate, policy, restored = self._gate, self.policy, None
        assert gate
        if self.copies:
            await self.copies.prepare(gate, guest)
        if policy.workdir not in ("/workspace", policy.project):
            request = messages.Mkdir(policy.workdir)
            try:
                async with await gate.admit(
                    Action(code=f"make {request.path}", requests=[request], is_own=True)
                ) as permit:
                    await permit.open(request).reply(messages.Done)
            except FileError as error:
                cure = "Choose a folder in /workspace, /tmp, the project or a mount."
                raise PolicyError(f"workdir: cannot make {request.path}: {error.strerror}. {cure}") from None
        if state:
            here = self.copies.places() if self.copies else {}
            same = {path for path, (host, _) in state.projects.items() if path in here and here[path][0] == host}
            skipped = {*(each.guest for each in policy.mounts), *here, *state.projects} - same
            restored = await carrier.put(state, sorted(skipped), reseeds)
            gone = [
                f"its changes to {path!a}, which this sandbox does not have" for path in state.projects.keys() - same
            ]
            restored.lost.extend(gone)
            gate.aliases.update(state.aliases)
            if self.copies:
                await self.copies.save(only_copied=True)
        await self._give_trust(gate.access)
        if self.extension:
            await self.extension.prepare(gate)
        return restored

    async def _give_trust(self, access: Access) -> None:
        assert self._gate
        files = await runtime.in_thread(access.files) if access.has_files else {}
        if requests := [messages.Write(path) for path in files]:
            async with await self._gate.admit(
                Action(code="write the trusted certificates", requests=requests, is_own=True)
            ) as permit:
                for request in requests:
                    await RemoteFiles(permit, self.policy).write(request, memoryview(files[request.path]))

    async def set_network(self, allowed_domains: Sequence[str]) -> None:
        """Replaces all that it may reach, its secrets' hosts too, and cuts the connections that no longer pass."""
        if allowed_domains is None:
            arguments.refuse("allowed_domains", "a list", None)
        await self.change_network(lambda policy: policy.with_network(allowed_domains))

    async def change_network(self, change: Callable[[Policy], Policy]) -> None:
        self.require_own_process()
        async with contextlib.AsyncExitStack() as under_way:
            # The guest has no say in this step. A paused one is woken only after it, or it would run by the old list.
            async with self._setting_network:
                policy = change(self.policy)
                gate = self._gate if self._gate and not (self._preparing or self.closed) else await self.gate()
                if policy.allowed_domains and (why := self.instance.no_ports):
                    raise BackendUnavailable(why)
                access = await Access.read(policy, gate.access.lineage)
                action = Action(
                    code=f"set the network to {', '.join(policy.allowed_domains) or 'none'}",
                    details={"allowed_domains": policy.allowed_domains},
                    is_own=True,
                )
                await under_way.enter_async_context(await gate.admit(action))
                if access.has_files:
                    await runtime.in_thread(access.files)  # which makes the authority for a new rule
                self.record.policy = policy
                await gate.set_network(policy, access)
            await self.gate()
            await self._give_trust(gate.access)
            env = {name: value for name, value in gate.access.environment().items() if name not in self.env}
            request = messages.Reconfigure(env, gate.access.places())
            async with await gate.admit(
                Action(code="tell it of its network", requests=[request], is_own=True)
            ) as permit:
                await permit.open(request).reply(messages.Done)

    # Taking its state, and putting another instance in its place.

    def require_snapshots(self) -> None:
        if self.extension:
            raise BackendUnavailable("A desktop has no snapshots, since its programs would be lost. It can pause.")

    async def is_exact_possible(self) -> bool:
        raise NotImplementedError

    async def capture(self, portable: bool, with_kernels: bool = True) -> Captured:
        survey = await self.carrier.survey() if with_kernels else messages.Surveyed([], [])
        if not portable and self.instance.handover and await self.is_exact_possible():
            with contextlib.suppress(NotExact):
                return await self._capture(survey, exact=True, with_overlays=True)
        return await self._capture(survey, exact=False, with_overlays=True)

    async def _capture(self, survey: messages.Surveyed, exact: bool, with_overlays: bool) -> Captured:
        assert self._gate
        places = self.copies.places() if self.copies else {}
        changed, removed = await self.copies.differences(with_overlays) if self.copies else ([], [])
        plain = [each.guest for each in self.policy.mounts if not each.copy_on_write]
        files = messages.PackFiles(plain, list(places), changed, removed)
        state = await self.carrier.take(survey, files, exact)
        state.projects, state.aliases = places, {number: dict(each) for number, each in self._gate.aliases.items()}
        return state

    async def replace_instance(self) -> None:
        """Puts a new, empty instance in place of the running one. The record, the gate and the audit trail stay."""
        await self.gate()
        async with self.carrying:
            await self._change("replace the instance", lambda: self._replace(None))

    async def roll_back(self, origin: Origin) -> Restored:
        self.require_own_process()
        if not self._guest or self._preparing:
            await self.gate()

        async def roll_back() -> None:
            assert self._gate and self.record.trail_id
            origin.hide_in(self._gate.trail)
            guest, copies = self.guest, self.copies
            try:
                if self.closed and copies:  # what it had changed is kept apart, as after any crash
                    await self._open_folders(self.record.trail_id, origin.state)
                await self._replace(origin.state)
            except BaseException:
                if self.guest is guest and self.copies and self.copies is not copies:
                    unused, self.copies = self.copies, copies
                    await runtime.in_thread(unused.discard)
                raise

        async with self.carrying:
            await self._change(f"roll back to the snapshot {origin.snapshot_id}", roll_back, after_accident=True)
        assert self._restored
        return self._restored

    async def _change(self, what: str, work: Callable[[], Awaitable[None]], after_accident: bool = False) -> None:
        """Records and does `work`, as the only such task. It goes on if its caller is cancelled."""
        while self._changing or (after_accident and self.closed and self._guest and not self._guest.destroyed.done()):
            await asyncio.wait([self._changing or self.guest.destroyed])
        if (closed := self.closed) and not (
            after_accident and closed.reason in _ACCIDENTS and not self._was_ended and self._time_left() > 0
        ):
            raise closed.again()

        async def recorded() -> None:
            assert self._gate
            async with await self._gate.admit(Action(code=what, is_own=True)):
                await work()

        task = self._changing = self._runtime.spawn(recorded())
        task.add_done_callback(lambda _: setattr(self, "_changing", None))
        await asyncio.wait([task])
        if task.cancelled():
            raise (self.closed or SandboxClosed(CloseReason.CLOSED)).again()
        task.result()

    async def _replace(self, state: Captured | None, is_resuming: bool = False) -> None:
        """The old instance runs on until the new one is ready, and stays if that fails."""
        gate, old, new, was_closed = self._gate, self.guest, None, bool(self.closed)
        assert gate
        if self.policy.mounts:
            await runtime.in_thread(lambda: check_mounts(self.policy.all_mounts, self.policy.hide, self.policy.project))
        aliases = dict(gate.aliases)
        async with self.copies.replacing(keeps_layers=is_resuming) if self.copies else contextlib.nullcontext():
            try:
                new = await self._take_guest()
                carrier = self._configure(new, self._time_left())
                restored = await self._prepare(new, carrier, state, reseeds=not is_resuming)
                if new.channel.closed:
                    raise new.channel.closed.again()
                if self.closed and not was_closed:  # or a lifetime that has just run out would begin again
                    raise self.closed.again()
            except BaseException as error:
                gate.return_to(old.channel, aliases)
                if new:
                    await new.destroy()
                if isinstance(error, SandboxClosed) and (was_closed or not self.closed):
                    raise SnapshotError(
                        f"The new instance ended as it was made ready ({error.reason}). Try again."
                    ) from error
                raise
            old.is_replaced, self._is_frozen, self._on_disk, self._restored = True, False, None, restored
            self._runtime.local(_OnDisk).discard(self)
            old.channel.close(CloseReason.CLOSED)
            self._is_saved = False
            self.rollbacks += not is_resuming
            new.expires = old.expires
            self._adopt(new, carrier)
            gate.last_call = time.monotonic()
            if was_closed:
                self.expire_in(self._time_left())
                self._mind_idleness()
                await gate.trail.record_afterwards("backend", gate.trail.id, {"backend": self.record.backend})
            if self.policy.all_mounts or not state:  # otherwise nothing shows that it is still on its way out
                await old.destroy()

    # Pausing.

    async def pause(self) -> None:
        """Freezes it once the calls under way have ended. If nothing would be lost, it goes to disk entirely."""
        self.require_own_process()
        if not self._guest or self._preparing:
            await self.gate()
        assert self._gate
        if self._gate.is_busy:
            self.refuse_to_wait_for_itself("pause its sandbox")
        while (self._gate.is_busy or self._changing) and not self.closed:
            await asyncio.sleep(_BETWEEN_LOOKS)
        if self.status != SandboxStatus.PAUSED:
            await self._change("pause", self._pause)

    async def resume(self) -> None:
        """Lets a paused sandbox go on. Any other call does so too."""
        await self.gate()

    async def _pause(self) -> None:
        if self.copies:
            self._is_saved = await self.copies.save()
        if state := await self._set_aside():
            if self.copies:
                await self.copies.rest()
            if self.closed:
                raise self.closed.again()
            self._on_disk, self._carrier, self.guest.is_replaced = state, None, True
            self._runtime.local(_OnDisk).add(self)
            await self.guest.destroy()
        else:
            self.instance.expect_stillness(True)
            await self.carrier.freeze(True)
            self._is_frozen = True

    async def _set_aside(self) -> Captured | None:
        """Serialising can go wrong unseen, so a kernel goes to disk only as an image."""
        from stockade.sandbox.state import stored

        survey = await self.carrier.survey()
        if survey.others or self.extension or self.guest.channel.has_streams:
            return None
        if survey.kernels and not (self.instance.handover and await self.is_exact_possible()):
            return None
        try:
            state = await self._capture(survey, exact=bool(self.instance.handover), with_overlays=False)
            if state.lost:
                return None
            state, file = await runtime.in_thread(functools.partial(stored.set_aside, state))
        except SnapshotError as error:
            _logger.info("The sandbox %s is frozen in memory, and not put on disk: %s", self.record.sandbox_id, error)
            return None
        try:
            if survey.kernels:
                await self.carrier.open_for_guests(file)
        finally:
            file.unlink()
        return state

    async def _wake(self) -> None:
        while not (self._changing and self._changing is asyncio.current_task()):
            if self._changing:
                await asyncio.wait([self._changing])
            elif self.closed:
                raise self.closed.again()
            elif self._is_frozen or self._on_disk:
                await self._change("resume", self._resume)
            else:
                return

    async def _resume(self) -> None:
        if not (self._is_frozen or self._on_disk):  # another call was first
            return
        if not (state := self._on_disk):
            await self.carrier.freeze(False)
            self.instance.expect_stillness(False)
            self._is_frozen = self._is_saved = False
            return
        try:
            await self._replace(state, is_resuming=True)
        except NotExact as error:  # as when a library was upgraded meanwhile
            state.kernels, state.exact, state.lost = {}, False, [f"all its variables: {error}"]
            await self._replace(state, is_resuming=True)
            raise SnapshotError(f"The sandbox has resumed with its files, but without its variables. {error}") from None

    def _mind_idleness(self) -> None:
        policy, gate = self.policy, self._gate
        if self.closed or not gate or not (policy.idle_pause or policy.idle_timeout):
            return
        idle = 0.0 if self._calls or gate.is_busy or self._preparing else time.monotonic() - gate.last_call
        if policy.idle_timeout and idle >= policy.idle_timeout:
            self._close(CloseReason.IDLE)
            return
        if (
            policy.idle_pause
            and idle >= policy.idle_pause
            and self.status == SandboxStatus.RUNNING
            and not self._changing
        ):
            self._runtime.spawn(self._pause_if_unused(gate))
        waits = (each - idle if each > idle else each for each in (policy.idle_pause, policy.idle_timeout) if each)
        self._idling = self._runtime.loop.call_later(max(_BETWEEN_LOOKS, min(waits)), self._mind_idleness)

    async def _pause_if_unused(self, gate: Gate) -> None:
        """A call may have begun since it was found idle, and nothing would wake the sandbox for that call."""
        if not (self._calls or gate.is_busy or self._changing):
            await self.pause()

    # Ending.

    def expire_in(self, seconds: float) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._expiry = runtime.Alarm(seconds, functools.partial(self._close, CloseReason.LIFETIME))
        self.guest.expires = self._expiry.due
        self.record.expires_at = datetime.now(UTC) + timedelta(seconds=seconds)

    def _time_left(self) -> float:
        return self.guest.expires - time.monotonic()

    async def close(self) -> None:
        """Destroys the sandbox and waits until all its processes are gone. Closing again does nothing.

        Changes to the project that were not applied go with it, unless the policy has `keep_changes`.
        """
        await self.end(self.policy.keep_changes)

    async def end(self, keep_changes: bool = True, reason: CloseReason = CloseReason.CLOSED, why: str = "") -> None:
        if self._runtime.pid != os.getpid():
            return
        self._was_ended = True
        await self._call_off_change()
        if self.copies and not self.closed:
            self._keeps_changes = keep_changes
            if keep_changes and self.status == SandboxStatus.RUNNING and not self._preparing:
                self._is_saved = await self.copies.save()
        if self._guest is None:
            self._closed = self._closed or SandboxClosed(reason, why)
            await self._call_off_start()
        if self._guest:
            self._close(reason, why)
            await self.wait_for_end()

    async def wait_for_end(self) -> None:
        await asyncio.shield(self.guest.destroyed)
        if self._ending:
            await asyncio.shield(self._ending)

    async def close_dependants(self) -> None:
        if self.dependants and self._runtime.pid == os.getpid():
            await asyncio.gather(*(close() for close in self.dependants))

    def abandon(self) -> None:
        """Closes a sandbox that was garbage-collected. Safe on any thread, at any moment."""
        if not self.closed:
            self._runtime.spawn_soon(self.end)

    def _close(self, reason: CloseReason, why: str = "") -> None:
        if not self.guest.is_replaced:
            self.guest.channel.close(reason, why)
        elif not self._closed:
            self._closed = SandboxClosed(reason, why)
            self._ending = self._runtime.spawn(self._ended(self._closed))

    async def _call_off_change(self) -> None:
        while self._changing:
            self._changing.cancel()
            await asyncio.wait([self._changing])

    async def _ended(self, closed: SandboxClosed) -> None:
        await self._call_off_change()
        self._on_disk = self._carrier = None
        self._runtime.local(_OnDisk).discard(self)
        for timer in (self._expiry, self._idling):
            if timer:
                timer.cancel()
        if self.extension:
            self.extension.end()
        assert self._gate
        if self.guest.is_replaced:  # it may still have been on its way to disk
            await asyncio.shield(self.guest.destroyed)
        await self.close_dependants()
        await self._gate.close(closed)
        for store in await self.copies.end(self._keeps_changes, self._is_saved) if self.copies else ():
            if not self.policy.keep_changes:
                _logger.warning(
                    "The changes to %s are kept. See `stockade changes show %s`.", store.origin.project, store.id
                )


def spec_for(record: Record) -> Spec:
    policy = record.policy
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
        packages=policy.package_set,
        image=record.image,
        cgroup=os.environ.get("STOCKADE_CGROUP"),
        private_folders=home.private_folders(),
        max_lifetime=policy.max_lifetime,
        uses_network=bool(policy.allowed_domains),
        desktop=record.is_desktop,
        use=record.use,
    )
