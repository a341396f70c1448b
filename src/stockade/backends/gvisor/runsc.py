"""Finds `runsc`, and writes all that it is told about a sandbox: its flags and the OCI configuration."""

import functools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

from stockade.backends.base import Spec
from stockade.backends.gvisor.anchor import MOUNTS, ROOT, SCRATCH_SPACE
from stockade.backends.images import definition
from stockade.backends.shared import handshake, layout, statx_shim
from stockade.errors import BackendUnavailable
from stockade.jail.rootfs import SCRATCH, is_within

# The oldest release on which the limits were seen to hold. Early ones accept RLIMIT_NPROC and ignore it.
_OLDEST = 20221219 if os.uname().machine == "x86_64" else statx_shim.FIXED_IN
_FIRST_WITH_CTRL_C = 20230227
_SHIM = "/etc/stockade-statx.so"
# Inside gVisor only, and only until `inside.main` has used them.
_SETUP_CAPABILITIES = ["CAP_CHOWN", "CAP_SYS_ADMIN"]
_INSTALL = (
    "`sudo apt install runsc` (Debian 12, Ubuntu 24.04 or later), or see https://gvisor.dev/docs/user_guide/install/"
)


@dataclass(frozen=True)
class Runsc:
    path: str
    release: int
    has_directfs: bool
    defaults_to_ptrace: bool = False

    @property
    def no_ctrl_c(self) -> str | None:
        if self.release >= _FIRST_WITH_CTRL_C:
            return None
        return (
            f"Ctrl-C does nothing on a terminal under runsc {self.release}. Use send_signal() or kill(), "
            f"or install runsc {_FIRST_WITH_CTRL_C} or later."
        )

    def uses_ptrace(self, platform: str | None) -> bool:
        return platform == "ptrace" if platform else self.defaults_to_ptrace

    def added_files(self) -> dict[str, bytes]:
        """Files that the image needs to work under this release."""
        if self.release >= statx_shim.FIXED_IN:
            return {}
        return {_SHIM: statx_shim.library(), "/etc/ld.so.preload": f"{_SHIM}\n".encode()}

    def flags(self, platform: str | None) -> list[str]:
        return [
            "--rootless",
            "--ignore-cgroups",  # it starts inside ours
            "--network=none",
            "--host-uds=none",
            "--host-fifo=none",
            "--overlay2=none",
            # With "exclusive", two hard links to one file disagree about its size.
            "--file-access-mounts=shared",
            # With directfs, gVisor's kernel may open host files itself.
            *(["--directfs=false"] if self.has_directfs else []),
            *([f"--platform={platform}"] if platform else []),
        ]


def find(chosen: str | os.PathLike[str] | None) -> Runsc:
    """Blocks while it asks a program that it has not asked before."""
    name = "runsc" if chosen is None else os.fspath(chosen)
    path = shutil.which(name)
    if path is None:
        raise BackendUnavailable(f"The gVisor backend needs runsc, and {name!r} was not found. Install it: {_INSTALL}")
    return _examine(os.path.realpath(path), os.stat(path).st_mtime_ns)


@functools.lru_cache(maxsize=8)
def _examine(path: str, _modified: int) -> Runsc:
    found = re.search(r"^runsc version \S*?(20\d{6})", _ask(path, "--version"), re.MULTILINE)
    if not found or int(found[1]) < _OLDEST:
        has = f"is release {found[1]}" if found else "does not say which release it is"
        raise BackendUnavailable(
            f"The gVisor backend needs runsc {_OLDEST} or later, and {path} {has}. Install a newer one: {_INSTALL}"
        )
    flags = _ask(path, "flags")
    return Runsc(
        path, int(found[1]), has_directfs="-directfs" in flags, defaults_to_ptrace='(default "ptrace")' in flags
    )


def _ask(path: str, question: str) -> str:
    try:
        done = subprocess.run([path, question], stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BackendUnavailable(f"{path} does not run ({error}). Install runsc again: {_INSTALL}") from error
    return (done.stdout + done.stderr).decode(errors="replace")


def configuration(spec: Spec) -> dict[str, Any]:
    return {
        "ociVersion": "1.0.2",
        "hostname": "stockade",
        "root": {"path": ROOT, "readonly": True},
        "process": {
            "args": handshake.COMMAND,
            "env": [f"PATH={definition.PATH}", "HOME=/home/user"],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _SETUP_CAPABILITIES),
            "noNewPrivileges": True,
        },
        "mounts": _mounts(spec),
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "network", "ipc", "uts", "mount")]},
    }


def _mounts(spec: Spec) -> list[dict[str, Any]]:
    scratch = dict.fromkeys(SCRATCH, True) | {"/workspace": spec.paths is None}
    scratch |= dict.fromkeys([*(spec.listed_folders or ()), *layout.copied_folders(spec)], True)
    # Through the gofer, a named semaphore never wakes a process that opened it by name, and multiprocessing hangs.
    del scratch["/dev/shm"]
    options = ["mode=1777", f"size={spec.room_for_files}"]
    return [
        {"type": "tmpfs", "source": "tmpfs", "destination": "/dev/shm", "options": options},
        *(
            _bind(SCRATCH_SPACE + target, target, writable)
            for target, writable in scratch.items()
            if not any(is_within(target, mount.guest) for mount in spec.mounts)
        ),
        *(_bind(f"{MOUNTS}/{index}", each.guest, each.writable) for index, each in enumerate(spec.mounts)),
    ]


def _bind(source: str, target: str, writable: bool) -> dict[str, Any]:
    return {"type": "bind", "source": source, "destination": target, "options": ["rbind", "rw" if writable else "ro"]}
