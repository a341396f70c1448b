"""One gVisor sandbox: starts its anchor and runsc, holds its limits, and ends them."""

import asyncio
import contextlib
import functools
import marshal
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from typing import TypeVar

from stockade import open_files, runtime
from stockade.backends.base import Spec
from stockade.backends.gvisor.anchor import HelperStarted, NotBuilt, Progress, RunscOrder, RunscStarted
from stockade.backends.gvisor.runsc import Runsc, configuration
from stockade.backends.gvisor.watchdog import PtraceWatchdog, SentryWatchdog
from stockade.backends.shared import anchor, handshake, layout
from stockade.backends.shared.arguments import one_line
from stockade.backends.shared.limits import GET_CGROUPS, LimitedInstance
from stockade.errors import BackendUnavailable
from stockade.jail.orders import MountPoint, Refused, RemoveAtExit
from stockade.linux import cgroups, descriptors, filters, host, syscalls_unsafe
from stockade.protocol import bundle, wire
from stockade.protocol.wire import Descriptor

T = TypeVar("T", HelperStarted, RunscStarted)

_ANCHOR, _INSIDE = "stockade.backends.gvisor.anchor", "stockade.backends.gvisor.inside"
_FILTERS = ("allowlist", "refusals", "sandbox", "first_process")
_PROGRESS = wire.Reader[Progress](Progress)


class GvisorInstance(LimitedInstance):
    backend = "gvisor"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._anchor: subprocess.Popen[bytes] | None = None
        self._held = contextlib.ExitStack()
        self._tree = cgroups.Tree()
        self._helper_pidfd = self._runsc_pidfd = -1
        self._awaits_runsc = False

    async def build(self, runsc: Runsc, platform: str | None, image: str) -> None:
        """Run it on a thread that lasts: the kernel kills the anchor when the thread that started it ends."""
        launcher, code = await runtime.in_thread(lambda: (cgroups.launcher(), _guest_code(self._spec)))
        self.host_pid, self.no_ctrl_c = self._start_anchor(launcher), runsc.no_ctrl_c
        await self._make_cgroup(self.host_pid, in_scope=bool(launcher))
        self.stream, theirs = socket.socketpair()
        try:
            with theirs:
                self.stream.setblocking(False)
                open_files.make_room(self.stream.fileno())
                await self._start_runsc(runsc, platform, image, Descriptor(theirs.fileno()))
            await self._load_guest(code)
        except BaseException:
            self.stream.close()
            raise

    async def destroy(self) -> None:
        self._stop_watching()
        with self._held:
            if self._anchor:
                await self._end_runsc()
                self._remove_cgroups()  # while the mount helper is still there to do it, should we die
                await self._end_anchor(self._anchor)
        self._remove_cgroups()  # again for cgroup v2, where the anchor was in the tree

    def _start_anchor(self, launcher: Sequence[str]) -> int:
        self._log = syscalls_unsafe.memfd_create("stockade-log")
        self._held.callback(os.close, self._log)
        self._control, their_control = map(self._held.enter_context, descriptors.message_pair())
        self._helper, their_helper = map(self._held.enter_context, descriptors.message_pair())
        self._control.setblocking(False)
        self._helper.setblocking(False)
        with their_control, their_helper:
            given = their_control.fileno(), their_helper.fileno()
            self._anchor = anchor.start(launcher, _anchor_code(), _ANCHOR, given, self._log)
        return self._anchor.pid

    async def _make_cgroup(self, anchor_pid: int, in_scope: bool) -> None:
        helper_pid, self._helper_pidfd = await self._receive(HelperStarted)
        self._held.callback(os.close, self._helper_pidfd)
        tree = self._tree = cgroups.plan(anchor_pid, in_scope)
        self._choose_holders(tree, disk="tmpfs, and as much again for /dev/shm")
        await anchor.send_message(self._helper, RemoveAtExit(list(tree.folders.values())))
        cgroups.establish(tree, anchor_pid, helper_pid, in_scope)
        self._cgroup = tree.create(self._spec.memory, self._spec.cpus)

    async def _start_runsc(self, runsc: Runsc, platform: str | None, image: str, channel: Descriptor) -> None:
        spec, guest_id = self._spec, host.guest_id()
        entrances = list(map(Descriptor, self._cgroup.open_entrances()))
        opened: list[int] = [*entrances]
        try:
            opened.append(program := await anchor.fetch(self._helper, runsc.path, False, None))
            opened.append(root := await anchor.fetch(self._helper, image, False, None))
            mounts = []
            for mount in spec.mounts:
                opened.append(tree := await anchor.fetch(self._helper, mount.host, mount.writable, guest_id))
                mounts.append(MountPoint(mount.guest, os.path.isdir(tree), mount.writable, tree))
            order = RunscOrder(
                channel=channel,
                cgroups=entrances,
                runsc=program,
                image=root,
                mounts=mounts,
                scratch=layout.scratch(spec),
                added_files=runsc.added_files(),
                guest_id=guest_id,
                cores=self._pick_cores(),
                flags=runsc.flags(platform),
                configuration=wire.dumps(configuration(spec)),
            )
            given: list[int] = []
            opened.append(order_file := descriptors.in_memory(marshal.dumps(wire.to_plain(order, given))))
            self._awaits_runsc = True
            await anchor.send(self._control, b"!", [*given, order_file])
        finally:
            descriptors.close_all(opened)
        self._runsc_pidfd, proc, scratch = await self._receive(RunscStarted)
        self._held.callback(os.close, self._runsc_pidfd)
        self._start_watching(PtraceWatchdog if runsc.uses_ptrace(platform) else SentryWatchdog, proc, scratch)

    async def _load_guest(self, code: bytes) -> None:
        try:
            await handshake.load(self.stream, code)
        except BackendUnavailable as error:
            if self.memory_kills():
                raise BackendUnavailable(
                    "The sandbox ran out of `memory` as it started. gVisor's kernel counts against it, so raise it."
                ) from error
            if words := self._last_output():
                raise BackendUnavailable(f"runsc did not start the sandbox: {words} Run `stockade doctor`.") from error
            raise
        if isinstance(self._watchdog, SentryWatchdog) and not self._watchdog.watch_guest():
            raise BackendUnavailable(f"With no cgroup here, `memory` cannot be held under this runsc. {GET_CGROUPS}")
        await handshake.release(self.stream)

    async def _receive(self, expected: type[T]) -> T:
        payload, given = await anchor.receive(self._control)
        self._awaits_runsc = False
        if not payload:
            raise BackendUnavailable(f"The sandbox died as it was built. Run `stockade doctor`. {self._last_output()}")
        message = _PROGRESS.decode(payload, given)
        if isinstance(message, Refused):
            raise BackendUnavailable(
                f"gVisor cannot be confined here ({message.problem}). {host.cure(message.errno, message.problem)}"
            )
        if isinstance(message, NotBuilt):
            raise BackendUnavailable(f"The sandbox could not be built: {message.problem}. Run `stockade doctor`.")
        assert isinstance(message, expected)
        return message

    def _last_output(self) -> str:
        return one_line(os.pread(self._log, 1000, max(0, os.fstat(self._log).st_size - 1000)))

    async def _end_runsc(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        if self._awaits_runsc:  # cancelled with the answer on its way
            with contextlib.suppress(BackendUnavailable, TimeoutError):
                async with asyncio.timeout(anchor.TEARDOWN_TIMEOUT):
                    started = await self._receive(RunscStarted)
                    self._runsc_pidfd = started.pidfd
                    self._held.callback(descriptors.close_all, started)
        # The first process of a PID namespace is the last to end.
        await _kill(self._runsc_pidfd)

    async def _end_anchor(self, process: subprocess.Popen[bytes]) -> None:
        await _kill(self._helper_pidfd)
        # Closing would not do, since a process that the caller forked may hold a copy.
        with contextlib.suppress(OSError):
            self._helper.shutdown(socket.SHUT_RDWR)
        if process.poll() is None:
            pidfd = syscalls_unsafe.pidfd_open(process.pid)
            self._held.callback(os.close, pidfd)
            # It ends by itself once it has reaped runsc and the mount helper.
            if not await anchor.wait_for_exit(pidfd):
                await _kill(pidfd)
            process.poll()

    def _remove_cgroups(self) -> None:
        for top in set(self._tree.folders.values()):
            descriptors.remove_cgroup_tree(top)


async def _kill(pidfd: int) -> None:
    if pidfd >= 0:
        with contextlib.suppress(ProcessLookupError):
            syscalls_unsafe.pidfd_send_signal(pidfd, signal.SIGKILL)
        await anchor.wait_for_exit(pidfd)


@functools.cache
def _anchor_code() -> bytes:
    return bundle.pack([*bundle.JAIL, _ANCHOR])


def _guest_code(spec: Spec) -> bytes:
    # A pids cgroup would count gVisor's own threads, and reaching it kills the whole sandbox.
    rlimits = {"RLIMIT_NPROC": spec.processes}
    order = handshake.standalone_order(spec, rlimits=rlimits, filters=[*map(filters.program, _FILTERS)])
    return handshake.parcel(order, _INSIDE, also=(_INSIDE,))
