"""The process that the caller starts. It lays out the bundle in namespaces of its own, and its death ends runsc."""

import errno
import marshal
import os
import resource
import socket
import stat
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from stockade.jail import lockdown
from stockade.jail.anchor import start_mount_helper
from stockade.jail.orders import MountPoint, Refused, Scratch
from stockade.jail.rootfs import SCRATCH, is_within, make_mount_point, make_room
from stockade.linux import descriptors, syscalls_unsafe
from stockade.linux.descriptors import read_whole, write_file
from stockade.linux.processes import close_others, die_with_process, fork
from stockade.linux.syscalls_unsafe import MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_PRIVATE, MS_RDONLY, MS_REC, mount
from stockade.protocol import wire
from stockade.protocol.wire import Descriptor

_BUNDLE = "/tmp"
_RUNSC = f"{_BUNDLE}/runsc"
ROOT = f"{_BUNDLE}/root"
SCRATCH_SPACE = f"{_BUNDLE}/scratch"
MOUNTS = f"{_BUNDLE}/mounts"  # each under its index

_SYSTEM_MOUNT_POINTS = ("/proc", "/sys", "/dev", "/dev/pts")
_NAMESPACES = sum(lockdown.NAMESPACES[name] for name in ("user", "mnt", "pid", "net", "ipc"))


class RunscOrder(NamedTuple):
    """It may be too long for a message, so it is marshalled into a file, which is the last descriptor sent."""

    channel: Descriptor
    cgroups: list[Descriptor]
    runsc: Descriptor
    image: Descriptor
    mounts: list[MountPoint]
    scratch: Scratch
    added_files: Mapping[str, bytes]
    guest_id: int | None
    cores: Sequence[int] | None
    flags: Sequence[str]
    configuration: bytes


class HelperStarted(NamedTuple):
    pid: int
    pidfd: Descriptor


class RunscStarted(NamedTuple):
    pidfd: Descriptor
    proc: Descriptor  # of its PID namespace
    scratch: Descriptor


class NotBuilt(NamedTuple):
    problem: str


Progress = HelperStarted | RunscStarted | Refused | NotBuilt


def main() -> NoReturn:
    control_line, helper_line, owner = map(int, sys.argv[3:])
    control = socket.socket(fileno=control_line)
    own_pidfd, helper_pid = start_mount_helper(helper_line, owner)
    descriptors.send_message(control, HelperStarted(helper_pid, Descriptor(syscalls_unsafe.pidfd_open(helper_pid))))

    _, given = descriptors.receive(control)
    if given:
        order = wire.from_plain(RunscOrder, marshal.loads(read_whole(given.pop())), given)
        try:
            _enter_namespaces(order.guest_id)
        except OSError as error:
            descriptors.send_message(control, Refused(error.errno, str(error)))
        else:
            syscalls_unsafe.die_with(owner)  # a change of user has undone it
            first = fork(lambda: _become_runsc(control, own_pidfd, order), keep=[control_line, own_pidfd, *given])
            descriptors.close_all(given)
            control.close()
            os.waitpid(first, 0)
    os.waitpid(helper_pid, 0)
    os._exit(0)


def _enter_namespaces(guest_id: int | None) -> None:
    """runsc wants to be root, which it is only here. On the host it is the caller, or nobody if that is root."""
    if guest_id is not None:
        os.setgroups([])
        os.setresgid(guest_id, guest_id, guest_id)
        os.setresuid(guest_id, guest_id, guest_id)
        syscalls_unsafe.set_dumpable(True)
    uid, gid = os.geteuid(), os.getegid()
    syscalls_unsafe.unshare(_NAMESPACES)
    write_file("/proc/self/setgroups", b"deny")
    write_file("/proc/self/uid_map", b"0 %d 1" % uid)
    write_file("/proc/self/gid_map", b"0 %d 1" % gid)


def _become_runsc(control: socket.socket, anchor: int, order: RunscOrder) -> None:
    die_with_process(anchor)
    try:
        descriptors.join_cgroups(order.cgroups)
        mount("none", "/", flags=MS_REC | MS_PRIVATE)
        # runsc looks its children up by their numbers in our PID namespace.
        mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)
    except OSError as error:
        descriptors.send_message(control, Refused(error.errno, str(error)))
        return
    try:
        _build_bundle(order)
        _set_limits(order.cores)
    except OSError as error:
        descriptors.send_message(control, NotBuilt(str(error)))
        return
    handles = syscalls_unsafe.pidfd_open(1), os.open("/proc", os.O_RDONLY), os.open(SCRATCH_SPACE, os.O_RDONLY)
    descriptors.send_message(control, RunscStarted(*map(Descriptor, handles)))
    os.dup2(order.channel, 0)
    close_others([])
    os.execve(_RUNSC, ["runsc", *order.flags, f"--root={_BUNDLE}/state", "run", f"--bundle={_BUNDLE}", "stockade"], {})


def _set_limits(cores: Sequence[int] | None) -> None:
    syscalls_unsafe.forbid_new_privileges()
    lockdown.forbid_core_dumps()
    # Each file that gVisor has open or cached takes several descriptors on the host.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if cores:
        os.sched_setaffinity(0, cores)


def _build_bundle(order: RunscOrder) -> None:
    os.umask(0o022)
    mount("tmpfs", _BUNDLE, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755")
    _attach(order.runsc, _RUNSC)
    _attach(order.image, ROOT)
    _mount_scratch(order.scratch)
    writable = (*SCRATCH, *order.scratch.folders)
    for folder in (*_SYSTEM_MOUNT_POINTS, *writable):
        make_room(ROOT, folder, is_folder=True)
    for path, content in order.added_files.items():
        _add_to_image(path, content)
    for index, each in enumerate(order.mounts):
        assert each.tree is not None
        _attach(each.tree, f"{MOUNTS}/{index}")
        _prepare_target(each.path, each.is_folder, writable, earlier=[outer.path for outer in order.mounts[:index]])
    syscalls_unsafe.restrict_tree(os.open(ROOT, os.O_PATH), MS_RDONLY | MS_NOSUID | MS_NODEV)
    with open(f"{_BUNDLE}/config.json", "wb") as file:
        file.write(order.configuration)


def _mount_scratch(scratch: Scratch) -> None:
    """One tmpfs of the host's for all the writable folders. gVisor's own has a size each, and counts no files."""
    os.mkdir(SCRATCH_SPACE)
    mount("tmpfs", SCRATCH_SPACE, "tmpfs", MS_NOSUID | MS_NODEV, f"size={scratch.size},nr_inodes={scratch.files}")
    for folder in (*SCRATCH, *scratch.folders, *(scratch.paths or ())):
        os.makedirs(SCRATCH_SPACE + folder, exist_ok=True)
    os.chmod(f"{SCRATCH_SPACE}/tmp", 0o1777)


def _prepare_target(target: str, is_folder: bool, writable: Sequence[str], earlier: Sequence[str]) -> None:
    """runsc would otherwise make the mount point itself, in the image or in the caller's own folder."""
    outer = [index for index, each in enumerate(earlier) if is_within(target, each)]
    if outer:
        path = f"{MOUNTS}/{outer[-1]}" + target.removeprefix(earlier[outer[-1]])
        if os.path.realpath(path) != path or not os.path.exists(path):
            raise OSError(errno.ENOENT, f"{target} is inside another mount, so it must exist there and not be a link")
    elif any(is_within(target, folder) for folder in writable):
        make_mount_point(SCRATCH_SPACE + target, is_folder)
    else:
        make_room(ROOT, target, is_folder)


def _add_to_image(target: str, content: bytes) -> None:
    """An image's own file of that name stays."""
    if not os.path.lexists(ROOT + target):
        make_room(ROOT, target, is_folder=False)
        with open(ROOT + target, "wb") as file:
            file.write(content)


def _attach(tree: int, path: str) -> None:
    make_mount_point(path, stat.S_ISDIR(os.fstat(tree).st_mode))
    syscalls_unsafe.attach_tree(tree, path)
