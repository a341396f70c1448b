"""The gVisor backend's entry point. It imports on every system; what it starts needs Linux."""

import functools
import os
import sys
from dataclasses import dataclass, field
from typing import ClassVar

from stockade import runtime
from stockade.backends.base import Backend, Instance, Spec
from stockade.backends.shared.arguments import is_path, require
from stockade.errors import BackendUnavailable

_PLATFORMS = ("systrap", "ptrace", "kvm")


@dataclass(frozen=True)
class GvisorBackend(Backend):
    """gVisor's own kernel. `runsc` is the program's path, and `platform` its way of catching system calls."""

    name: ClassVar[str] = "gvisor"
    runsc: str | os.PathLike[str] | None = None
    platform: str | None = None
    spares: int = field(default=2, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.runsc is None or is_path(self.runsc), "runsc", "a program's name or path", self.runsc)
        require(self.platform in (None, *_PLATFORMS), "platform", f"one of {', '.join(_PLATFORMS)}", self.platform)

    async def start(self, spec: Spec) -> Instance:
        if sys.platform != "linux":
            raise BackendUnavailable("gVisor needs Linux. Use Docker or Podman, or run Stockade in WSL 2.")
        from stockade.backends import images
        from stockade.backends.gvisor import runsc
        from stockade.backends.gvisor.instance import GvisorInstance

        try:
            program = await runtime.in_thread(functools.partial(runsc.find, self.runsc))
            image = await runtime.in_thread(functools.partial(images.rootfs, spec.image, spec.packages))
            instance = GvisorInstance(spec)
            try:
                await instance.build(program, self.platform, os.path.realpath(image))
            except BaseException:
                await instance.destroy()
                raise
        except OSError as error:
            raise BackendUnavailable(f"The sandbox could not be started: {error}. Run `stockade doctor`.") from error
        return instance
