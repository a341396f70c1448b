"""Namespaces of the guest's own, where the pod may make them."""

import os
from collections.abc import Callable
from typing import Any

from stockade.jail import rootfs
from stockade.jail.orders import Scratch
from stockade.linux import syscalls_unsafe
from stockade.linux.descriptors import write_file
from stockade.linux.syscalls_unsafe import CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWUSER, MS_RDONLY, mount
from stockade.protocol.wire import GUEST_ID


def take(folders: dict[str, Any] | None) -> bool:
    """A network, and the scratch space that `folders` describes. All of that or none; says which."""

    def build() -> None:
        _enter(CLONE_NEWNET | CLONE_NEWNS if folders else CLONE_NEWNET, GUEST_ID if folders else os.getuid())
        syscalls_unsafe.bring_up_loopback()
        if folders:
            _mount_folders(folders)
        syscalls_unsafe.empty_bounding_set()
        syscalls_unsafe.limit_capabilities()

    if not _works_in_a_fork(build):
        return False
    build()
    return True


def _works_in_a_fork(work: Callable[[], None]) -> bool:
    """A node may grant a namespace and then refuse its use, and there is no way back out of one."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def _enter(namespaces: int, uid_inside: int) -> None:
    uid, gid = os.getuid(), os.getgid()
    syscalls_unsafe.unshare(CLONE_NEWUSER | namespaces)
    if os.path.exists("/proc/self/setgroups"):  # gVisor has none
        write_file("/proc/self/setgroups", b"deny")
    write_file("/proc/self/uid_map", b"%d %d 1" % (uid_inside, uid))
    write_file("/proc/self/gid_map", b"%d %d 1" % (GUEST_ID, gid))


def _mount_folders(folders: dict[str, Any]) -> None:
    rootfs.mount_scratch(Scratch(folders["room"][0], folders["room"][1], folders["paths"]))
    if os.path.isdir("/dev/mqueue"):
        mount("tmpfs", "/dev/mqueue", "tmpfs", MS_RDONLY)
