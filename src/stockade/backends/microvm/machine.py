"""A running VM, whichever monitor runs it."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

from stockade.backends.base import Instance, Spec
from stockade.backends.microvm.init.connect import BOOTED
from stockade.backends.microvm.monitor import Monitor
from stockade.backends.microvm.plan import Plan
from stockade.backends.shared import handshake
from stockade.backends.shared.arguments import one_line
from stockade.errors import BackendUnavailable
from stockade.protocol import wire

TIMEOUT = 300  # an emulated boot that preloads pandas, on a busy host
_LONGEST_ANSWER = 4096


class Machine(Instance):
    """Its life: `load`, unless a snapshot has been through it; then `release` and `destroy`."""

    def __init__(
        self, backend: str, monitor: Monitor, channel: socket.socket, control: socket.socket, emulated: bool = False
    ) -> None:
        self.backend = backend
        self._vcpus = "emulated vCPUs" if emulated else "vCPUs"
        self.stream = channel
        self.host_pid = monitor.pid
        self._monitor = monitor
        self._control = control
        self._ended_by_memory = False

    async def await_boot(self) -> None:
        for line in (self.stream, self._control):
            if await asyncio.get_running_loop().sock_recv(line, 1) != BOOTED:
                raise BackendUnavailable("The VM ended as it booted. Check the kernel, and that the image has Python.")

    async def load(self, plan: Plan) -> None:
        await self.await_boot()
        await handshake.load(self.stream, plan.parcel, TIMEOUT)

    async def release(self, spec: Spec) -> None:
        limits = {"cpus": spec.cpus, "processes": spec.processes, "max_file_size": spec.max_file_size}
        await self._order(**limits, disk=(spec.room_for_files, spec.most_files), paths=spec.paths)
        # Only now is the VM known to be running, so that the time is not stale when it arrives.
        await self._order(entropy=os.urandom(64).hex(), now=time.time_ns())
        await handshake.release(self.stream)
        self.limits = {
            "memory": "VM size, guest kernel",
            "cpus": f"{self._vcpus}, guest kernel" if spec.cpus % 1 else self._vcpus,
            "processes": "guest kernel",
            "disk": "tmpfs",
            "max_file_size": "rlimit",
        }

    def memory_kills(self) -> int:
        """While the supervisor lives it does the counting. Init speaks only once the supervisor has died."""
        with contextlib.suppress(OSError):
            self._ended_by_memory |= _parsed(self._control.recv(_LONGEST_ANSWER)).get("memory_kill") is True
        return int(self._ended_by_memory)

    async def destroy(self) -> None:
        try:
            await self._monitor.kill()
        finally:
            self._control.close()

    @contextlib.asynccontextmanager
    async def starting(self, timeout: float = TIMEOUT) -> AsyncIterator[None]:
        """Gives the steps inside a deadline, and destroys the VM if they fail."""
        try:
            async with guarded(self._monitor, timeout):
                yield
        except BaseException:
            self.stream.close()
            self._control.close()
            raise

    async def _order(self, **order: object) -> None:
        loop = asyncio.get_running_loop()
        await loop.sock_sendall(self._control, wire.dumps(order) + b"\n")
        answer = _parsed(await read_line(self._control))
        if "done" not in answer:
            problem = one_line(answer.get("problem", "it ended"))
            raise BackendUnavailable(f"The VM could not apply the policy: {problem}.")


@contextlib.asynccontextmanager
async def guarded(monitor: Monitor, timeout: float = TIMEOUT) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout):
            yield
    except BaseException as error:
        await monitor.kill()
        if isinstance(error, TimeoutError):
            problem = f"The VM did not start in {timeout:g} s."
        elif isinstance(error, OSError):
            problem = f"The VM's monitor failed: {error}."
        elif isinstance(error, BackendUnavailable):
            problem = str(error)
        else:
            raise
        raise BackendUnavailable(f"{problem} Its last output: {monitor.last_words() or 'none'}") from error


async def read_line(line: socket.socket) -> bytes:
    """Takes nothing beyond the newline, which is missing if the other side ended or went on for too long."""
    text = b""
    while not text.endswith(b"\n") and len(text) < _LONGEST_ANSWER:
        if not (more := await asyncio.get_running_loop().sock_recv(line, 1)):
            break
        text += more
    return text


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        return dict(wire.loads(line))
    except (TypeError, ValueError):
        return {}
