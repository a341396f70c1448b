"""Gets the channel to a pod's first process. This runs in the pod, so it uses the standard library alone.

The channel has to come by `exec`, since `attach` would copy it into the node's logs. But the supervisor has to be
process 1, which the agent cannot signal and whose end is the end of every process. So the process that `exec` starts
hands its stdin and stdout to process 1, and then only keeps the `exec` open. Process 1 exits when the channel closes,
and so when its owner dies; it also exits if no channel comes in time.
"""

import os
import signal
import socket
import sys
import time
from typing import Any, NamedTuple, NoReturn

from stockade.protocol import wire

_ADDRESS = "\0stockade"
_TRIES = 3000

# Comes before the bootstrap in process 1. A runtime ends an `exec` once its stderr has closed, so one copy stays open.
RECEIVE_CHANNEL = f"""
def wait():
    import os, socket
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind({_ADDRESS!r})
        listener.listen()
        listener.settimeout(120)
        with listener.accept()[0] as line:
            given = socket.recv_fds(line, 1, 3)[1]
    for number, descriptor in enumerate(given):
        os.dup2(descriptor, number)
    os.close(given[0])
    os.close(given[1])
    os.set_inheritable(given[2], False)
globals().pop("wait")()
"""


class HandoverOrder(NamedTuple):
    filters: dict[str, bytes]  # by machine


def main(plain: dict[str, Any]) -> NoReturn:
    """The process that `exec` starts. It is the agent's user in the pod's network, so it gets the agent's filter."""
    from stockade.linux import syscalls_unsafe  # needs Linux, and any host imports this module

    filters = wire.from_plain(HandoverOrder, plain).filters
    if not (program := filters.get(os.uname().machine)):
        sys.exit(f"The node must run on {' or '.join(filters)}")
    syscalls_unsafe.set_dumpable(False)
    syscalls_unsafe.forbid_new_privileges()
    syscalls_unsafe.load_seccomp(program)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with _connect() as line:
        socket.send_fds(line, [b"+"], [0, 1, 2])
    os.closerange(0, 3)
    while True:
        signal.pause()


def _connect() -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    for _ in range(_TRIES):
        if line.connect_ex(_ADDRESS) == 0:
            return line
        time.sleep(0.02)
    sys.exit("Process 1 is not waiting for a channel")
