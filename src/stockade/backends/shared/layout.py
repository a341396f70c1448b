"""The folders that are laid over the image's read-only root."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from stockade.backends.base import Spec
from stockade.backends.shared.engine import Kind
from stockade.policy.values import writable_workspace

# Under gVisor only: room for the library that an old release needs, and for nothing else.
SHIM_FOLDER = "/opt/stockade/shim"

_WORKSPACE = "/workspace"
# Podman makes these writable on a read-only root, and both engines leave /dev/mqueue so.
_TO_COVER = {"docker": ("/dev/mqueue",), "podman": ("/dev/mqueue", "/run", "/var/tmp")}


def writable_folders(spec: Spec) -> list[str]:
    """Each gets a tmpfs of its own: an engine cannot show parts of one at several places."""
    roots = {"/home/user", "/tmp", "/dev/shm", *writable_workspace(spec.paths)}
    roots = {root for root in roots if not _is_within(root, roots - {root})}
    # The engine would make the folders above a mount as root, and the guest could not write beside it.
    above = {str(parent) for mount in spec.mounts for parent in PurePosixPath(mount.guest).parents}
    folders = roots | {folder for folder in above if _is_within(folder, roots)}
    return sorted(folder for folder in folders if not _is_within(folder, (mount.guest for mount in spec.mounts)))


def tmpfs(spec: Spec, kind: Kind, user: tuple[int, int], volumes: Iterable[str], is_gvisor: bool) -> dict[str, str]:
    """`volumes` are the image's, which would otherwise be writable, unlimited and on the engine's disk."""
    owned, inodes, empty = f"uid={user[0]},gid={user[1]}", f",nr_inodes={spec.most_files}", "ro,size=65536,mode=755"
    if kind == "podman":
        owned, inodes, empty = "notmpcopyup,U", "", f"{empty},notmpcopyup"
    writable = f"rw,exec,nosuid,nodev,{owned},size={spec.room_for_files}{inodes}"
    covered = {_WORKSPACE, *_TO_COVER[kind], *(str(PurePosixPath("/", volume)) for volume in volumes)}
    shim = {SHIM_FOLDER: f"rw,exec,nosuid,nodev,{owned},size=4096,mode=755"} if is_gvisor else {}
    return {
        **shim,
        **dict.fromkeys(sorted(covered - {mount.guest for mount in spec.mounts}), empty),
        **{folder: f"{writable},mode={1777 if folder == '/tmp' else 755}" for folder in writable_folders(spec)},
    }


def _is_within(path: str, folders: Iterable[str]) -> bool:
    return any(PurePosixPath(path).is_relative_to(folder) for folder in folders)
