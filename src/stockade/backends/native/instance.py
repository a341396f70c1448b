"""One native sandbox: asks a template for it, and destroys it."""

import asyncio
import contextlib
import os
import signal
import socket
from typing import Any

from stockade.backends.base import Spec
from stockade.backends.native import host, view, waiting
from stockade.backends.native.jail import construction
from stockade.backends.native.jail.rootfs import is_within
from stockade.backends.native.limits import LimitedInstance
from stockade.backends.native.templates import Lease
from stockade.backends.native.watchdog import Watchdog
from stockade.errors import BackendUnavailable, PolicyError
from stockade.guest import descriptors, linux_unsafe

_TEARDOWN_PATIENCE = 10


class NativeInstance(LimitedInstance):
    backend = "native"

    def __init__(self, lease: Lease, spec: Spec) -> None:
        super().__init__(spec)
        self._lease = lease
        self._supervisor = -1

    async def build(self) -> None:
        spec, template = self._spec, self._lease.template
        self._choose_holders(template.cgroups, disk="tmpfs")
        self._refuse_overlapping_mounts()
        host.require_descriptors_for(self._lease.users)
        self.stream, theirs = socket.socketpair()
        self.stream.setblocking(False)
        host.make_room_for_descriptors(self.stream.fileno())
        given = [theirs.detach()]
        try:
            self._cgroup = template.cgroups.create(spec.memory, spec.cpus)
            given += self._cgroup.open_entrances()
            request = self._request(cgroups=len(given) - 1)
            for mount in spec.mounts:
                given.append(await template.fetch(mount))
            await template.request_sandbox(request, given)
        finally:
            descriptors.close_all(given)
        verdict, handles = await waiting.receive(self.stream, 1)
        if verdict != construction.BUILT:
            problem = self.stream.recv(4096).decode(errors="replace") if verdict else "it died at once"
            raise BackendUnavailable(f"The sandbox could not be built: {problem}. Run `stockade doctor`.")
        self._supervisor, proc, scratch = handles
        self._start_watching(Watchdog, proc, scratch)

    async def destroy(self) -> None:
        self._stop_watching()
        if self._supervisor >= 0:
            with contextlib.suppress(ProcessLookupError):
                linux_unsafe.pidfd_send_signal(self._supervisor, signal.SIGKILL)
            # The first process of a PID namespace is the last to end.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TEARDOWN_PATIENCE):
                    await waiting.readable(self._supervisor)
            os.close(self._supervisor)
        elif hasattr(self, "stream"):
            # Closing alone would not end a half-built sandbox, if a process that the caller forked holds a copy.
            with self.stream, contextlib.suppress(OSError):
                self.stream.shutdown(socket.SHUT_RDWR)
        try:
            await self._remove_cgroup()
        finally:
            self._lease.release()

    async def _remove_cgroup(self) -> None:
        """A sandbox that was called off as it was built ends by itself, a moment later."""
        pause = 0.001
        # One that stays busy goes with the template's tree.
        while not self._cgroup.remove() and pause < _TEARDOWN_PATIENCE:
            await asyncio.sleep(pause)
            pause *= 2

    def _refuse_overlapping_mounts(self) -> None:
        for mount in self._spec.mounts:
            for shown, source in self._lease.template.view["binds"].items():
                if source and (is_within(shown, mount.guest) or is_within(mount.guest, shown)):
                    if source == os.path.join(mount.host, os.path.relpath(shown, mount.guest)):
                        continue  # the mount brings the same files along
                    raise PolicyError(f"mounts: {mount.guest} overlaps {shown}, which the sandbox's Python needs.")

    def _request(self, cgroups: int) -> dict[str, Any]:
        spec = self._spec
        # An outer bound on each process, should the watchdog be late. Thread stacks and libraries count in it.
        data = spec.memory + spec.processes * (8 << 20) + (1 << 30)
        return {
            "cgroups": cgroups,
            "disk": (spec.room_for_files, spec.most_files),
            "paths": spec.listed_folders,
            "mounts": [(each.guest, os.path.isdir(each.host), each.writable) for each in spec.mounts],
            "limits": {
                "processes": spec.processes,
                "max_file_size": spec.max_file_size,
                "data": data if self.limits["memory"] == "watchdog" else None,
                "cores": self._pick_cores(),
            },
            "settings": {
                "env": view.environment(spec.cpus, self._lease.template.package_set),
                "cpus": spec.cpus,
                "unchanging": [
                    *(each.guest for each in spec.mounts if not each.writable),
                    *self._lease.template.view["covered"],
                ],
            },
        }
