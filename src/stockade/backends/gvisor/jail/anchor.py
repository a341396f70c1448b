"""The process that the caller starts, and whose death ends runsc."""

import os
import resource
import select
import signal
import socket
import sys
from typing import Any, NoReturn

from stockade.backends.gvisor.jail import stage
from stockade.jail import lockdown, mount_helper
from stockade.linux import descriptors, syscalls_unsafe
from stockade.linux.descriptors import read_whole, write_file
from stockade.linux.processes import close_others, fork
from stockade.protocol import wire

_NAMESPACES = sum(lockdown.NAMESPACES[name] for name in ("user", "mnt", "pid", "net", "ipc"))


def main() -> NoReturn:
    control, porter_line = (socket.socket(fileno=int(each)) for each in sys.argv[3:5])
    owner = int(sys.argv[5])
    syscalls_unsafe.die_with(owner)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a caller that ignores it would pass that on
    own_pidfd = syscalls_unsafe.pidfd_open(os.getpid())
    porter_pid = fork(lambda: mount_helper.serve(porter_line, own_pidfd), keep=[porter_line.fileno(), own_pidfd])
    porter_line.close()
    descriptors.send(control, wire.dumps({"porter": porter_pid}), [syscalls_unsafe.pidfd_open(porter_pid)])

    _, given = descriptors.receive(control)
    if given:
        order = wire.loads(read_whole(given.pop(0)))
        try:
            _enter_namespaces(order["guest_id"])
        except OSError as error:
            _report(control, error, "refused")
        else:
            syscalls_unsafe.die_with(owner)  # a change of user has undone it
            kept = [control.fileno(), own_pidfd, *given]
            first = fork(lambda: _become_runsc(control, own_pidfd, order, given), kept)
            descriptors.close_all(given)
            control.close()
            os.waitpid(first, 0)
    os.waitpid(porter_pid, 0)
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


def _become_runsc(control: socket.socket, anchor: int, order: dict[str, Any], given: list[int]) -> None:
    """`given` is the channel, then the cgroups, then the trees that `stage.build` takes."""
    channel, cgroups, trees = given[0], given[1 : 1 + order["cgroups"]], given[1 + order["cgroups"] :]
    syscalls_unsafe.die_with_parent()
    watcher = select.poll()
    watcher.register(anchor, select.POLLIN)
    if watcher.poll(0):
        return
    try:
        descriptors.join_cgroups(cgroups)
        stage.mount_proc()
    except OSError as error:
        _report(control, error, "refused")
        return
    try:
        stage.build(order, trees)
        _set_limits(order["cores"])
    except OSError as error:
        _report(control, error, "failed")
        return
    handles = [syscalls_unsafe.pidfd_open(1), os.open("/proc", os.O_RDONLY), os.open(stage.SCRATCH_SPACE, os.O_RDONLY)]
    descriptors.send(control, wire.dumps({}), handles)
    os.dup2(channel, 0)
    close_others([])
    command = ["runsc", *order["flags"], f"--root={stage.STATE}", "run", f"--bundle={stage.BUNDLE}", "stockade"]
    os.execve(stage.RUNSC, command, {})


def _set_limits(cores: list[int] | None) -> None:
    syscalls_unsafe.forbid_new_privileges()
    lockdown.forbid_core_dumps()
    # Each file that gVisor has open or cached takes several descriptors on the host.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if cores:
        os.sched_setaffinity(0, cores)


def _report(control: socket.socket, error: OSError, kind: str) -> None:
    descriptors.send(control, wire.dumps({kind: error.errno, "problem": str(error)}))
