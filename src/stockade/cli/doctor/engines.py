"""Whether each backend with an engine has what it needs. Nothing is started: `--backend NAME` does that."""

import os
import shutil
import sys
from collections.abc import Callable

from stockade.backends.images import store
from stockade.backends.kubernetes import discovery
from stockade.backends.kubernetes.backend import KubernetesBackend
from stockade.backends.shared import engine
from stockade.backends.shared.engine import Kind
from stockade.cli.doctor.report import Verdict
from stockade.errors import BackendUnavailable, StockadeError, require_extra


def verdicts() -> list[Verdict]:
    looks: dict[str, Callable[[], str]] = {
        "image": _image,
        "docker": lambda: _engine("docker"),
        "podman": lambda: _engine("podman"),
        "gvisor": _gvisor,
        "qemu": lambda: _program("qemu-system-x86_64", "apt install qemu-system-x86 e2fsprogs"),
        "firecracker": _firecracker,
        "kubernetes": _kubernetes,
    }
    return [_verdict(name, look) for name, look in looks.items()]


def _verdict(name: str, look: Callable[[], str]) -> Verdict:
    try:
        return Verdict(name, "ok", look())
    except (StockadeError, OSError) as error:
        return Verdict(name, "off", str(error))


def _image() -> str:
    if store.find(store.DEFAULT) is None:
        raise store.not_built(store.DEFAULT)
    return "the default image is built"


def _engine(kind: Kind) -> str:
    engine.require_library()
    client, endpoint = engine.find(kind)
    with client:
        return f"version {client.version()['Version']}, at {endpoint.url}"


def _gvisor() -> str:
    _require_linux()
    from stockade.backends.gvisor import runsc

    return runsc.find(None).path


def _firecracker() -> str:
    path = _program("firecracker", "see Firecracker's own releases")
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        raise BackendUnavailable("It needs /dev/kvm, which is missing or closed to this user.")
    return path


def _kubernetes() -> str:
    require_extra("kubernetes_asyncio", "kubernetes")
    backend = KubernetesBackend()
    found = discovery.find(backend.kubeconfig, backend.context)
    return f"would use {found or 'the service account of this pod'}; the cluster was not asked"


def _program(name: str, cure: str) -> str:
    _require_linux()
    if path := shutil.which(name):
        return path
    raise BackendUnavailable(f"{name} is not on PATH. To install it: {cure}.")


def _require_linux() -> None:
    if sys.platform != "linux":
        raise BackendUnavailable("It needs Linux.")
