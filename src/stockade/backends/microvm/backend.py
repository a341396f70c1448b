"""The QEMU and Firecracker backends. They import on every system; what they start needs Linux on x86-64."""

import os
import platform
import sys
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from stockade.backends.base import Backend, Instance, Spec
from stockade.backends.shared.arguments import is_path, require
from stockade.errors import BackendUnavailable, InvalidArgument


@dataclass(frozen=True)
class MicrovmBackend(Backend):
    """`kernel` takes the place of Debian's cloud kernel, with `initrd` if its drivers are not built in."""

    most_vcpus: ClassVar[int]
    spares: int = 1
    kernel: str | None = None
    initrd: str | None = None
    require_kvm: bool = field(default_factory=lambda: _is_set("STOCKADE_REQUIRE_KVM"), kw_only=True)
    require_namespaces: bool = field(default_factory=lambda: _is_set("STOCKADE_REQUIRE_NAMESPACES"), kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle_paths("kernel", "initrd")
        for name in ("require_kvm", "require_namespaces"):
            require(type(getattr(self, name)) is bool, name, "True or False", getattr(self, name))
        if self.initrd and not self.kernel:
            raise InvalidArgument("initrd goes with a kernel of your own: give `kernel` too.")

    async def start(self, spec: Spec) -> Instance:
        if sys.platform != "linux" or platform.machine() != "x86_64":
            raise BackendUnavailable(f"The {self.name} backend needs Linux on x86-64. Use Docker or Podman.")
        if spec.mounts:
            raise BackendUnavailable(
                f"The {self.name} backend cannot give `mounts`: its VM shares no files with the host. "
                "Use files.upload and files.download, or another backend."
            )
        if spec.cpus > self.most_vcpus:
            raise BackendUnavailable(f"The {self.name} backend can give `cpus` up to {self.most_vcpus}. Ask for fewer.")
        try:
            return await self._start(spec)
        except OSError as error:
            raise BackendUnavailable(f"The VM could not be started: {error}. Run `stockade doctor`.") from error

    @abstractmethod
    async def _start(self, spec: Spec) -> Instance: ...

    def _settle_paths(self, *names: str) -> None:
        for name in names:
            if (path := getattr(self, name)) is not None:
                require(is_path(path), name, "a file's path", path)
                object.__setattr__(self, name, os.path.abspath(path))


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
        from stockade.backends.microvm import qemu

        return await qemu.start(
            spec, self.kernel, self.initrd, self.snapshots, self.require_kvm, self.require_namespaces
        )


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
        from stockade.backends.microvm import firecracker

        return await firecracker.start(
            spec, self.binary, self.jailer, self.kernel, self.initrd, self.require_namespaces
        )


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")
