"""One sandbox inside a hosted one: the lease on that, and the channel over a command that runs in it."""

import asyncio
import base64
import contextlib
import dataclasses
import logging
import os
import shlex
from collections.abc import Callable, Mapping
from typing import Any

import e2b

from stockade import runtime
from stockade.backends.base import Instance, Spec
from stockade.backends.e2b.inside import DIED_FOR_MEMORY, GREETING, HostedOrder, HostedReport
from stockade.backends.shared import handshake, layout, streams
from stockade.backends.shared.arguments import one_line
from stockade.errors import BackendUnavailable, CloseReason, SandboxClosed, StockadeError
from stockade.jail.orders import Standalone
from stockade.linux import filters
from stockade.linux.seccomp import MACHINES
from stockade.policy import Policy
from stockade.policy.values import format_size
from stockade.protocol import wire

_logger = logging.getLogger("stockade")
_FOR_MOUNTS = "stockade.jail.rootfs"
_EVERYWHERE = "0.0.0.0/0"
_KILL_TIMEOUT = 10
_CURES = {
    e2b.AuthenticationException: "Check E2B_API_KEY, or the backend's `api_key`.",
    e2b.RateLimitException: "Close some sandboxes, or have the quota raised.",
}
_USUAL_CURE = "Check E2B_API_URL and E2B_SANDBOX_URL, and that the template exists and may run python3."
_CURE_OF_A_500 = "That fault is on the service's side, so its operator has to mend it."
_MOST_PER_REQUEST = 256 << 10
_LONGEST_LINE = 1 << 20
_COMMAND = f"exec python3 {shlex.join(handshake.COMMAND[1:])}"
# Where the service is Stockade's own, the outer sandbox's relay has this port on 127.0.0.1.
_PROXY_ADDRESS = "127.0.0.2"
# The last is for the whole kernel, which a microVM has to itself.
_KILL_COUNTERS = (*handshake.KILL_COUNTERS, "/proc/vmstat")
_NEEDS_PYTHON = "The template needs `python3`, 3.11 or later, with IPython. Name another as `image`."


async def start(spec: Spec, template: str, lease: int, connection: Mapping[str, str | None]) -> Instance:
    """`connection` has the SDK's own arguments for reaching the service."""
    try:
        instance = HostedInstance(spec)
        try:
            await instance.build(template, lease, connection)
        except BaseException:
            instance.stream.close()
            await instance.destroy()
            raise
    except StockadeError:
        raise
    except Exception as error:  # the SDK's errors share no base class, and those of its HTTP client come through too
        problem = _describe(error)
        if key := connection["api_key"] or os.environ.get("E2B_API_KEY"):
            problem = problem.replace(key, "[masked]")
        usual = _CURE_OF_A_500 if getattr(error, "status_code", None) == 500 else _USUAL_CURE
        cure = next((cure for kind, cure in _CURES.items() if isinstance(error, kind)), usual)
        raise BackendUnavailable(f"The E2B service did not give a sandbox: {problem}. {cure}") from error
    return instance


class HostedInstance(Instance):
    backend = "e2b"
    lease: "Lease"

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._pump = CommandPump(self._note_end)
        self.stream = self._pump.stream

    async def build(self, template: str, seconds: int, connection: Mapping[str, str | None]) -> None:
        self.lease = await Lease.take(self._spec, template, seconds, connection)
        self.limits = await self.lease.check(self._spec)
        for folder in ("/workspace", *layout.copied_folders(self._spec)):
            with contextlib.suppress(e2b.SandboxException):  # namespaces do without, and a lack is found later
                await self.lease.sandbox.files.make_dir(folder, user="user")
        await self._pump.open(self.lease.sandbox, _COMMAND)
        held = dataclasses.replace(self._spec, memory=min(self._spec.memory, self.lease.memory))
        cores = int(held.cpus) if self.limits["cpus"] == "affinity" else None
        aimed = {machine: filters.aimed_calls(machine) for machine in MACHINES}
        order = HostedOrder(_KILL_COUNTERS, aimed, layout.scratch(held), cores)
        await handshake.shake_hands(
            self.stream, order, HostedReport, self._judge, self._no_report, cure=_NEEDS_PYTHON, also=(_FOR_MOUNTS,)
        )

    async def destroy(self) -> None:
        try:
            await self._pump.stop()
        finally:
            if hasattr(self, "lease"):
                await self.lease.end()

    def _no_report(self, line: bytes) -> str:
        said = one_line(self._pump.stderr) or (self.ending and self.ending.detail) or "it said nothing"
        return f"The hosted sandbox's Python did not start: {said}"

    async def _judge(self, report: HostedReport) -> Standalone:
        rlimits = {"RLIMIT_NPROC": self._spec.processes}
        order = handshake.container_order(self._spec, "The hosted sandbox", report.machine, rlimits)
        self.limits = {**self.limits, "processes": "rlimit", **self._holders(report), "max_file_size": "rlimit"}
        usual, ours = (f"http://{address}:{wire.PROXY_PORT}" for address in ("127.0.0.1", _PROXY_ADDRESS))
        env = {name: ours if value == usual else value for name, value in order.settings.env.items()}
        settings = order.settings._replace(env=env, proxy_address=_PROXY_ADDRESS, kill_counters=_KILL_COUNTERS)
        return order._replace(settings=settings)

    def _holders(self, report: HostedReport) -> dict[str, str]:
        """A request cannot size the disk. A larger one is only reported, unless the policy lowered `disk`."""
        spec, disk = self._spec, report.disk
        if report.has_namespaces:
            return {"disk": "tmpfs", "network": "network namespace"}
        if report.foreign_ports:
            raise BackendUnavailable(
                f"The template runs a service as another user on port {report.foreign_ports[0]}, through which the "
                "code could shed its limits. Use a template that allows user namespaces and has a /workspace."
            )
        if disk is None:
            raise BackendUnavailable("The template has no /workspace that `user` can write to. Add one to it.")
        if disk > spec.disk and (spec.strict_limits or spec.disk < Policy().disk):
            raise BackendUnavailable(
                f"A hosted sandbox cannot give `disk` below its template's {format_size(disk)}. Raise `disk`, or use "
                "a smaller template."
            )
        return {"disk": f"the service, at {format_size(disk)}"}

    def _note_end(self, error: BaseException | None) -> None:
        if isinstance(error, e2b.CommandExitException):
            if error.exit_code == DIED_FOR_MEMORY:
                self.ending = SandboxClosed(CloseReason.MEMORY)
        elif problem := self.lease.renewal_problem:
            self.ending = SandboxClosed(CloseReason.CRASHED, f"its lease could not be renewed ({problem})")
        elif error:
            self.ending = SandboxClosed(CloseReason.CRASHED, f"the service ended it ({_describe(error)[:300]})")


class Lease:
    """One sandbox of the service. It is ours only while we renew it, so it ends soon after its owner does."""

    def __init__(self, sandbox: e2b.AsyncSandbox, seconds: int) -> None:
        self.sandbox = sandbox
        self.renewal_problem = ""  # why the latest renewal failed, if it did
        self.memory = 0  # as `check` finds it
        self._seconds = seconds
        self._renewing = runtime.current().spawn(self._renew())

    @classmethod
    async def take(cls, spec: Spec, template: str, seconds: int, connection: Mapping[str, str | None]) -> "Lease":
        """If this is cancelled, nobody renews what the service may have made."""
        terms: dict[str, Any] = {
            "template": template,
            "timeout": seconds,
            "allow_internet_access": False,
            "network": {"allow_public_traffic": False},  # or a port that the code opens would be a way out
            "metadata": {"made_by": "stockade"},
            "debug": False,
            **connection,
        }
        try:
            sandbox = await e2b.AsyncSandbox.create(**terms, cpu_count=int(spec.cpus), memory_mb=spec.memory >> 20)
        except e2b.SandboxException as error:
            if error.status_code != 400:
                raise
            # A template may come in one size only. `check` decides whether that will do.
            sandbox = await e2b.AsyncSandbox.create(**terms)
        return cls(sandbox, seconds)

    async def check(self, spec: Spec) -> dict[str, str]:
        """A service may ignore part of a request, so we ask what it made. Gives what holds each limit."""
        made = await self.sandbox.get_info()
        network = made.network or {}
        is_cut_off = made.allow_internet_access is False or _EVERYWHERE in (network.get("deny_out") or ())
        if not is_cut_off or network.get("allow_out") or network.get("allow_public_traffic") is not False:
            raise BackendUnavailable(
                "The service does not confirm that the sandbox is cut off from the internet, so `allowed_domains` "
                "cannot hold. Use a service that reports allowInternetAccess and allowPublicTraffic."
            )
        memory, cpus = made.memory_mb << 20, made.cpu_count
        self.memory = memory
        if memory > spec.memory and (spec.strict_limits or spec.memory != Policy().memory):
            raise BackendUnavailable(
                "The service cannot hold `memory` so low: its template comes with more. "
                f'Set memory="{made.memory_mb}m", or use a smaller template.'
            )
        return {
            "memory": "the service" + (f", at {format_size(memory)}" if memory != spec.memory else ""),
            "cpus": "affinity" if cpus > spec.cpus else "the service" + (f", at {cpus}" if cpus < spec.cpus else ""),
            "network": "the service",
        }

    async def end(self) -> None:
        self._renewing.cancel()
        try:
            async with asyncio.timeout(_KILL_TIMEOUT):
                await self.sandbox.kill()
        except Exception as error:
            name, problem = one_line(self.sandbox.sandbox_id), _describe(error)
            _logger.warning(
                "The hosted sandbox %s was not killed (%s). It ends within %d s.", name, problem, self._seconds
            )

    async def _renew(self) -> None:
        """Often enough that several renewals in a row may fail."""
        while True:
            await asyncio.sleep(self._seconds / 6)
            try:
                await self.sandbox.set_timeout(self._seconds, request_timeout=self._seconds / 3)
                self.renewal_problem = ""
            except e2b.SandboxNotFoundException:
                return
            except Exception as error:
                self.renewal_problem = _describe(error)


class CommandPump(streams.Pump):
    """Carries the channel over a command's stdin and stdout."""

    def __init__(self, on_end: Callable[[BaseException | None], None]) -> None:
        """`on_end` hears why the command or the way to it ended, before the stream closes."""
        super().__init__()
        self._on_end = on_end
        self._unfinished = ""
        self._was_greeted = False
        self._carrying: asyncio.Task[None] | None = None

    async def open(self, sandbox: e2b.AsyncSandbox, command: str) -> None:
        handle = await sandbox.commands.run(
            command,
            background=True,
            user="user",
            stdin=True,
            timeout=0,
            on_stdout=self._decode,
            on_stderr=lambda text: self.keep_stderr(text.encode(errors="replace")),
            retain_output=False,
        )
        self._carrying = runtime.current().spawn(self._carry(handle))
        await asyncio.sleep(0)  # a task that is cancelled before it has begun would not clean up

    async def stop(self) -> None:
        if self._carrying:
            self._carrying.cancel()
            await asyncio.wait([self._carrying])
        self.close()

    async def _carry(self, handle: "e2b.AsyncCommandHandle[Any]") -> None:
        # No request is repeated, since it may have arrived.
        sending = asyncio.create_task(self.forward(handle.send_stdin, _MOST_PER_REQUEST))
        receiving = asyncio.create_task(handle.wait())
        try:
            await asyncio.wait([sending, receiving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done() and sending.exception():  # the command's own end, if it comes, says more
                await asyncio.wait([receiving], timeout=2)
            self._on_end((receiving if receiving.done() else sending).exception())
        finally:
            self.finish()
            sending.cancel()
            await handle.disconnect()
            await asyncio.gather(sending, receiving, return_exceptions=True)

    async def _decode(self, text: str) -> None:
        """The SDK reads no more until this returns, and ends the command's stream if it raises."""
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        if len(self._unfinished) > _LONGEST_LINE:
            raise ValueError("it sent a line that is too long")
        for line in lines:
            if self._was_greeted:
                await self.deliver(base64.b64decode(line, validate=True))
            else:
                self._was_greeted = line.endswith(GREETING)


def _describe(error: BaseException) -> str:
    return one_line(str(error) or type(error).__name__).rstrip(".")
