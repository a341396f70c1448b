"""The `landlock` backend's entry point. It imports on every system; what it starts needs Linux."""

import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from stockade.backends.base import Backend, Instance, Spec
from stockade.errors import BackendUnavailable, CannotIsolate, InvalidArgument

if TYPE_CHECKING:
    from stockade.backends.landlock.wardens import Warden
    from stockade.backends.shared.leases import Leases

OLDEST_VERSION = 3  # before it, any file could be truncated

# By process: a caller that forks must not touch its parent's wardens.
_leases: dict[int, "Leases[Warden]"] = {}


@dataclass(frozen=True)
class LandlockBackend(Backend):
    """Needs no namespace, root or daemon. With `version`, it uses only what that version of Landlock had."""

    name: ClassVar[str] = "landlock"
    takes_image: ClassVar[bool] = False
    version: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.version is not None and (type(self.version) is not int or self.version < OLDEST_VERSION):
            raise InvalidArgument(f"version must be a whole number from {OLDEST_VERSION} up, not {self.version!r}.")

    async def start(self, spec: Spec) -> Instance:
        if sys.platform != "linux":
            raise CannotIsolate("The landlock backend needs Linux.")
        from stockade.backends.landlock.instance import LandlockInstance
        from stockade.backends.landlock.wardens import Warden
        from stockade.backends.shared import packages, view
        from stockade.backends.shared.leases import Leases
        from stockade.linux import landlock

        if (version := min(self.version or landlock.VERSION, landlock.VERSION)) < OLDEST_VERSION:
            found = f"version {version}" if version else "none, or refuses it"
            raise CannotIsolate(f"The landlock backend needs Landlock 3 (Linux 6.2) or later; this host has {found}.")
        _refuse_what_it_cannot_hold(spec)
        leases = _leases.get(os.getpid()) or _leases.setdefault(os.getpid(), Leases())
        package_set = None if spec.packages is None else await packages.ensure(spec.packages)
        hidden = view.to_hide(spec.private_folders)
        programs = view.not_yet_shown(spec.shown, spec.unshown, hidden, package_set)
        key = spec.preload, hidden, package_set, spec.cgroup, programs, version
        instance = await leases.start(
            key,
            lambda: Warden(spec.preload, spec.private_folders, package_set, programs, version),
            lambda lease: LandlockInstance(lease, spec),
        )
        await instance.wait_until_loaded()
        return instance

    async def shut_down(self) -> None:
        if leases := _leases.get(os.getpid()):
            await leases.clear()


def main(settings: dict[str, Any]) -> NoReturn:
    """In a batch's pod, this backend runs under the node agent, which arrives in the same bundle."""
    from stockade.backends.shared.node_agent import node

    node.run(LandlockBackend(), settings)


def _refuse_what_it_cannot_hold(spec: Spec) -> None:
    if spec.mounts:
        raise BackendUnavailable(
            "The landlock backend cannot give `mounts`. Use `project`, Mount(copy_on_write=True) or an upload."
        )
    if spec.desktop:
        raise BackendUnavailable("The landlock backend has no desktop. Use the native backend or Docker.")
    if spec.strict_limits:
        raise BackendUnavailable("strict_limits is set, but the landlock backend can only watch `disk`.")
