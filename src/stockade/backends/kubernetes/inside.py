"""The pod's first process, once it has the channel: takes the namespaces that it may, and reports on its walls.

It uses the standard library alone. Any host imports it for its messages, so what needs Linux is imported late.
"""

import contextlib
import os
import stat
from typing import Any, NamedTuple, NoReturn

from stockade.backends.shared import first_process
from stockade.jail.orders import Scratch
from stockade.protocol import wire

_CGROUP = "/sys/fs/cgroup"


class PodOrder(NamedTuple):
    scratch: Scratch | None  # None where the pod has a volume instead


class PodReport(NamedTuple):
    machine: str
    has_namespaces: bool
    has_capabilities: bool
    writable: list[str]  # the mount points that can hold data
    cgroup_version: int
    # As the cgroup's files give them. None if hidden: a privileged runtime may show the node's whole tree instead.
    memory: str | None
    cpu_quota: str | None
    cores: int


def main(plain: dict[str, Any]) -> NoReturn:
    from stockade.jail import standalone

    scratch = wire.from_plain(PodOrder, plain).scratch
    report = PodReport(
        machine=os.uname().machine,
        has_namespaces=first_process.take_namespaces(scratch),
        has_capabilities=first_process.has_capabilities(),
        writable=[point for point in first_process.writable_mount_points() if _holds_data(point)],
        cgroup_version=2 if os.path.exists(f"{_CGROUP}/cgroup.controllers") else 1,
        memory=_limit("memory/memory.limit_in_bytes") or _limit("memory.max"),
        cpu_quota=_limit("cpu/cpu.cfs_quota_us") or _limit("cpu.max"),
        cores=len(os.sched_getaffinity(0)),
    )
    standalone.run(first_process.send_report(report))


def _holds_data(path: str) -> bool:
    return os.access(path, os.W_OK) and not stat.S_ISCHR(os.stat(path).st_mode)


def _limit(name: str) -> str | None:
    with contextlib.suppress(IndexError, OSError):
        return first_process.read(f"{_CGROUP}/{name}").split()[0]
    return None
