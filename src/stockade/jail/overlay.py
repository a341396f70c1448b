"""Joins a host folder, a layer that masks parts of it and a layer for the guest's writes into one detached mount."""

import os

from stockade.linux import syscalls_unsafe
from stockade.linux.descriptors import write_file
from stockade.linux.syscalls_unsafe import CLONE_NEWNS, CLONE_NEWUSER, MS_NODEV, MS_NOSUID, MS_PRIVATE, MS_REC

# Relative paths need no escaping, and keep the host's out of the guest's mount table.
# Without `volatile`, each first write to a file would wait for the disk, and the unmount for the whole file system.
_OPTIONS = "lowerdir=mask:lower,upperdir=../upper,workdir=work,userxattr,volatile,index=off,xino=off"


def enter_namespaces(is_root: bool) -> None:
    """For a fork of the mount helper, so that what it mounts ends with it."""
    uid, gid = os.getuid(), os.getgid()
    syscalls_unsafe.unshare(CLONE_NEWNS if is_root else CLONE_NEWNS | CLONE_NEWUSER)
    if not is_root:
        write_file("/proc/self/setgroups", b"deny")
        write_file("/proc/self/uid_map", b"%d %d 1" % (uid, uid))
        write_file("/proc/self/gid_map", b"%d %d 1" % (gid, gid))
    syscalls_unsafe.mount("none", "/", flags=MS_REC | MS_PRIVATE)


def mount(lower: int, layers: str) -> int:
    """`layers` holds mask, work and an empty folder named lower, and lies beside upper."""
    os.chdir(layers)
    syscalls_unsafe.attach_tree(lower, "lower")
    syscalls_unsafe.mount("overlay", "lower", "overlay", MS_NOSUID | MS_NODEV, _OPTIONS)
    return syscalls_unsafe.clone_tree("lower")
