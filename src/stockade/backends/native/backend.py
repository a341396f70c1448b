"""The native backend's entry point. It imports on every system; what it starts needs Linux."""

import contextlib
import os
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from stockade import runtime
from stockade.backends.base import Backend, Instance, Spec
from stockade.errors import CannotIsolate, StockadeError

if TYPE_CHECKING:
    from stockade.backends.native.jails import Jail
    from stockade.backends.shared.leases import Leases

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
        from stockade.backends.shared import packages, view

        if spec.desktop:
            view.require_desktop()
        package_set = None if spec.packages is None else await packages.ensure(spec.packages)
        return await _jails().start(*_jail_for(spec, package_set), lambda lease: NativeInstance(lease, spec))

    async def load_ahead(self, spec: Spec) -> None:
        """Starts the jail that `spec` needs, and does not wait for it. Any failure shows again in start()."""
        runtime.current().at_exit.append(self.shut_down)
        with contextlib.suppress(StockadeError, OSError):
            await _jails().load_ahead(*_jail_for(spec, None))

    async def shut_down(self) -> None:
        if cache := _caches.get(os.getpid()):
            await cache.clear()


def _jails() -> "Leases[Jail]":
    from stockade.backends.shared.leases import Leases

    return _caches.get(os.getpid()) or _caches.setdefault(os.getpid(), Leases())


def _jail_for(spec: Spec, package_set: str | None) -> tuple[Hashable, Callable[[], "Jail"]]:
    """What sandboxes must have in common to share one, and how to make it."""
    from stockade.backends.native.jails import Jail
    from stockade.backends.shared import view
    from stockade.jail.orders import Loads

    hidden = view.to_hide(spec.private_folders)
    programs = view.not_yet_shown(spec.shown, spec.unshown, hidden, package_set)
    loads = Loads(spec.preload, spec.learned, spec.use)
    key = loads, hidden, package_set, spec.desktop, spec.cgroup, programs
    return key, lambda: Jail(loads, spec.private_folders, package_set, spec.desktop, programs)


def main(settings: dict[str, Any]) -> NoReturn:
    """On a cluster's node, this backend runs under the node agent, which arrives in the same bundle."""
    from stockade.backends.shared.node_agent import node

    node.run(NativeBackend(), settings)
