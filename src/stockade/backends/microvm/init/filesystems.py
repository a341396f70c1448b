"""The filesystems that the guest sees, over the read-only root."""

import os
import stat
from collections.abc import Sequence

from stockade.linux import syscalls_unsafe
from stockade.linux.syscalls_unsafe import MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REC, mount

_MS_REMOUNT = 32
# /tmp comes last, because the others are cut from a tmpfs that is first mounted there.
_SCRATCH = ("/workspace", "/home/user", "/dev/shm", "/tmp")
_DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
_LINKS = {
    "ptmx": "pts/ptmx",
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
}


def mount_proc() -> None:
    mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)


def open_cgroups() -> int:
    """Call before `mount_scratch`, which covers the mount and leaves this descriptor as the only way in."""
    mount("cgroup2", "/tmp", "cgroup2", MS_NOSUID | MS_NODEV | MS_NOEXEC)
    return os.open("/tmp", os.O_RDONLY | os.O_DIRECTORY)


def mount_devices() -> None:
    """Covers the kernel's own /dev, and with it the disk and the lines to the host."""
    mount("tmpfs", "/dev", "tmpfs", MS_NOSUID | MS_NOEXEC, "mode=755,size=64k")
    for name, numbers in _DEVICES.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR, os.makedev(*numbers))
        os.chmod(f"/dev/{name}", 0o666)
    for name, target in _LINKS.items():
        os.symlink(target, f"/dev/{name}")
    os.mkdir("/dev/shm")
    os.mkdir("/dev/pts")
    mount("devpts", "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0600,max=64")
    _make_read_only("/dev")
    _make_read_only("/", MS_NODEV)


def mount_scratch(owner: int) -> None:
    """Gives the writable folders one tmpfs, so that one size holds for all of them together."""
    mount("tmpfs", "/tmp", "tmpfs", MS_NOSUID | MS_NODEV)
    for index, folder in enumerate(_SCRATCH):
        os.mkdir(f"/tmp/{index}")
        os.chown(f"/tmp/{index}", owner, owner)
        mount(f"/tmp/{index}", folder, flags=MS_BIND)
    os.chmod("/tmp", 0o1777)


def resize_scratch(size: int, most_files: int) -> None:
    mount("none", "/tmp", "", _MS_REMOUNT | MS_NOSUID | MS_NODEV, f"size={size},nr_inodes={most_files}")


def restrict_workspace(paths: Sequence[str], owner: int) -> None:
    for path in paths:
        folder = "/workspace"
        for name in path.split("/"):
            folder = f"{folder}/{name}"
            if not os.path.lexists(folder):
                os.mkdir(folder)
                os.chown(folder, owner, owner)
            elif os.path.islink(folder):
                raise OSError(f"a preloaded module left a link at {folder}")
        mount(folder, folder, flags=MS_BIND | MS_REC)
    _make_read_only("/workspace")


def _make_read_only(path: str, also: int = 0) -> None:
    tree = os.open(path, os.O_PATH)
    syscalls_unsafe.restrict_tree(tree, MS_RDONLY | MS_NOSUID | also, recursive=False)
    os.close(tree)
