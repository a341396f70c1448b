"""Lays out what runsc needs, in a mount namespace of our own: the bundle, the root and the scratch space."""

import errno
import os
import stat
from collections.abc import Sequence
from typing import Any

from stockade.jail.rootfs import SCRATCH, in_scratch, is_within, make_mount_point
from stockade.linux import syscalls_unsafe
from stockade.linux.syscalls_unsafe import MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_PRIVATE, MS_RDONLY, MS_REC, mount
from stockade.protocol import wire

BUNDLE = "/tmp"
ROOT = f"{BUNDLE}/root"
RUNSC = f"{BUNDLE}/runsc"
STATE = f"{BUNDLE}/state"
SCRATCH_SPACE = f"{BUNDLE}/scratch"

_SYSTEM_MOUNT_POINTS = ("/proc", "/sys", "/dev", "/dev/pts")


def mount_source(index: int) -> str:
    return f"{BUNDLE}/mounts/{index}"


def mount_proc() -> None:
    """runsc looks its children up by their numbers in our PID namespace."""
    mount("none", "/", flags=MS_REC | MS_PRIVATE)
    mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)


def build(order: dict[str, Any], trees: Sequence[int]) -> None:
    """`trees` are runsc, the image, and then one for each of the order's mounts."""
    runsc, image, *mounts = trees
    os.umask(0o022)
    mount("tmpfs", BUNDLE, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755")
    _attach(runsc, RUNSC)
    _attach(image, ROOT)
    _mount_scratch(order["disk"], order["paths"])
    for folder in (*_SYSTEM_MOUNT_POINTS, *SCRATCH):
        _make_room_in_image(folder, is_folder=True)
    for path, content in order["files"].items():
        _add_to_image(path, bytes.fromhex(content))
    targets = order["mounts"]
    for index, tree in enumerate(mounts):
        _attach(tree, mount_source(index))
        _prepare_target(targets[index], _is_folder(tree), earlier=targets[:index])
    whole = os.open(ROOT, os.O_PATH)
    syscalls_unsafe.restrict_tree(whole, MS_RDONLY | MS_NOSUID | MS_NODEV)
    with open(f"{BUNDLE}/config.json", "wb") as file:
        file.write(wire.dumps(order["oci"]))


def _mount_scratch(room: Sequence[int], paths: Sequence[str]) -> None:
    """One tmpfs of the host's for all the writable folders. gVisor's own has a size each, and counts no files."""
    os.mkdir(SCRATCH_SPACE)
    mount("tmpfs", SCRATCH_SPACE, "tmpfs", MS_NOSUID | MS_NODEV, f"size={room[0]},nr_inodes={room[1]}")
    for folder in (*SCRATCH, *paths):
        os.makedirs(SCRATCH_SPACE + folder, exist_ok=True)
    os.chmod(f"{SCRATCH_SPACE}/tmp", 0o1777)


def _prepare_target(target: str, is_folder: bool, earlier: Sequence[str]) -> None:
    """runsc would otherwise make the mount point itself, in the image or in the caller's own folder."""
    outer = [index for index, each in enumerate(earlier) if is_within(target, each)]
    if outer:
        path = mount_source(outer[-1]) + target.removeprefix(earlier[outer[-1]])
        if os.path.realpath(path) != path or not os.path.exists(path):
            raise OSError(errno.ENOENT, f"{target} is inside another mount, so it must exist there and not be a link")
    elif in_scratch(target):
        make_mount_point(SCRATCH_SPACE + target, is_folder)
    else:
        _make_room_in_image(target, is_folder)


def _add_to_image(target: str, content: bytes) -> None:
    """An image's own file of that name stays."""
    if not os.path.lexists(ROOT + target):
        _make_room_in_image(target, is_folder=False)
        with open(ROOT + target, "wb") as file:
            file.write(content)


def _make_room_in_image(target: str, is_folder: bool) -> None:
    path = ROOT + target
    if os.path.realpath(path) != path:
        raise OSError(errno.ELOOP, f"nothing can be mounted at {target}, since the image has a link on the way")
    if os.path.exists(path):
        return
    parent = os.path.dirname(path)
    while not os.path.exists(parent):
        parent = os.path.dirname(parent)
    if os.statvfs(parent).f_flag & os.ST_RDONLY:
        _cover_with_copy(parent)
    make_mount_point(path, is_folder)


def _cover_with_copy(folder: str) -> None:
    """Puts a folder that we can add to over one of the image's, with the same entries."""
    entries = list(os.scandir(folder))
    links = {each.path: os.readlink(each.path) for each in entries if each.is_symlink()}
    trees = {each.path: syscalls_unsafe.clone_tree(each.path) for each in entries if each.path not in links}
    mount("tmpfs", folder, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755")
    for path, target in links.items():
        os.symlink(target, path)
    for path, tree in trees.items():
        _attach(tree, path)
        os.close(tree)


def _attach(tree: int, path: str) -> None:
    make_mount_point(path, _is_folder(tree))
    syscalls_unsafe.attach_tree(tree, path)


def _is_folder(tree: int) -> bool:
    return stat.S_ISDIR(os.fstat(tree).st_mode)
