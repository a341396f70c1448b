"""Where a guest can run. A backend's module is imported only once it is chosen."""

import dataclasses
import functools
import importlib
import logging
import os
import sys
from typing import ClassVar

from stockade import home, runtime
from stockade.backends.base import Backend, Instance, Spec, Use
from stockade.errors import BackendUnavailable, CannotIsolate, InvalidArgument, MissingExtra, NoEngine, PolicyError
from stockade.linux import apparmor
from stockade.policy import Policy

_CLASSES = {
    "native": "native.backend:NativeBackend",
    "landlock": "landlock.backend:LandlockBackend",
    "docker": "docker.backend:DockerBackend",
    "podman": "docker.backend:PodmanBackend",
    "gvisor": "gvisor.backend:GvisorBackend",
    "qemu": "microvm.backend:QemuBackend",
    "firecracker": "microvm.backend:FirecrackerBackend",
    "kubernetes": "kubernetes.backend:KubernetesBackend",
    "slurm": "schedulers.slurm:SlurmBackend",
    "pbs": "schedulers.pbs:PbsBackend",
    "e2b": "e2b.backend:E2BBackend",
}
NAMES = ("auto", *_CLASSES)

_logger = logging.getLogger("stockade")
# Filled once the native backend has turned this host down, which will not change while we run.
_native_refusal: list[str] = []
_engine_refusal: list[str] = []  # likewise, once no engine was found
_used: set[Backend] = set()
_PLAIN = Spec(
    memory=256 << 20,
    cpus=1,
    processes=64,
    disk=1 << 20,
    max_file_size=1 << 20,
    strict_limits=False,
    mounts=(),
    paths=None,
    preload=(),
    packages=None,
    image=None,
    private_folders=(),
    cgroup=None,
    max_lifetime=60,
    uses_network=False,
    desktop=False,
)


def choose(backend: str | Backend) -> Backend:
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str):
        raise InvalidArgument(f"backend must be a name or a Backend, not {type(backend).__name__}.")
    name = default_name() if backend == "auto" else backend
    if name not in NAMES:
        origin = " (from STOCKADE_BACKEND)" if backend == "auto" else ""
        raise BackendUnavailable(f"There is no backend {name[:100]!r}{origin}. Choose from: {', '.join(NAMES)}.")
    return by_name(name)


def without_spares(name: str) -> Backend:
    """For a program that knows how many sandboxes it needs, where spares would only slow its exit."""
    return dataclasses.replace(choose(name), spares=0)


def load_ahead(name: str, use: Use) -> None:
    """For a program that is about to import the rest, and then start a sandbox with the host's own packages."""
    if sys.platform == "linux" and (default_name() if name == "auto" else name) in ("auto", "native"):
        from stockade.backends.native.backend import NativeBackend

        private, cgroup = home.private_folders(), os.environ.get("STOCKADE_CGROUP")
        spec = dataclasses.replace(_PLAIN, use=use, private_folders=private, cgroup=cgroup)
        runtime.run_blocking(NativeBackend().load_ahead(spec))


def default_name() -> str:
    return os.environ.get("STOCKADE_BACKEND") or "auto"


@functools.cache
def by_name(name: str) -> Backend:
    if name == "auto":
        return AutoBackend()
    module, _, attribute = _CLASSES[name].partition(":")
    backend: Backend = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)()
    return backend


@dataclasses.dataclass(frozen=True)
class AutoBackend(Backend):
    """The default: the native backend; where the host refuses that, Docker or Podman; and last `landlock`."""

    name: ClassVar[str] = "auto"
    may_be_weaker: bool = True  # whether it may take `landlock`

    @property
    def needs_host_packages(self) -> bool:
        return sys.platform == "linux"

    def require_tools(self, policy: Policy) -> None:
        try:
            super().require_tools(policy)
        except PolicyError:
            if _takes_the_hosts_python(self.may_be_weaker):
                raise

    async def start(self, spec: Spec) -> Instance:
        if spec.image is None and not _native_refusal:
            try:
                return await _start(choose("native"), spec)
            except CannotIsolate as refusal:
                _native_refusal.append(str(refusal))
        if spec.desktop and spec.image is None:
            spec = dataclasses.replace(spec, image="desktop")
        may_be_weaker = self.may_be_weaker and spec.image is None and sys.platform == "linux"
        if not (may_be_weaker and _engine_refusal):
            try:
                return _announced(await _start(choose("docker"), spec))
            except BackendUnavailable as error:
                why = f"{_native_refusal[0]}\nDocker or Podman cannot be used either" if _native_refusal else None
                causes = f"{why or '`image` needs Docker or Podman'}: {error}"
                # An engine that turns down one policy is no reason for weaker walls.
                if not (may_be_weaker and isinstance(error, NoEngine | MissingExtra)):
                    raise BackendUnavailable(causes) from error
                _engine_refusal.append(causes)
        try:
            return _announced(await _start(dataclasses.replace(choose("landlock"), spares=self.spares), spec))
        except BackendUnavailable as error:
            raise BackendUnavailable(f"{_engine_refusal[0]}\n{error}") from error

    async def shut_down(self) -> None:
        for backend in _used:
            await backend.shut_down()


@functools.cache
def _takes_the_hosts_python(may_be_weaker: bool) -> bool:
    """Whether "auto" ends at a backend with no image. Only a start shows whether the native one works here."""

    async def try_native() -> None:
        instance = await _start(choose("native"), _PLAIN)
        with instance.stream:
            await instance.destroy()

    try:
        runtime.run_blocking(try_native())
    except CannotIsolate:
        return may_be_weaker and not _has_an_engine()
    return True


def _has_an_engine() -> bool:
    from stockade.backends.shared import engine

    try:
        engine.connect("docker").close()
    except (NoEngine, MissingExtra):
        return False
    return True


def _announced(instance: Instance) -> Instance:
    if _native_refusal and sys.platform == "linux":  # elsewhere an engine is the usual way
        _announce(instance.backend, bool(instance.weaknesses))
    return instance


@functools.cache
def _announce(name: str, is_weaker: bool) -> None:
    weaker = " Its walls are weaker; `stockade doctor` says how, and how to get the native ones." * is_weaker
    if apparmor.restricts_us():
        weaker += " AppArmor is the cause: see `stockade doctor --fix`."
    _logger.warning("Stockade is using %s, since this host cannot run the native backend.%s", name, weaker)


async def _start(backend: Backend, spec: Spec) -> Instance:
    _used.add(backend)
    return await backend.start(spec)
