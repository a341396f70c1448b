"""One sandbox from start to end. It lives on the runtime's thread; the public classes only forward to it."""

import asyncio
import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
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
from stockade.results import Execution, Usage
from stockade.sandbox import arguments
from stockade.sandbox.arguments import Callback, Content, PathLike
from stockade.sandbox.contract import SandboxInfo, SandboxStatus
from stockade.sandbox.pool import Guest, Pool
from stockade.sandbox.run import Order, Run

TOOL_HISTORY = "mcp_metadata"  # our own key in `metadata`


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
        is_desktop: bool = False,
    ) -> None:
        self.policy = policy
        self.metadata = metadata
        self.sandbox_id = sandbox_id
        self._backend = backend
        self._env = env
        self._approver = approver
        self._image = image
        self._is_desktop = is_desktop
        self.dependants: list[Callable[[], Awaitable[None]]] = []  # closes what must not outlive the sandbox
        self.trail_class = Trail  # may be replaced until the sandbox starts
        self._gate: Gate | None = None
        self._runtime = runtime.current()
        self._starting: asyncio.Task[None] | None = None
        self._waiting_for_start = 0
        self._guest: Guest | None = None
        self._closed_unstarted: SandboxClosed | None = None
        self._kernel_turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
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
            await self._call_off_start()
        if self._guest:
            await self._guest.destroy()

    async def close_dependants(self) -> None:
        if self.dependants and self._runtime.pid == os.getpid():
            await asyncio.gather(*(close() for close in self.dependants))

    def abandon(self) -> None:
        """Closes a sandbox that was garbage-collected. Safe on any thread, at any moment."""
        if not self._closed:
            self._runtime.spawn_soon(self.close)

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

    async def restart(self, kernel: int = 0) -> None:
        """Replaces the kernel with a new one, ending any cell that runs. Files and background commands stay."""
        await self._end_kernel("restart", arguments.kernel(kernel))

    async def stop_kernel(self, kernel: int) -> None:
        """Ends a kernel and what its cells started, to free their memory. Its next cell starts a new one."""
        await self._end_kernel("stop", arguments.kernel(kernel))

    async def usage(self) -> Usage:
        """The memory, processor time and disk in use, as the guest reports them."""
        reported = await (await self.gate()).usage()
        return Usage(reported.memory, reported.cpu_time, reported.disk)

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
        request = {"op": "cell", "kernel": arguments.kernel(kernel), "code": repair_cell(arguments.code(code))}
        order = self.order(request, timeout, env, on_stdout, on_stderr)
        order.on_result = arguments.callback("on_result", on_result)
        self.require_own_process()
        async with self._kernel_turns[kernel]:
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
        return Run(self._guest, self.policy, order, permit)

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
        while self._gate is None and not self._closed:
            await self._join_start()
        if self._closed:
            raise self._closed.again()
        assert self._gate
        return self._gate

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
        labels = {key: value for key, value in self.metadata.items() if key != TOOL_HISTORY}
        trail = self.trail_class(self.sandbox_id, arguments.as_json("metadata", labels))
        trail.hide(self._env)
        await trail.record_start(self.policy, self._backend.name, self._env)
        try:
            for mount in self.policy.mounts:
                await runtime.in_thread(functools.partial(check_safe_to_mount, mount))
            spec = _spec_for(self.policy, self._image, self._is_desktop)
            guest = await self._runtime.local(Pool).take(self._backend, spec)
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
        await self.close_dependants()
        await self._gate.close(closed)

    async def _end_kernel(self, operation: str, kernel: int) -> None:
        action = Action(kind="control", code=f"{operation} kernel {kernel}" if kernel else f"{operation} the kernel")
        await self._control(action, {"op": operation, "kernel": kernel})
        (await self.gate()).forget_aliases(kernel)

    async def _control(self, action: Action, request: Mapping[str, object]) -> None:
        async with await self.admit(action) as permit:
            await permit.open(request).reply(messages.Done)

    def _expire_in(self, seconds: float) -> None:
        assert self._guest
        if self._expiry:
            self._expiry.cancel()
        self._expiry = self._runtime.loop.call_later(seconds, self._guest.channel.close, CloseReason.LIFETIME)
        self._expires_at = datetime.now(UTC) + timedelta(seconds=seconds)


def _spec_for(policy: Policy, image: str | None, is_desktop: bool) -> Spec:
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
        max_lifetime=policy.max_lifetime,
        uses_network=bool(policy.allowed_domains),
        desktop=is_desktop,
    )
