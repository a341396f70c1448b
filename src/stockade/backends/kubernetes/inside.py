"""The pod's first process, once it has the channel: takes the namespaces that it may, and reports on its walls.

It uses the standard library alone. Any host imports it for its messages, so what needs Linux is imported late.
"""

import contextlib
import os
import stat
from collections.abc import Callable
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
    if has_namespaces := _works_in_a_fork(lambda: _enter_namespaces(scratch)):
        _enter_namespaces(scratch)
    report = PodReport(
        machine=os.uname().machine,
        has_namespaces=has_namespaces,
        has_capabilities=first_process.has_capabilities(),
        writable=[point for point in first_process.writable_mount_points() if _holds_data(point)],
        cgroup_version=2 if os.path.exists(f"{_CGROUP}/cgroup.controllers") else 1,
        memory=_limit("memory/memory.limit_in_bytes") or _limit("memory.max"),
        cpu_quota=_limit("cpu/cpu.cfs_quota_us") or _limit("cpu.max"),
        cores=len(os.sched_getaffinity(0)),
    )
    standalone.run(first_process.send_report(report))


def _works_in_a_fork(work: Callable[[], None]) -> bool:
    """A node may grant a namespace and then refuse its use, and there is no way back out of one."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def _enter_namespaces(scratch: Scratch | None) -> None:
    """A network of the guest's own, and with `scratch` its own mounts too."""
    from stockade.jail import rootfs
    from stockade.linux import syscalls_unsafe
    from stockade.linux.descriptors import write_file
    from stockade.linux.syscalls_unsafe import CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWUSER, MS_RDONLY

    uid, gid = os.getuid(), os.getgid()
    syscalls_unsafe.unshare(CLONE_NEWUSER | CLONE_NEWNET | (CLONE_NEWNS if scratch else 0))
    if os.path.exists("/proc/self/setgroups"):  # gVisor has none
        write_file("/proc/self/setgroups", b"deny")
    write_file("/proc/self/uid_map", b"%d %d 1" % (wire.GUEST_ID if scratch else uid, uid))
    write_file("/proc/self/gid_map", b"%d %d 1" % (wire.GUEST_ID, gid))
    syscalls_unsafe.bring_up_loopback()
    if scratch:
        rootfs.mount_scratch(scratch)
        if os.path.isdir("/dev/mqueue"):
            syscalls_unsafe.mount("tmpfs", "/dev/mqueue", "tmpfs", MS_RDONLY)
    syscalls_unsafe.empty_bounding_set()
    syscalls_unsafe.limit_capabilities()


def _holds_data(path: str) -> bool:
    return os.access(path, os.W_OK) and not stat.S_ISCHR(os.stat(path).st_mode)


def _limit(name: str) -> str | None:
    with contextlib.suppress(IndexError, OSError):
        return first_process.read(f"{_CGROUP}/{name}").split()[0]
    return None
