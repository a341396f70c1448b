"""The native backend's entry point. It imports on every system; what it starts needs Linux."""

import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from stockade.backends.base import Backend, Instance, Spec
from stockade.errors import BackendUnavailable, CannotIsolate

if TYPE_CHECKING:
    from stockade.backends.native.jails import Shelf

# By process: a caller that forks must not touch its parent's jails, nor let them be collected.
_shelves: dict[int, "Shelf"] = {}


@dataclass(frozen=True)
class NativeBackend(Backend):
    """Linux namespaces, seccomp, Landlock and cgroups. `spares` sandboxes are kept ready for each policy."""

    name: ClassVar[str] = "native"
    takes_image: ClassVar[bool] = False

    async def start(self, spec: Spec) -> Instance:
        if sys.platform != "linux":
            raise CannotIsolate("The native backend needs Linux. Use Docker or Podman, or run Stockade in WSL 2.")
        from stockade.backends.native import view
        from stockade.backends.native.instance import NativeInstance
        from stockade.backends.native.jails import Jail, Shelf
        from stockade.backends.shared import packages

        if spec.desktop:
            view.require_desktop()
        shelf = _shelves.get(os.getpid()) or _shelves.setdefault(os.getpid(), Shelf())
        hidden = view.to_hide(spec.private_folders)
        package_set = None if spec.packages is None else await packages.ensure(spec.packages)
        recipe = spec.preload, hidden, package_set, spec.desktop
        try:
            instance = NativeInstance(await shelf.lease((recipe, spec.cgroup), lambda: Jail(*recipe)), spec)
            try:
                await instance.build()
            except BaseException:
                await instance.destroy()
                raise
        except OSError as error:
            raise BackendUnavailable(f"The sandbox could not be started: {error}. Run `stockade doctor`.") from error
        return instance

    async def shut_down(self) -> None:
        if shelf := _shelves.get(os.getpid()):
            await shelf.clear()


def main(settings: dict[str, Any]) -> NoReturn:
    """On a cluster's node, this backend runs under the node agent, which arrives in the same bundle."""
    from stockade.backends.shared.node_agent import node

    node.run(NativeBackend(), settings)
