"""One sandbox from start to end. It lives on the runtime's thread; the public classes only forward to it."""

import asyncio
import contextlib
import enum
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from stockade import home, runtime
from stockade.backends.base import Backend, Spec
from stockade.channel import messages
from stockade.errors import CloseReason, SandboxClosed, StockadeError
from stockade.findings import Denial
from stockade.gate.actions import Action
from stockade.gate.approval import Approver
from stockade.gate.audit.trail import Trail
from stockade.gate.gate import Gate, Permit
from stockade.policy import Policy
from stockade.policy.mounts import check_safe_to_mount
from stockade.repairs import repair_cell
from stockade.results import Execution
from stockade.sandbox import arguments
from stockade.sandbox.arguments import Callback, Content, PathLike
from stockade.sandbox.pool import Guest, Pool
from stockade.sandbox.run import Order, Run

_KERNEL = 0


class SandboxStatus(enum.StrEnum):
    CREATED = "created"
    RUNNING = "running"
    CLOSED = "closed"


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    sandbox_id: str
    status: SandboxStatus
    backend: str
    policy: Policy
    metadata: dict[str, Any]
    limits: Mapping[str, str]  # what holds each limit, such as "cgroup v2" or "watchdog"
    started_at: datetime | None
    expires_at: datetime | None
    close_reason: CloseReason | None


class Session:
    def __init__(
        self,
        policy: Policy,
        backend: Backend,
        env: dict[str, str],
        metadata: dict[str, Any],
        sandbox_id: str,
        approver: Approver | None,
        image: str | None,
    ) -> None:
        self.policy = policy
        self.metadata = metadata
        self.sandbox_id = sandbox_id
        self._backend = backend
        self._env = env
        self._approver = approver
        self._image = image
        self._gate: Gate | None = None
        self._runtime = runtime.current()
        self._starting: asyncio.Task[None] | None = None
        self._guest: Guest | None = None
        self._closed_unstarted: SandboxClosed | None = None
        self._kernel_turn = asyncio.Lock()
        self._expiry: asyncio.TimerHandle | None = None
        self._started_at: datetime | None = None
        self._expires_at: datetime | None = None

    @property
    def status(self) -> SandboxStatus:
        if self._closed:
            return SandboxStatus.CLOSED
        return SandboxStatus.RUNNING if self._guest else SandboxStatus.CREATED

    def info(self) -> SandboxInfo:
        return SandboxInfo(
            sandbox_id=self.sandbox_id,
            status=self.status,
            backend=self._guest.instance.backend if self._guest else self._backend.name,
            policy=self.policy,
            metadata=self.metadata,
            limits=dict(self._guest.instance.limits) if self._guest else {},
            started_at=self._started_at,
            expires_at=self._expires_at,
            close_reason=self._closed.reason if self._closed else None,
        )

    async def start(self) -> None:
        """Starts the sandbox, unless it has started. Any other call does so too."""
        await self.gate()

    async def close(self) -> None:
        """Destroys the sandbox and waits until all its processes are gone. Closing again does nothing."""
        if self._runtime.pid != os.getpid():
            return
        if self._guest is None:
            self._closed_unstarted = self._closed_unstarted or SandboxClosed(CloseReason.CLOSED)
            if self._starting:
                await asyncio.wait([self._starting])
        if self._guest:
            await self._guest.destroy()

    def abandon(self) -> None:
        """Closes a sandbox that was garbage-collected. Safe on any thread, at any moment."""
        if self._runtime.pid == os.getpid() and not self._closed:
            self._runtime.loop.call_soon_threadsafe(lambda: self._runtime.spawn(self.close()))

    async def set_lifetime(self, seconds_from_now: float) -> None:
        """Moves the moment at which the sandbox destroys itself, as far as `max_lifetime` from its start."""
        seconds = arguments.seconds("seconds_from_now", seconds_from_now)
        await self.gate()
        assert self._started_at
        left = self.policy.max_lifetime - (datetime.now(UTC) - self._started_at).total_seconds()
        action = Action(kind="control", code=f"set the lifetime to {seconds:g} s")
        if seconds > left:
            limit = self.policy.max_lifetime
            message = f"`max_lifetime` is {limit:g} s from the start, so seconds_from_now can be at most {left:.0f}."
            action.violation = Denial("max_lifetime", f"{seconds:g} s", message)
        await self._control(action, {"op": "configure", "lifetime": seconds})
        self._expire_in(seconds)

    async def restart(self) -> None:
        """Replaces the kernel with a new one, ending any cell that runs. Files and background commands stay."""
        await self._control(Action(kind="control", code="restart the kernel"), {"op": "restart", "kernel": _KERNEL})
        (await self.gate()).forget_aliases()

    async def run_code(
        self,
        code: str,
        *,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
    ) -> Execution:
        """Runs a notebook cell. Variables last from one cell to the next, and cells wait their turn."""
        request = {"op": "cell", "kernel": _KERNEL, "code": repair_cell(arguments.code(code))}
        order = self.order(request, timeout, env, on_stdout, on_stderr)
        self.require_own_process()
        async with self._kernel_turn:
            return await (await self.launch(order)).complete()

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
        request = {
            "op": "script",
            "source": arguments.source(code).decode("latin-1"),
            "args": arguments.words("args", args),
            "path": None if filename is None else arguments.path("filename", filename),
        }
        order = self.order(request, timeout, env, on_stdout, on_stderr, binary, stdin)
        return await (await self.launch(order)).complete()

    def order(
        self,
        request: dict[str, Any],
        timeout: float | None,
        env: Mapping[str, str] | None,
        on_stdout: Callback | None,
        on_stderr: Callback | None,
        binary: bool = False,
        stdin: Content | None = None,
    ) -> Order:
        """Checks the arguments that all the verbs share."""
        if isinstance(stdin, bytearray | memoryview):
            stdin = bytes(stdin)  # what was screened must not change before it is sent
        return Order(
            request={**request, "stdin": stdin is not None},
            timeout=self.policy.timeout if timeout is None else arguments.seconds("timeout", timeout),
            on_stdout=arguments.callback("on_stdout", on_stdout),
            on_stderr=arguments.callback("on_stderr", on_stderr),
            binary=binary,
            stdin=None if stdin is None else arguments.content("stdin", stdin),
            env=arguments.env(env),
        )

    async def launch(self, order: Order) -> Run:
        permit = await self.admit(order.as_action())
        assert self._guest
        return Run(self._guest.instance, self.policy, order, permit)

    async def admit(self, action: Action) -> Permit:
        return await (await self.gate()).admit(action)

    def require_own_process(self) -> None:
        if self._runtime.pid != os.getpid():
            raise StockadeError("This sandbox belongs to the process that made it. Make a new one after a fork.")

    @property
    def _closed(self) -> SandboxClosed | None:
        return self._closed_unstarted or (self._guest.channel.closed if self._guest else None)

    async def gate(self) -> Gate:
        """The only way to the guest. It starts the sandbox if need be, and raises if that has ended."""
        self.require_own_process()
        if self._gate is None and not self._closed:
            if self._starting is None or self._starting.done():
                self._starting = self._runtime.spawn(self._start())
            await asyncio.shield(self._starting)
        if self._closed:
            raise self._closed.again()
        assert self._gate
        return self._gate

    async def _start(self) -> None:
        trail = Trail(self.sandbox_id, arguments.as_json("metadata", self.metadata))
        trail.hide(self._env)
        await trail.record_start(self.policy, self._backend.name, self._env)
        try:
            for mount in self.policy.mounts:
                await runtime.in_thread(functools.partial(check_safe_to_mount, mount))
            guest = await self._runtime.local(Pool).take(self._backend, _spec_for(self.policy, self._image))
        except BaseException as error:
            await trail.record_outcome(trail.id, error)
            raise
        self._gate = Gate(self.policy, self._approver, trail, guest.channel)
        self._guest = guest
        guest.on_end = self._ended
        self._started_at = datetime.now(UTC)
        self._gate.configure(self._env)
        self._expire_in(self.policy.lifetime)
        if guest.instance.backend != self._backend.name:  # "auto" has chosen
            await trail.record_afterwards("backend", trail.id, {"backend": guest.instance.backend})

    async def _ended(self, closed: SandboxClosed) -> None:
        if self._expiry:
            self._expiry.cancel()
        assert self._gate
        await self._gate.close(closed)

    async def _control(self, action: Action, request: Mapping[str, object]) -> None:
        async with await self.admit(action) as permit:
            await permit.open(request).reply(messages.Done)

    def _expire_in(self, seconds: float) -> None:
        assert self._guest
        if self._expiry:
            self._expiry.cancel()
        self._expiry = self._runtime.loop.call_later(seconds, self._guest.channel.close, CloseReason.LIFETIME)
        self._expires_at = datetime.now(UTC) + timedelta(seconds=seconds)


def _spec_for(policy: Policy, image: str | None) -> Spec:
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
        mounts=tuple(sorted(policy.mounts, key=lambda mount: mount.guest)),
        paths=None if policy.paths is None else tuple(sorted(policy.paths)),
        preload=policy.preload,
        packages=policy.packages,
        image=image,
        cgroup=os.environ.get("STOCKADE_CGROUP"),
        private_folders=tuple(private),
    )
