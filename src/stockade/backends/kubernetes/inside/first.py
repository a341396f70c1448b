"""Process 1, once it has the channel: reports what the cluster really built, and waits for the host's word."""

import contextlib
import os
import stat
from typing import Any, NoReturn

from stockade.backends.kubernetes.inside import namespaces
from stockade.backends.shared import surroundings
from stockade.jail import standalone
from stockade.jail.orders import Standalone
from stockade.protocol import wire

_CGROUP = "/sys/fs/cgroup"


def main(settings: dict[str, Any]) -> NoReturn:
    has_namespaces = namespaces.take(settings["folders"])
    report = {
        "has_namespaces": has_namespaces,
        "capabilities": surroundings.capabilities(),
        "writable": [point for point in surroundings.writable_mount_points() if _holds_data(point)],
        "cgroup_version": 2 if os.path.exists(f"{_CGROUP}/cgroup.controllers") else 1,
        "limits": _limits(),
        "cores": len(os.sched_getaffinity(0)),
    }
    os.write(1, wire.dumps(report) + b"\n")
    if not (programs := settings["programs"].get(os.read(0, 1))):
        os._exit(1)
    standalone.run(wire.from_plain(Standalone, settings["order"])._replace(filters=[programs[os.uname().machine]]))


def _holds_data(path: str) -> bool:
    return os.access(path, os.W_OK) and not stat.S_ISCHR(os.stat(path).st_mode)


def _limits() -> dict[str, str]:
    """Only those that we can see. A privileged runtime may show the node's whole tree instead of our part."""
    files = {"memory": ("memory.max", "memory/memory.limit_in_bytes"), "cpus": ("cpu.max", "cpu/cpu.cfs_quota_us")}
    found = {}
    for limit, names in files.items():
        for name in names:
            with contextlib.suppress(IndexError, OSError):
                found[limit] = surroundings.read(f"{_CGROUP}/{name}").split()[0]
    return found
