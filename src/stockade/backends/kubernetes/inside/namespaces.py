"""Namespaces of the guest's own, where the pod may make them."""

import os
from collections.abc import Callable
from typing import Any

from stockade.backends.native.jail import rootfs
from stockade.guest import GUEST_ID, linux_unsafe, loopback
from stockade.guest.forking import write_file
from stockade.guest.linux_unsafe import CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWUSER, MS_RDONLY, mount


def take(folders: dict[str, Any] | None) -> bool:
    """A network, and the scratch space that `folders` describes. All of that or none; says which."""

    def build() -> None:
        _enter(CLONE_NEWNET | CLONE_NEWNS if folders else CLONE_NEWNET, GUEST_ID if folders else os.getuid())
        loopback.bring_up()
        if folders:
            _mount_folders(folders)
        linux_unsafe.empty_bounding_set()
        linux_unsafe.limit_capabilities()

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
    linux_unsafe.unshare(CLONE_NEWUSER | namespaces)
    if os.path.exists("/proc/self/setgroups"):  # gVisor has none
        write_file("/proc/self/setgroups", b"deny")
    write_file("/proc/self/uid_map", b"%d %d 1" % (uid_inside, uid))
    write_file("/proc/self/gid_map", b"%d %d 1" % (GUEST_ID, gid))


def _mount_folders(folders: dict[str, Any]) -> None:
    rootfs.mount_scratch({"covered": (), "covered_links": {}}, folders["room"], folders["paths"])
    if os.path.isdir("/dev/mqueue"):
        mount("tmpfs", "/dev/mqueue", "tmpfs", MS_RDONLY)
