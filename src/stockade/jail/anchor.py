"""The process that the caller starts, and whose death ends everything below it."""

import marshal
import os
import signal
import socket
import sys
from typing import NoReturn

from stockade.jail import mount_helper
from stockade.jail.orders import Anchored, JailOrder, Refused
from stockade.linux import descriptors, syscalls_unsafe
from stockade.linux.descriptors import read_whole
from stockade.linux.processes import fork
from stockade.protocol import wire


def start_mount_helper(line: int, owner: int) -> tuple[int, int]:
    """The first step of any anchor, which from now on dies with `owner`. Gives our pidfd and the helper's pid."""
    syscalls_unsafe.die_with(owner)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a caller that ignores it would pass that on
    own_pidfd = syscalls_unsafe.pidfd_open(os.getpid())
    with socket.socket(fileno=line) as helper_line:
        return own_pidfd, fork(lambda: mount_helper.serve(helper_line, own_pidfd), keep=[line, own_pidfd])


def main() -> NoReturn:
    from stockade.jail import zygote  # gVisor's anchor imports this module too, once for each sandbox

    control_line, helper_line, order_file, owner = map(int, sys.argv[3:])
    control = socket.socket(fileno=control_line)
    own_pidfd, helper_pid = start_mount_helper(helper_line, owner)
    try:
        syscalls_unsafe.unshare(syscalls_unsafe.CLONE_NEWUSER | syscalls_unsafe.CLONE_NEWPID)
    except OSError as error:
        descriptors.send_message(control, Refused(error.errno, str(error)))
        os._exit(1)
    syscalls_unsafe.die_with(owner)

    # The caller now writes our id maps and places us in a cgroup. It wrote the order while we started.
    descriptors.send_message(control, Anchored(helper_pid))
    if control.recv(1):
        order = wire.from_plain(JailOrder, marshal.loads(read_whole(order_file)))
        zygote_pid = fork(lambda: zygote.serve(control, own_pidfd, order), keep=[control.fileno(), own_pidfd])
        control.close()
        os.waitpid(zygote_pid, 0)
    os.waitpid(helper_pid, 0)
    os._exit(0)
