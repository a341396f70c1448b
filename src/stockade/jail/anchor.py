"""The process that the caller starts, and whose death ends everything below it."""

import marshal
import os
import signal
import socket
import sys
from typing import NoReturn

from stockade.jail import mount_helper, zygote
from stockade.jail.orders import Anchored, JailOrder, Refused
from stockade.linux import descriptors, syscalls_unsafe
from stockade.linux.descriptors import read_whole
from stockade.linux.processes import fork
from stockade.protocol import wire


def main() -> NoReturn:
    control, helper_line = (socket.socket(fileno=int(each)) for each in sys.argv[3:5])
    order = wire.from_plain(JailOrder, marshal.loads(read_whole(int(sys.argv[5]))))
    owner = int(sys.argv[6])
    syscalls_unsafe.die_with(owner)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a caller that ignores it would pass that on
    own_pidfd = syscalls_unsafe.pidfd_open(os.getpid())

    helper_pid = fork(lambda: mount_helper.serve(helper_line, own_pidfd), keep=[helper_line.fileno(), own_pidfd])
    helper_line.close()
    try:
        syscalls_unsafe.unshare(syscalls_unsafe.CLONE_NEWUSER | syscalls_unsafe.CLONE_NEWPID)
    except OSError as error:
        descriptors.send_message(control, Refused(error.errno, str(error)))
        os._exit(1)
    syscalls_unsafe.die_with(owner)

    # The caller now writes our id maps and places us in a cgroup.
    descriptors.send_message(control, Anchored(helper_pid))
    if control.recv(1):
        zygote_pid = fork(lambda: zygote.serve(control, own_pidfd, order), keep=[control.fileno(), own_pidfd])
        control.close()
        os.waitpid(zygote_pid, 0)
    os.waitpid(helper_pid, 0)
    os._exit(0)
