"""The first process's side of the handshake, and what it can find out about its container.

It runs inside a container, a pod or a hosted sandbox, so it uses the standard library alone.
"""

import marshal
import os
import re
import sys

from stockade.jail.orders import Scratch, Standalone
from stockade.protocol import wire


def send_report(report: wire.Message) -> Standalone:
    """Tells the host what the engine built, and gives the order that comes back. Exits if the host refuses."""
    os.write(1, wire.encode(report) + b"\n")
    (size,) = wire.COUNT.unpack(_receive(wire.COUNT.size))
    if not size:
        sys.exit(1)
    return wire.from_plain(Standalone, marshal.loads(_receive(size)))


def _receive(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit(1)
    return data


def take_namespaces(scratch: Scratch | None, seal: bool = False) -> bool:
    """A network of the guest's own, and with `scratch` its own mounts too. `seal` makes all other files read-only.

    A fork tries first: a machine may grant a namespace and then refuse its use, and there is no way back out of one.
    """
    works = _can_enter(scratch, seal)
    # A folder that cannot be had must not cost a wall. The host finds it missing, and refuses.
    if not works and scratch and scratch.folders:
        works = _can_enter(scratch := scratch._replace(folders=()), seal)
    if works:
        _enter_namespaces(scratch, seal)
    return works


def _can_enter(scratch: Scratch | None, seal: bool) -> bool:
    if not (pid := os.fork()):
        try:
            _enter_namespaces(scratch, seal)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _enter_namespaces(scratch: Scratch | None, seal: bool) -> None:
    from stockade.jail import rootfs
    from stockade.linux import syscalls_unsafe
    from stockade.linux.descriptors import close_all, write_file
    from stockade.linux.syscalls_unsafe import CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWUSER, MS_RDONLY

    uid, gid = os.getuid(), os.getgid()
    syscalls_unsafe.unshare(CLONE_NEWUSER | CLONE_NEWNET | (CLONE_NEWNS if scratch else 0))
    if os.path.exists("/proc/self/setgroups"):  # gVisor has none
        write_file("/proc/self/setgroups", b"deny")
    write_file("/proc/self/uid_map", b"%d %d 1" % (wire.GUEST_ID if scratch else uid, uid))
    write_file("/proc/self/gid_map", b"%d %d 1" % (wire.GUEST_ID, gid))
    syscalls_unsafe.bring_up_loopback()
    if seal:
        proc = syscalls_unsafe.clone_tree("/proc")  # stays writable, for oom_score_adj
        syscalls_unsafe.restrict_tree(root := os.open("/", os.O_PATH), MS_RDONLY)
        syscalls_unsafe.attach_tree(proc, "/proc")
        close_all([proc, root])
    if scratch:
        top = rootfs.open_scratch(scratch)
        # A read-only mount would not close the sockets in /run.
        for folder in filter(os.path.isdir, ["/dev/mqueue", "/run"] if seal else ["/dev/mqueue"]):
            syscalls_unsafe.mount("tmpfs", folder, "tmpfs", MS_RDONLY)
        rootfs.add_folders(top, scratch.folders)
    syscalls_unsafe.empty_bounding_set()
    syscalls_unsafe.limit_capabilities()


def has_capabilities() -> bool:
    return any(int(held, 16) for held in re.findall(r"^Cap\w+:\s*(\w+)", read("/proc/self/status"), re.MULTILINE))


def mount_points() -> dict[str, list[str]]:
    """With the options of each."""
    rows = (line.split(" ") for line in read("/proc/self/mountinfo").split("\n") if line)
    return {re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), row[4]): row[5].split(",") for row in rows}


def writable_mount_points() -> list[str]:
    return [point for point, options in mount_points().items() if "rw" in options]


def read(path: str) -> str:
    try:
        with open(path, errors="surrogateescape", newline="\n") as file:
            return file.read()
    except FileNotFoundError:
        return ""
