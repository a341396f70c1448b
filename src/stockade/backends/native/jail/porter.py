"""The one jail process that still sees the host. It talks to the caller alone, never to a sandbox."""

import contextlib
import errno
import functools
import os
import select
import socket
import stat
import time
from typing import Any

from stockade import wire
from stockade.guest import descriptors, linux_unsafe
from stockade.guest.forking import fork, write_file


def serve(line: socket.socket, anchor: int) -> None:
    cgroups: list[str] = []
    poller = select.poll()
    poller.register(line, select.POLLIN)
    poller.register(anchor, select.POLLIN)
    try:
        while line.fileno() in dict(poller.poll()):
            payload, given = descriptors.receive(line)
            if not payload:
                break
            request = wire.loads(payload)
            if "cgroups" in request:
                cgroups += request["cgroups"]
            else:
                os.waitpid(fork(functools.partial(_answer, given[0], request), keep=given), 0)
                descriptors.close_all(given)
    finally:
        for tree in cgroups:
            remove_cgroup_tree(tree, patience=10)


def remove_cgroup_tree(tree: str, patience: float = 0) -> None:
    """A cgroup can go only once its last process has, which may take a moment after a kill."""
    deadline = time.monotonic() + patience
    while True:
        for folder, _, _ in os.walk(tree, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        if not os.path.exists(tree) or time.monotonic() >= deadline:
            return
        time.sleep(0.01)


def _answer(reply_to: int, request: dict[str, Any]) -> None:
    line = socket.socket(fileno=reply_to)
    try:
        tree = _fetch(request["host"], request["writable"], request["guest_id"])
        descriptors.send(line, b"{}", [tree])
    except OSError as error:
        descriptors.send(line, wire.dumps({"problem": error.strerror}))


def _fetch(path: str, writable: bool, guest_id: int | None) -> int:
    """A detached mount of `path`. `guest_id` is given where the guest is not the caller's own user."""
    try:
        tree = _clone_without_links(path)
    except PermissionError:
        linux_unsafe.unshare(linux_unsafe.CLONE_NEWUSER | linux_unsafe.CLONE_NEWNS)
        tree = _clone_without_links(path)
    attributes = linux_unsafe.MS_NOSUID | linux_unsafe.MS_NODEV | (0 if writable else linux_unsafe.MS_RDONLY)
    linux_unsafe.restrict_tree(tree, attributes)
    if guest_id is None:
        return tree
    owner = os.fstat(tree)
    try:
        linux_unsafe.restrict_tree(tree, linux_unsafe.MOUNT_ATTR_IDMAP, _id_map(owner, guest_id))
    except OSError as error:
        if writable or not owner.st_mode & stat.S_IROTH:
            cure = "use a folder on ext4, XFS or Btrfs, run as a plain user, or copy it with files.upload()"
            cause = f"root can share it only as an id-mapped mount, which was refused ({error.strerror})"
            raise OSError(error.errno, f"{cause}; {cure}") from error
    return tree


def _clone_without_links(path: str) -> int:
    """A guest with a writable mount around `path` could have put a link there since the caller checked it."""
    opened = os.open(path, os.O_PATH)
    if os.readlink(f"/proc/self/fd/{opened}") != path:
        raise OSError(errno.ELOOP, "it has become a link since the policy was made")
    return linux_unsafe.clone_tree(f"/proc/self/fd/{opened}")


def _id_map(owner: os.stat_result, guest_id: int) -> int:
    """A user namespace that shows the owner's files as the guest's, and stores the guest's as the owner's."""
    ours, theirs = socket.socketpair()

    def hold_namespace() -> None:
        linux_unsafe.unshare(linux_unsafe.CLONE_NEWUSER)
        theirs.send(b".")
        theirs.recv(1)

    pid = fork(hold_namespace, keep=[theirs.fileno()])
    theirs.close()
    try:
        ours.recv(1)
        write_file(f"/proc/{pid}/uid_map", b"%d %d 1" % (owner.st_uid, guest_id))
        write_file(f"/proc/{pid}/gid_map", b"%d %d 1" % (owner.st_gid, guest_id))
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        ours.close()
        os.waitpid(pid, 0)
