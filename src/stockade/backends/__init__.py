"""Where a guest can run. A backend's module is imported only once it is chosen."""

import dataclasses
import functools
import importlib
import os

from stockade.backends.base import Backend
from stockade.errors import BackendUnavailable, InvalidArgument

_CLASSES = {
    "auto": "auto:AutoBackend",
    "native": "native.backend:NativeBackend",
    "docker": "docker.backend:DockerBackend",
    "podman": "docker.backend:PodmanBackend",
    "gvisor": "gvisor.backend:GvisorBackend",
    "qemu": "microvm.qemu:QemuBackend",
    "firecracker": "microvm.firecracker:FirecrackerBackend",
    "kubernetes": "kubernetes.backend:KubernetesBackend",
    "slurm": "schedulers.slurm:SlurmBackend",
    "pbs": "schedulers.pbs:PbsBackend",
    "e2b": "e2b.backend:E2BBackend",
}
NAMES = tuple(_CLASSES)


def choose(backend: str | Backend) -> Backend:
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str):
        raise InvalidArgument(f"backend must be a name or a Backend, not {type(backend).__name__}.")
    name = default_name() if backend == "auto" else backend
    if name not in _CLASSES:
        origin = " (from STOCKADE_BACKEND)" if backend == "auto" else ""
        raise BackendUnavailable(f"There is no backend {name[:100]!r}{origin}. Choose from: {', '.join(NAMES)}.")
    return by_name(name)


def without_spares(name: str) -> Backend:
    """For a program that knows how many sandboxes it needs, where spares would only slow its exit."""
    return dataclasses.replace(choose(name), spares=0)


def default_name() -> str:
    return os.environ.get("STOCKADE_BACKEND") or "auto"


@functools.cache
def by_name(name: str) -> Backend:
    module, _, attribute = _CLASSES[name].partition(":")
    backend: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)()
    return backend
