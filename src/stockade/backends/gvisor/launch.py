"""The caller's handle on one sandbox's anchor, porter and runsc."""

import asyncio
import contextlib
import functools
import os
import signal
import socket
from collections.abc import Sequence
from typing import Any

from stockade.backends.shared import anchor
from stockade.backends.shared.arguments import one_line
from stockade.errors import BackendUnavailable
from stockade.jail.orders import RemoveAtExit
from stockade.linux import descriptors, host, syscalls_unsafe
from stockade.linux.descriptors import in_memory
from stockade.protocol import bundle, wire

JAIL = "stockade.backends.gvisor.jail"
_TEARDOWN_TIMEOUT = 10


class Launch:
    """Must be made on a thread that lasts: the kernel kills the anchor when the thread that started it ends."""

    def __init__(self, launcher: Sequence[str]) -> None:
        self._porter_handle = self._runsc_handle = -1
        self._may_be_running = False
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            self._log = ours.enter_context(open(syscalls_unsafe.memfd_create("stockade-log"), "rb", buffering=0))
            self._control, their_control = _line(ours, theirs)
            self._porter, their_porter = _line(ours, theirs)
            given = their_control, their_porter
            self._anchor = anchor.start(launcher, _bundle(), f"{JAIL}.anchor", given, self._log.fileno())
            self._held = ours.pop_all()
        self.anchor = self._anchor.pid

    async def porter(self) -> int:
        message, (self._porter_handle,) = await self._hear()
        self._held.callback(os.close, self._porter_handle)
        return int(message["porter"])

    async def leave_to_porter(self, cgroups: Sequence[str]) -> None:
        await anchor.send_message(self._porter, RemoveAtExit(cgroups))

    async def fetch(self, path: str, writable: bool = False, guest_id: int | None = None) -> int:
        return await anchor.fetch(self._porter, path, writable, guest_id)

    async def run(self, order: dict[str, Any], given: Sequence[int]) -> tuple[int, int]:
        """Starts runsc. Gives the /proc of its PID namespace, and the scratch space."""
        written = in_memory(wire.dumps(order))
        self._may_be_running = True
        try:
            await anchor.send(self._control, b"!", [written, *given])
        finally:
            os.close(written)
        _, (self._runsc_handle, proc, scratch) = await self._hear()
        self._held.callback(os.close, self._runsc_handle)
        return proc, scratch

    def last_words(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return one_line(os.pread(self._log.fileno(), 1000, max(0, size - 1000)))

    async def end_runsc(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        if self._may_be_running and self._runsc_handle < 0:  # cancelled with the answer on its way
            with contextlib.suppress(BackendUnavailable, TimeoutError):
                async with asyncio.timeout(_TEARDOWN_TIMEOUT):
                    _, handles = await self._hear()
                    self._runsc_handle = handles[0]
                    self._held.callback(descriptors.close_all, handles)
        # The first process of a PID namespace is the last to end.
        await _kill(self._runsc_handle)

    async def end(self) -> None:
        """Ends the porter too, so the cgroups are now the caller's to remove."""
        await _kill(self._porter_handle)
        # Closing would not do, since a process that the caller forked may hold a copy.
        with contextlib.suppress(OSError):
            self._porter.shutdown(socket.SHUT_RDWR)
        with self._held:
            if self._anchor.poll() is None:
                handle = syscalls_unsafe.pidfd_open(self.anchor)
                self._held.callback(os.close, handle)
                # It ends by itself once it has reaped the other two.
                if not await _ended(handle):
                    await _kill(handle)
                self._anchor.poll()

    async def _hear(self) -> tuple[dict[str, Any], list[int]]:
        payload, given = await anchor.receive(self._control)
        if given:
            return wire.loads(payload), given
        self._may_be_running = False
        if not payload:
            raise BackendUnavailable(f"The sandbox died as it was built. Run `stockade doctor`. {self.last_words()}")
        message = wire.loads(payload)
        if "refused" in message:
            raise BackendUnavailable(
                f"gVisor cannot be confined here ({message['problem']}). {host.cure(message['refused'])}"
            )
        raise BackendUnavailable(f"The sandbox could not be built: {message['problem']}. Run `stockade doctor`.")


def _line(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[socket.socket, int]:
    near, far = descriptors.message_pair()
    near.setblocking(False)
    return ours.enter_context(near), theirs.enter_context(far).fileno()


async def _kill(handle: int) -> None:
    if handle >= 0:
        with contextlib.suppress(ProcessLookupError):
            syscalls_unsafe.pidfd_send_signal(handle, signal.SIGKILL)
        await _ended(handle)


async def _ended(handle: int) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_TEARDOWN_TIMEOUT):
            await anchor.readable(handle)
            return True
    return False


@functools.cache
def _bundle() -> bytes:
    return bundle.pack([*bundle.JAIL, JAIL])
