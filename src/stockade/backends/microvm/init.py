"""The VM's first process. When it ends, for any reason, the kernel stops and the monitor exits.

It builds the walls that every policy shares, starts the guest, and waits; a snapshot is taken there. On the
control line the host then sends the rest of the policy and, last, the time and fresh entropy.
"""

import contextlib
import fcntl
import os
import resource
import select
import socket
import stat
import struct
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from stockade.backends.microvm.lines import CONTROL, Applied, GuestEnded, InitOrder, LateLimits, NotApplied, Renewal
from stockade.jail import rootfs, standalone
from stockade.jail.orders import Scratch, Standalone
from stockade.linux import syscalls_unsafe
from stockade.linux.descriptors import read_whole, write_file
from stockade.linux.processes import fork
from stockade.linux.syscalls_unsafe import MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REC, mount
from stockade.protocol import wire
from stockade.protocol.wire import GUEST_ID

_KERNEL_SETTINGS = {
    "kernel/modules_disabled": b"1",
    "kernel/dmesg_restrict": b"1",
    "kernel/kptr_restrict": b"2",
    "net/ipv4/ip_unprivileged_port_start": b"0",  # the supervisor answers DNS, and stands in for allowed hosts
    "user/max_user_namespaces": b"0",
    "vm/overcommit_memory": b"1",  # the cgroup decides, as on other backends, and not the size of the VM
}
_DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
_LINKS = {
    "ptmx": "pts/ptmx",
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
}
_CPU_PERIOD, _LEAST_CPU_QUOTA = 100_000, 1000
_MS_REMOUNT = 32
_RNDADDENTROPY, _RNDRESEEDCRNG = 0x4008_5203, 0x5207


def main(settings: dict[str, Any]) -> NoReturn:
    order = wire.from_plain(InitOrder, settings)
    _mount_proc()
    _set_up_kernel()
    cgroup = _make_cgroup(order.memory)
    log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    _mount_devices()
    scratch = rootfs.open_scratch(Scratch(order.memory, order.memory // 4096))  # until the policy's size is known
    for folder in rootfs.SCRATCH:
        os.chown(folder, GUEST_ID, GUEST_ID)

    syscalls_unsafe.unshare(syscalls_unsafe.CLONE_NEWPID)
    guest = os.pidfd_open(pid := fork(lambda: _become_guest(order.guest, cgroup), keep=[cgroup]))
    os.close(0)
    os.close(1)

    for expected in (LateLimits, Renewal):
        if guest in select.select([guest, CONTROL], [], [])[0]:
            break
        _obey(wire.Reader(expected), cgroup, scratch)
    # The host has nothing more to say, so a readable control line means that it is gone.
    select.select([guest, CONTROL], [], [])
    _tell_host(GuestEnded(by_memory=_was_killed_for_memory(pid, log)))
    os._exit(0)


def _was_killed_for_memory(pid: int, log: int) -> bool:
    """The kernel's log names each victim. The cgroup's count also has the kills that the guest survived."""
    with contextlib.suppress(BlockingIOError):
        while True:
            with contextlib.suppress(BrokenPipeError):  # older records were overwritten
                if b": Killed process %d (" % pid in os.read(log, 8192):
                    return True
    return False


def _mount_proc() -> None:
    mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)


def _set_up_kernel() -> None:
    for name, value in _KERNEL_SETTINGS.items():
        if os.path.exists(f"/proc/sys/{name}"):  # a kernel built without the feature has no switch for it
            write_file(f"/proc/sys/{name}", value)
    socket.sethostname("stockade")
    syscalls_unsafe.bring_up_loopback()


def _make_cgroup(memory: int) -> int:
    """For every process of the guest. The scratch space covers the mount, so the descriptor is the only way in."""
    mount("cgroup2", "/tmp", "cgroup2", MS_NOSUID | MS_NODEV | MS_NOEXEC)
    write_file("/tmp/cgroup.subtree_control", b"+cpu +memory +pids")
    os.mkdir("/tmp/guest")
    write_file("/tmp/guest/memory.max", b"%d" % memory)
    return os.open("/tmp/guest", os.O_RDONLY | os.O_DIRECTORY)


def _mount_devices() -> None:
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


def _become_guest(order: Standalone, cgroup: int) -> NoReturn:
    write_file("cgroup.procs", b"0", cgroup)
    os.close(cgroup)
    _mount_proc()
    # The kernel's defaults are below what a policy may ask for, and only root can raise them.
    resource.setrlimit(resource.RLIMIT_NOFILE, (order.rlimits["RLIMIT_NOFILE"],) * 2)
    resource.setrlimit(resource.RLIMIT_NPROC, (order.rlimits["RLIMIT_NPROC"],) * 2)
    os.setsid()
    syscalls_unsafe.empty_bounding_set()
    os.setgroups([])
    os.setresgid(GUEST_ID, GUEST_ID, GUEST_ID)
    os.setresuid(GUEST_ID, GUEST_ID, GUEST_ID)
    syscalls_unsafe.limit_capabilities()
    syscalls_unsafe.set_dumpable(True)  # as after an exec
    standalone.run(order)


def _obey(reader: wire.Reader[LateLimits | Renewal], cgroup: int, scratch: int) -> None:
    line = b""
    while not line.endswith(b"\n"):
        line += os.read(CONTROL, 65536) or os._exit(0)
    try:
        if isinstance(order := reader.decode(line), Renewal):
            _renew(bytes.fromhex(order.entropy), order.time_ns)
        else:
            _apply_limits(order, cgroup, scratch)
    except OSError as error:
        _tell_host(NotApplied(str(error)))
        os._exit(1)
    _tell_host(Applied())


def _apply_limits(limits: LateLimits, cgroup: int, scratch: int) -> None:
    size, files, paths, folders = limits.scratch
    if paths is not None:
        _restrict_workspace(paths)
    rootfs.add_folders(scratch, folders)
    for folder in folders:
        os.chown(folder, GUEST_ID, GUEST_ID)
    mount("none", "/tmp", "", _MS_REMOUNT | MS_NOSUID | MS_NODEV, f"size={size},nr_inodes={files}")
    if limits.cpus % 1:
        write_file("cpu.max", b"%d %d" % (max(_LEAST_CPU_QUOTA, limits.cpus * _CPU_PERIOD), _CPU_PERIOD), cgroup)
    write_file("pids.max", b"%d" % limits.processes, cgroup)
    # The guest is at rest, so no process is born between the listing and the limit.
    for pid in _read_lines("cgroup.procs", cgroup):
        resource.prlimit(int(pid), resource.RLIMIT_FSIZE, (limits.max_file_size,) * 2)


def _restrict_workspace(paths: Sequence[str]) -> None:
    for path in paths:
        folder = "/workspace"
        for name in path.removeprefix("/workspace/").split("/"):
            folder = f"{folder}/{name}"
            if not os.path.lexists(folder):
                os.mkdir(folder)
                os.chown(folder, GUEST_ID, GUEST_ID)
            elif os.path.islink(folder):
                raise OSError(f"a preloaded module left a link at {folder}")
        mount(folder, folder, flags=MS_BIND | MS_REC)
    _make_read_only("/workspace")


def _renew(entropy: bytes, time_ns: int) -> None:
    time.clock_settime_ns(time.CLOCK_REALTIME, time_ns)
    device = os.open("/dev/urandom", os.O_WRONLY)
    try:
        fcntl.ioctl(device, _RNDADDENTROPY, struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy)
        # Otherwise the new entropy would wait in the pool for up to a minute.
        fcntl.ioctl(device, _RNDRESEEDCRNG)
    finally:
        os.close(device)


def _make_read_only(path: str, also: int = 0) -> None:
    tree = os.open(path, os.O_PATH)
    syscalls_unsafe.restrict_tree(tree, MS_RDONLY | MS_NOSUID | also, recursive=False)
    os.close(tree)


def _read_lines(name: str, folder: int) -> list[bytes]:
    return read_whole(os.open(name, os.O_RDONLY, dir_fd=folder)).splitlines()


def _tell_host(message: Applied | NotApplied | GuestEnded) -> None:
    os.write(CONTROL, wire.encode(message) + b"\n")
