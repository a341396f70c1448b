"""The Firecracker backend's entry point. It is written against the published API; see docs/microvm.md."""

from dataclasses import dataclass
from typing import ClassVar

from stockade.backends.base import Instance, Spec
from stockade.backends.microvm.backend import MicrovmBackend


@dataclass(frozen=True)
class FirecrackerBackend(MicrovmBackend):
    """A Firecracker microVM, booted for each sandbox. `binary` is found on PATH unless given; `jailer` needs root."""

    name: ClassVar[str] = "firecracker"
    most_vcpus: ClassVar[int] = 32
    binary: str | None = None
    jailer: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle_paths("binary", "jailer")

    async def _start(self, spec: Spec) -> Instance:
        from stockade.backends.microvm import firecracker_start

        return await firecracker_start.start(spec, self.binary, self.jailer, self.kernel, self.initrd)
