"""The QEMU backend's entry point."""

from dataclasses import dataclass
from typing import ClassVar

from stockade.backends.base import Instance, Spec
from stockade.backends.microvm.backend import MicrovmBackend
from stockade.backends.shared.arguments import require


@dataclass(frozen=True)
class QemuBackend(MicrovmBackend):
    """A QEMU microVM, on KVM where that works and emulated elsewhere. Without `snapshots` every sandbox boots."""

    name: ClassVar[str] = "qemu"
    most_vcpus: ClassVar[int] = 255
    snapshots: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(type(self.snapshots) is bool, "snapshots", "True or False", self.snapshots)

    async def _start(self, spec: Spec) -> Instance:
        from stockade.backends.microvm import qemu_start

        return await qemu_start.start(spec, self.kernel, self.initrd, self.snapshots)
