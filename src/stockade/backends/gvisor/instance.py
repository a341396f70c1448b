"""One gVisor sandbox: its limits, its start and its end."""

import socket
from typing import Any

from stockade import runtime
from stockade.backends.base import Spec
from stockade.backends.gvisor import oci
from stockade.backends.gvisor.launch import JAIL, Launch
from stockade.backends.gvisor.runsc import Runsc
from stockade.backends.gvisor.watchdog import PtraceWatchdog, SentryWatchdog
from stockade.backends.shared import handshake
from stockade.backends.shared.limits import GET_CGROUPS, LimitedInstance
from stockade.errors import BackendUnavailable
from stockade.linux import cgroups, descriptors, host, seccomp
from stockade.linux.descriptors import remove_cgroup_tree

_FILTERS = ("allowlist", "refusals", "sandbox", "first_process")


class GvisorInstance(LimitedInstance):
    backend = "gvisor"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._launch: Launch | None = None
        self._tree = cgroups.Tree()

    async def build(self, runsc: Runsc, platform: str | None, image: str) -> None:
        launcher, parcel = await runtime.in_thread(lambda: (cgroups.launcher(), _parcel(self._spec)))
        launch = self._launch = Launch(launcher)
        self.host_pid, self.no_ctrl_c = launch.anchor, runsc.no_ctrl_c
        await self._make_cgroup(launch, in_scope=bool(launcher))
        self.stream, theirs = socket.socketpair()
        try:
            with theirs:
                self.stream.setblocking(False)
                host.make_room_for_descriptors(self.stream.fileno())
                await self._start_runsc(launch, runsc, platform, image, theirs.fileno())
            await self._load_guest(launch, parcel)
        except BaseException:
            self.stream.close()
            raise

    async def destroy(self) -> None:
        self._stop_watching()
        if self._launch:
            await self._launch.end_runsc()
            # Once while the porter still stands in for us, and again for cgroup v2, where the anchor is in the tree.
            self._remove_cgroups()
            await self._launch.end()
            self._remove_cgroups()

    def _remove_cgroups(self) -> None:
        for top in set(self._tree.folders.values()):
            remove_cgroup_tree(top)

    async def _make_cgroup(self, launch: Launch, in_scope: bool) -> None:
        spec, porter = self._spec, await launch.porter()
        tree = self._tree = cgroups.plan(launch.anchor, in_scope)
        self._choose_holders(tree, disk="tmpfs, and another for /dev/shm")
        await launch.leave_to_porter(list(tree.folders.values()))
        cgroups.establish(tree, launch.anchor, porter, in_scope)
        self._cgroup = tree.create(spec.memory, spec.cpus)

    async def _start_runsc(self, launch: Launch, runsc: Runsc, platform: str | None, image: str, channel: int) -> None:
        spec, guest_id = self._spec, host.guest_id()
        given = self._cgroup.open_entrances()
        try:
            order: dict[str, Any] = {
                "guest_id": guest_id,
                "cgroups": len(given),
                "cores": self._pick_cores(),
                "disk": (spec.room_for_files, spec.most_files),
                "paths": spec.listed_folders or [],
                "mounts": [mount.guest for mount in spec.mounts],
                "files": {path: content.hex() for path, content in runsc.added_files().items()},
                "flags": runsc.flags(platform),
                "oci": oci.configuration(spec),
            }
            given.append(await launch.fetch(runsc.path))
            given.append(await launch.fetch(image))
            for mount in spec.mounts:
                given.append(await launch.fetch(mount.host, mount.writable, guest_id))
            proc, scratch = await launch.run(order, [channel, *given])
        finally:
            descriptors.close_all(given)
        self._start_watching(PtraceWatchdog if runsc.uses_ptrace(platform) else SentryWatchdog, proc, scratch)

    async def _load_guest(self, launch: Launch, parcel: bytes) -> None:
        try:
            await handshake.load(self.stream, parcel)
        except BackendUnavailable as error:
            if self.memory_kills():
                raise BackendUnavailable(
                    "The sandbox ran out of `memory` as it started. gVisor's kernel counts against it, so raise it."
                ) from error
            if words := launch.last_words():
                raise BackendUnavailable(f"runsc did not start the sandbox: {words} Run `stockade doctor`.") from error
            raise
        if isinstance(self._watchdog, SentryWatchdog) and not self._watchdog.watch_guest():
            raise BackendUnavailable(f"With no cgroup here, `memory` cannot be held under this runsc. {GET_CGROUPS}")
        await handshake.release(self.stream)


def _parcel(spec: Spec) -> bytes:
    # A pids cgroup would count gVisor's own threads, and reaching it kills the whole sandbox.
    rlimits = {"RLIMIT_NPROC": spec.processes}
    order = handshake.standalone_order(spec, rlimits=rlimits, filters=[seccomp.filters()[name] for name in _FILTERS])
    inside = f"{JAIL}.inside"
    return handshake.parcel({"order": order}, inside, also=(inside,))
