"""What this host offers to each backend. Nothing is started, and modules that need Linux are imported only there."""

import importlib.util
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from stockade.backends.images import store
from stockade.backends.kubernetes import options
from stockade.backends.kubernetes.backend import KubernetesBackend
from stockade.backends.shared import engine
from stockade.backends.shared.engine import Kind
from stockade.errors import BackendUnavailable, StockadeError, how_to_install, require_extra

_DATA_EXTRA = ("numpy", "pandas", "matplotlib", "seaborn", "scipy", "sklearn", "openpyxl", "pyarrow", "xlrd")
_SAMPLED_FILES = 200
_ENOUGH_COMPILED = 0.8
# In a process of its own, since there is no way back out of a namespace.
_TRY_NAMESPACES = """
from stockade.linux import syscalls_unsafe
try:
    syscalls_unsafe.unshare(syscalls_unsafe.CLONE_NEWUSER)
    syscalls_unsafe.unshare(syscalls_unsafe.CLONE_NEWNS)  # needs the capabilities that the first one gave
except OSError as error:
    print(error.errno)
"""


@dataclass(frozen=True)
class Verdict:
    name: str
    status: Literal["ok", "warn", "fail", "off"]
    detail: str
    fix: str | None = None


def verdicts() -> list[Verdict]:
    if sys.platform != "linux":
        return [Verdict("Linux", "off", f"this is {sys.platform}, so sandboxes run in Docker or Podman")]
    return [_linux(), user_namespaces(), _landlock(), _bytecode(), _data_extra()]


def _linux() -> Verdict:
    from stockade.linux import host

    try:
        host.require_support()
    except BackendUnavailable as error:
        return Verdict("Linux", "fail", str(error), "Upgrade the kernel.")
    return Verdict("Linux", "ok", f"{platform.release()} on {platform.machine()}")


def user_namespaces() -> Verdict:
    from stockade.linux import apparmor, host

    name, command = "user namespaces", [*apparmor.launcher(), sys.executable, "-P", "-c", _TRY_NAMESPACES]
    try:
        tried = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return Verdict(name, "warn", "the process that tries them did not finish")
    if not tried.stdout.strip().isdigit():
        return Verdict(name, "ok", "allowed")
    problem = os.strerror(int(tried.stdout))
    return Verdict(name, "fail", f"refused: {problem}", str(host.refusal(int(tried.stdout), problem)))


def _landlock() -> Verdict:
    from stockade.linux import landlock, syscalls_unsafe

    if landlock.IS_USABLE:
        return Verdict("Landlock", "ok", f"version {syscalls_unsafe.landlock_version()}")
    fix = "Boot Linux 5.19 or later with `landlock` in its `lsm=` list."
    return Verdict("Landlock", "warn", "missing or too old; the mount namespace alone confines files", fix)


def _bytecode() -> Verdict:
    """The guest cannot write bytecode, so without it every sandbox compiles each import again."""
    # `email` stands for the standard library.
    packages = [folder for name in ("email", "IPython", *_DATA_EXTRA) if (folder := _folder_of(name))]
    uncompiled = sorted({str(folder.parent) for folder in packages if not _is_compiled(folder)})
    if not uncompiled:
        return Verdict("bytecode", "ok", "the installed packages are compiled")
    fix = shlex.join([sys.executable, "-m", "compileall", "-qq", "-j0", *uncompiled])
    return Verdict("bytecode", "warn", "packages are not compiled, so imports in a sandbox are slow", fix)


def _data_extra() -> Verdict:
    if missing := [name for name in _DATA_EXTRA if not _folder_of(name)]:
        return Verdict("data extra", "warn", f"missing: {', '.join(missing)}", how_to_install("data"))
    return Verdict("data extra", "ok", ", ".join(_DATA_EXTRA))


def _folder_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def _is_compiled(package: Path) -> bool:
    sources = list(itertools.islice(package.rglob("*.py"), _SAMPLED_FILES))
    tag = sys.implementation.cache_tag
    compiled = sum((each.parent / "__pycache__" / f"{each.stem}.{tag}.pyc").exists() for each in sources)
    return compiled >= _ENOUGH_COMPILED * len(sources)


def backend_verdicts() -> list[Verdict]:
    looks: dict[str, Callable[[], str]] = {
        "image": _image,
        "docker": lambda: _engine("docker"),
        "podman": lambda: _engine("podman"),
        "gvisor": _gvisor,
        "qemu": lambda: _program("qemu-system-x86_64", "apt install qemu-system-x86 e2fsprogs"),
        "firecracker": _firecracker,
        "kubernetes": _kubernetes,
    }
    return [_ok_or_off(name, look) for name, look in looks.items()]


def _ok_or_off(name: str, look: Callable[[], str]) -> Verdict:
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
    found = options.find_kubeconfig(backend.kubeconfig, backend.context)
    return f"would use {found or 'the service account of this pod'}; the cluster was not asked"


def _program(name: str, cure: str) -> str:
    _require_linux()
    if path := shutil.which(name):
        return path
    raise BackendUnavailable(f"{name} is not on PATH. To install it: {cure}.")


def _require_linux() -> None:
    if sys.platform != "linux":
        raise BackendUnavailable("It needs Linux.")
