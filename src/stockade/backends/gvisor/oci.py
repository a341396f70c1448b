"""The OCI configuration, which is all that runsc is told about a sandbox."""

from typing import Any

from stockade.backends.base import Spec
from stockade.backends.gvisor.jail import stage
from stockade.backends.images import definition
from stockade.backends.shared import handshake
from stockade.jail.rootfs import SCRATCH, is_within

# Inside gVisor only, and only until `inside.main` has used them.
_SETUP_CAPABILITIES = ["CAP_CHOWN", "CAP_SYS_ADMIN"]


def configuration(spec: Spec) -> dict[str, Any]:
    return {
        "ociVersion": "1.0.2",
        "hostname": "stockade",
        "root": {"path": stage.ROOT, "readonly": True},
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
    scratch |= dict.fromkeys(spec.listed_folders or (), True)
    # Through the gofer, a named semaphore never wakes a process that opened it by name, and multiprocessing hangs.
    del scratch["/dev/shm"]
    options = ["mode=1777", f"size={spec.room_for_files}"]
    return [
        {"type": "tmpfs", "source": "tmpfs", "destination": "/dev/shm", "options": options},
        *(
            _bind(stage.SCRATCH_SPACE + target, target, writable)
            for target, writable in scratch.items()
            if not any(is_within(target, mount.guest) for mount in spec.mounts)
        ),
        *(_bind(stage.mount_source(index), each.guest, each.writable) for index, each in enumerate(spec.mounts)),
    ]


def _bind(source: str, target: str, writable: bool) -> dict[str, Any]:
    return {"type": "bind", "source": source, "destination": target, "options": ["rbind", "rw" if writable else "ro"]}
