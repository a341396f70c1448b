"""One native sandbox: asks a jail for it, and destroys it."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket

from stockade import open_files, runtime
from stockade.backends.base import Copy, Spec
from stockade.backends.native import layers
from stockade.backends.native.jails import Jail
from stockade.backends.shared import anchor, size, view
from stockade.backends.shared.leases import Lease
from stockade.backends.shared.limits import LimitedInstance
from stockade.errors import BackendUnavailable, PolicyError, in_words
from stockade.jail.orders import BUILT, Handles, MountPoint, SandboxOrder, Scratch
from stockade.jail.rootfs import is_within
from stockade.linux import descriptors, host, syscalls_unsafe
from stockade.linux.watchdog import Watchdog
from stockade.policy import Mount
from stockade.protocol.messages import Settings
from stockade.protocol.wire import Descriptor

_TEARDOWN_TIMEOUT = 10


class NativeInstance(LimitedInstance):
    backend = "native"
    shows_host = True

    def __init__(self, lease: Lease[Jail], spec: Spec) -> None:
        super().__init__(spec)
        self._lease = lease
        self._supervisor = -1
        self._is_built = False
        self._mounted: list[os.stat_result] = []
        self._host_before = self._host_now()
        # A mount inside another comes off when the host replaces the folder that it covers.
        pairs = itertools.permutations(spec.mounts, 2)
        self.notices_changed_mounts = not any(is_within(inner.guest, outer.guest) for inner, outer in pairs)

    async def build(self) -> None:
        spec, jail = self._spec, self._lease.held
        self._choose_holders(jail.cgroups, disk="tmpfs")
        self._refuse_overlapping_mounts()
        host.require_descriptors_for(self._lease.users)
        self.stream, theirs = socket.socketpair()
        self.stream.setblocking(False)
        open_files.make_room(self.stream.fileno())
        given = [channel := Descriptor(theirs.detach())]
        try:
            self.handover, theirs = descriptors.message_pair()
            given.append(handover := Descriptor(theirs.detach()))
            self.handover.setblocking(False)
            self.handover.shutdown(socket.SHUT_RD)
            self._cgroup = jail.cgroups.create(spec.memory, spec.cpus)
            given += (cgroups := list(map(Descriptor, self._cgroup.open_entrances())))
            mounts = []
            for mount in spec.mounts:
                given.append(tree := await jail.fetch(mount.host, mount.writable))
                self._mounted.append(os.fstat(tree))
                mounts.append(MountPoint(mount.guest, os.path.isdir(mount.host), mount.writable, tree))
            for copy in spec.copies:
                given += filter(None, [overlay := await self._overlay(copy)])
                mounts.append(MountPoint(copy.guest, True, copy.writable, overlay, is_shared=False))
            mounts.sort(key=lambda mount: mount.path)
            scratch = Scratch(spec.room_for_files, spec.most_files, spec.listed_folders)
            limits = self._limits(is_on_disk=bool(self.overlaid))
            shown = size.describe(spec.memory, spec.cpus, limits.cores, self._cgroup.folders)
            await jail.request_sandbox(
                SandboxOrder(channel, handover, cgroups, scratch, mounts, limits, shown, self._settings())
            )
        finally:
            descriptors.close_all(given)
        verdict, received = await anchor.receive(self.stream, 1)
        if verdict != BUILT:
            problem = self.stream.recv(4096).decode(errors="replace") if verdict else "it died at once"
            raise BackendUnavailable(f"The sandbox could not be built: {problem}. Run `stockade doctor`.")
        handles = Handles(*received)
        self._supervisor = handles.first_process
        self._start_watching(Watchdog, handles.proc, handles.scratch)
        await anchor.readable(self.stream.fileno())  # its greeting, which shows that the fork server answers too
        self._is_built = True

    async def _overlay(self, copy: Copy) -> Descriptor | None:
        """None where the folder has to be copied in instead. On a cluster's node it always has, and has no `host`."""
        jail = self._lease.held
        if self._spec.strict_limits and copy.writable:
            self.no_overlay = "strict_limits is set, and an overlay's size can only be watched"
        elif copy.host:
            try:
                folder = await runtime.in_thread(lambda: layers.prepare(copy, jail.guest_id))
                tree = await jail.fetch(copy.host, copy.writable, folder)
            except (OSError, BackendUnavailable) as error:
                self.no_overlay = f"an overlay was refused ({in_words(error).rstrip('.')})"
            else:
                self.overlaid = [*self.overlaid, copy.guest]
                self.limits = {**self.limits, "disk": "tmpfs, and a watchdog for the project's changes"}
                return tree
        return None

    async def open_read_only(self, path: str) -> int:
        tree = await self._lease.held.fetch(path, writable=False, is_for_guest=False)
        try:
            return os.open(f"/proc/self/fd/{tree}", os.O_RDONLY | os.O_NONBLOCK)
        finally:
            os.close(tree)

    def expect_stillness(self, is_frozen: bool) -> None:
        if self._watchdog:
            self._watchdog.keeps_stopped = is_frozen

    def is_stale(self) -> bool:
        if not self._lease.held.is_usable or (now := self._host_now()) is None or now != self._host_before:
            return True
        return [each[:2] for each in now[1]] != [(each.st_dev, each.st_ino) for each in self._mounted]

    def _host_now(self) -> tuple[bytes, list[tuple[int, ...]]] | None:
        """What decides how the mounts come out: the host's own mounts, and the folder at each path and its rights."""
        paths = [mount.host for mount in self._spec.mounts]
        if not paths:
            return b"", []
        with contextlib.suppress(OSError), open("/proc/self/mountinfo", "rb") as table:
            if all(os.path.realpath(path) == path for path in paths):
                found = map(os.stat, paths)
                return table.read(), [
                    (each.st_dev, each.st_ino, each.st_uid, each.st_gid, each.st_mode) for each in found
                ]
        return None

    async def destroy(self) -> None:
        self._stop_watching()
        if self.handover:
            self.handover.close()
        if self._supervisor >= 0:
            with contextlib.suppress(ProcessLookupError):
                syscalls_unsafe.pidfd_send_signal(self._supervisor, signal.SIGKILL)
            # The first process of a PID namespace is the last to end.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TEARDOWN_TIMEOUT):
                    await anchor.readable(self._supervisor)
            os.close(self._supervisor)
        if hasattr(self, "stream") and not self._is_built:
            # Closing alone would not end a half-built sandbox, if a process that the caller forked holds a copy.
            with self.stream, contextlib.suppress(OSError):
                self.stream.shutdown(socket.SHUT_RDWR)
        try:
            await self._remove_cgroup()
        finally:
            self._lease.release()

    def _refuse_overlapping_mounts(self) -> None:
        mounts: list[Mount | Copy] = [*self._spec.mounts, *self._spec.copies]
        binds = self._lease.held.view.binds
        for mount in mounts:
            nearest = max((each for each in binds if is_within(mount.guest, each)), key=len, default=None)
            for shown, source in binds.items():  # one with no source is an empty folder, as /usr/src is
                if source and (is_within(shown, mount.guest) or shown == nearest):
                    if source == os.path.normpath(
                        os.path.join(mount.host or mount.guest, os.path.relpath(shown, mount.guest))
                    ):
                        continue  # the mount brings the same files along
                    raise PolicyError(f"mounts: {mount.guest} overlaps {shown}, which the sandbox's Python needs.")

    def _settings(self) -> Settings:
        spec, jail = self._spec, self._lease.held
        unchanging = [*(each.guest for each in spec.mounts if not each.writable), *jail.view.covered, *self.overlaid]
        return Settings(view.environment(spec.cpus, jail.package_set), spec.cpus, unchanging)
