"""The native backend's entry point. It imports on every system; what it starts needs Linux."""

import asyncio
import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from stockade.backends.base import Backend, Instance, Spec
from stockade.errors import BackendUnavailable, CannotIsolate

if TYPE_CHECKING:
    from stockade.backends.native.jails import Jail
    from stockade.backends.shared.leases import Leases

# For a sandbox to be built, in a jail that may have stalled and then in a new one.
_BUILD_TIMEOUTS = (10, 60)

# By process: a caller that forks must not touch its parent's jails, nor let them be collected.
_caches: dict[int, "Leases[Jail]"] = {}


@dataclass(frozen=True)
class NativeBackend(Backend):
    """Linux namespaces, seccomp, Landlock and cgroups. `spares` sandboxes are kept ready for each policy."""

    name: ClassVar[str] = "native"
    takes_image: ClassVar[bool] = False

    async def start(self, spec: Spec) -> Instance:
        if sys.platform != "linux":
            raise CannotIsolate("The native backend needs Linux. Use Docker or Podman, or run Stockade in WSL 2.")
        from stockade.backends.native.instance import NativeInstance
        from stockade.backends.native.jails import Jail
        from stockade.backends.shared import packages, view
        from stockade.backends.shared.leases import Leases

        if spec.desktop:
            view.require_desktop()
        cache = _caches.get(os.getpid()) or _caches.setdefault(os.getpid(), Leases())
        package_set = None if spec.packages is None else await packages.ensure(spec.packages)
        hidden = view.to_hide(spec.private_folders)
        programs = view.not_yet_shown(spec.shown, spec.unshown, hidden, package_set)
        key = spec.preload, hidden, package_set, spec.desktop, spec.cgroup, programs
        try:
            for timeout in _BUILD_TIMEOUTS:
                lease = await cache.lease(
                    key, lambda: Jail(spec.preload, spec.private_folders, package_set, spec.desktop, programs)
                )
                instance = NativeInstance(lease, spec)
                try:
                    async with asyncio.timeout(timeout):
                        await instance.build()
                    return instance
                except TimeoutError:
                    lease.held.has_stalled = True
                    await instance.destroy()
                except BaseException:
                    await instance.destroy()
                    raise
        except OSError as error:
            raise BackendUnavailable(f"The sandbox could not be started: {error}. Run `stockade doctor`.") from error
        raise BackendUnavailable(
            f"The sandbox was not built in {timeout} s. The host may be overloaded, or `cpus` too low."
        )

    async def shut_down(self) -> None:
        if cache := _caches.get(os.getpid()):
            await cache.clear()


def main(settings: dict[str, Any]) -> NoReturn:
    """On a cluster's node, this backend runs under the node agent, which arrives in the same bundle."""
    from stockade.backends.shared.node_agent import node

    node.run(NativeBackend(), settings)
