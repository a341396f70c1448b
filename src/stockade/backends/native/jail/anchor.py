"""The process that the caller starts, and whose death ends everything below it."""

import marshal
import os
import signal
import socket
import sys
from typing import Any, NoReturn

from stockade import wire
from stockade.backends.native.jail import porter, zygote
from stockade.guest import descriptors, linux_unsafe
from stockade.guest.forking import fork, read_whole


def main() -> NoReturn:
    control, porter_line = (socket.socket(fileno=int(each)) for each in sys.argv[3:5])
    config: dict[str, Any] = marshal.loads(read_whole(int(sys.argv[5])))
    owner = int(sys.argv[6])
    linux_unsafe.die_with(owner)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a caller that ignores it would pass that on
    own_pidfd = linux_unsafe.pidfd_open(os.getpid())

    porter_pid = fork(lambda: porter.serve(porter_line, own_pidfd), keep=[porter_line.fileno(), own_pidfd])
    porter_line.close()
    try:
        linux_unsafe.unshare(linux_unsafe.CLONE_NEWUSER | linux_unsafe.CLONE_NEWPID)
    except OSError as error:
        descriptors.send(control, wire.dumps({"refused": error.errno, "problem": str(error)}))
        os._exit(1)
    linux_unsafe.die_with(owner)

    # The caller now writes our id maps and places us in a cgroup.
    descriptors.send(control, wire.dumps({"porter": porter_pid}))
    if control.recv(1):
        zygote_pid = fork(lambda: zygote.serve(control, own_pidfd, config), keep=[control.fileno(), own_pidfd])
        control.close()
        os.waitpid(zygote_pid, 0)
    os.waitpid(porter_pid, 0)
    os._exit(0)
