"""The one jail process that still sees the host. It talks to the caller alone, never to a sandbox."""

import errno
import functools
import os
import select
import socket
import stat

from stockade.jail import overlay
from stockade.jail.orders import Fetch, Fetched, Refused, RemoveAtExit
from stockade.linux import descriptors, syscalls_unsafe
from stockade.linux.descriptors import write_file
from stockade.linux.processes import fork
from stockade.protocol import wire

_ORDERS = wire.Reader[Fetch | RemoveAtExit](Fetch | RemoveAtExit)


def serve(line: socket.socket, anchor: int) -> None:
    cgroups: list[str] = []
    poller = select.poll()
    poller.register(line, select.POLLIN)
    poller.register(anchor, select.POLLIN)
    try:
        while line.fileno() in dict(poller.poll()):
            order = descriptors.receive_message(line, _ORDERS)
            if order is None:
                break
            if isinstance(order, RemoveAtExit):
                cgroups += order.cgroups
            else:
                os.waitpid(fork(functools.partial(_answer, order), keep=[order.reply_to]), 0)
                os.close(order.reply_to)
    finally:
        for tree in cgroups:
            descriptors.remove_cgroup_tree(tree, timeout=10)


def _answer(order: Fetch) -> None:
    line = socket.socket(fileno=order.reply_to)
    try:
        descriptors.send_message(
            line,
            Fetched(
                wire.Descriptor(_overlay(order) if order.layers else _fetch(order.path, order.writable, order.guest_id))
            ),
        )
    except OSError as error:
        descriptors.send_message(line, Refused(error.errno, str(error.strerror)))


def _fetch(path: str, writable: bool, guest_id: int | None) -> int:
    """A detached mount of `path`. `guest_id` is given where the guest is not the caller's own user."""
    try:
        tree = _clone_without_links(path)
    except PermissionError:
        syscalls_unsafe.unshare(syscalls_unsafe.CLONE_NEWUSER | syscalls_unsafe.CLONE_NEWNS)
        tree = _clone_without_links(path)
    attributes = syscalls_unsafe.MS_NOSUID | syscalls_unsafe.MS_NODEV | (0 if writable else syscalls_unsafe.MS_RDONLY)
    syscalls_unsafe.restrict_tree(tree, attributes)
    if guest_id is None:
        return tree
    owner = os.fstat(tree)
    try:
        syscalls_unsafe.restrict_tree(tree, syscalls_unsafe.MOUNT_ATTR_IDMAP, _id_map(owner, guest_id))
    except OSError as error:
        if writable or not owner.st_mode & stat.S_IROTH:
            cure = "use a folder on ext4, XFS or Btrfs, run as a plain user, or copy it with files.upload()"
            cause = f"root can share it only as an id-mapped mount, which was refused ({error.strerror})"
            raise OSError(error.errno, f"{cause}; {cure}") from error
    return tree


def _overlay(order: Fetch) -> int:
    overlay.enter_namespaces(is_root=order.guest_id is not None)
    lower = _fetch(order.path, True, order.guest_id)
    syscalls_unsafe.restrict_tree(lower, syscalls_unsafe.MS_RDONLY)
    tree = overlay.mount(lower, str(order.layers))
    syscalls_unsafe.restrict_tree(tree, 0 if order.writable else syscalls_unsafe.MS_RDONLY)
    return tree


def _clone_without_links(path: str) -> int:
    """A guest with a writable mount around `path` could have put a link there since the caller checked it."""
    opened = os.open(path, os.O_PATH)
    if os.readlink(f"/proc/self/fd/{opened}") != path:
        raise OSError(errno.ELOOP, "it has become a link since the policy was made")
    return syscalls_unsafe.clone_tree(f"/proc/self/fd/{opened}")


def _id_map(owner: os.stat_result, guest_id: int) -> int:
    """A user namespace that shows the owner's files as the guest's, and stores the guest's as the owner's."""
    ours, theirs = socket.socketpair()

    def hold_namespace() -> None:
        syscalls_unsafe.unshare(syscalls_unsafe.CLONE_NEWUSER)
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
