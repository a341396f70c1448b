"""Carries a spec to the node, which checks there whatever in it names a file."""

import dataclasses
import os
from typing import Any

from stockade import home
from stockade.backends.base import Spec
from stockade.backends.shared import packages
from stockade.errors import BackendUnavailable, PolicyError
from stockade.policy.mounts import Mount, check_safe_to_mount
from stockade.protocol import wire


async def describe(spec: Spec, shares_files: bool) -> bytes:
    """A package set is built here, since a node often has no way to an index."""
    if not shares_files and (spec.mounts or spec.packages is not None):
        key = "mounts" if spec.mounts else "packages"
        raise BackendUnavailable(f"This backend cannot give `{key}`, because its nodes do not see this host's files.")
    if spec.packages is not None:
        await packages.ensure(spec.packages)
    try:
        mounts = [(each.host, each.guest, each.writable, os.stat(each.host).st_ino) for each in spec.mounts]
    except OSError as error:
        raise PolicyError(f"mounts: cannot use {error.filename}: {error.strerror}.") from error
    private = spec.private_folders if shares_files else ()
    described = wire.dumps({**vars(spec), "mounts": mounts, "private_folders": private, "image": None, "cgroup": None})
    if len(described) > wire.MAX_FROM_GUEST:
        raise PolicyError("paths: together with `mounts` and `preload`, the names come to over 1 MB. List fewer.")
    return described


def rebuild(payload: bytes) -> Spec:
    """On the node."""
    keys: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in wire.loads(payload).items()
    }
    spec = Spec(**keys)
    if spec.packages is not None and not packages.is_built(spec.packages):
        raise BackendUnavailable(
            f"packages: the node does not see the set in {home.cache_folder()}, or its Python differs from the "
            "caller's. Put STOCKADE_HOME on a shared file system, and use the same Python on both."
        )
    return dataclasses.replace(
        spec,
        mounts=tuple(_same_mount(*each) for each in keys["mounts"]),
        private_folders=(*spec.private_folders, os.path.expanduser("~")),
    )


def _same_mount(host: str, guest: str, writable: bool, inode: int) -> Mount:
    """The same path may name another folder here, as /tmp does. A shared one keeps its inode number."""
    mount = Mount(host, guest, writable)
    try:
        is_same = mount.host == host and os.stat(host).st_ino == inode
    except OSError:
        is_same = False
    if not is_same:
        raise BackendUnavailable(
            f"mounts: the node does not see {host} as the caller does. Mount a folder on a shared file system, or "
            "copy the files in with files.upload()."
        )
    check_safe_to_mount(mount)  # a socket answers only on the machine that listens on it, so look again here
    return mount
