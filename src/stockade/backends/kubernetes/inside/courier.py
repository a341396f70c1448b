"""Hands the channel to process 1."""

import os
import signal
import socket
import sys
import time
from typing import Any, NoReturn

from stockade.linux import syscalls_unsafe

_TRIES = 3000


def main(settings: dict[str, Any]) -> NoReturn:
    # It runs as the agent's user and stays in the pod's network, so it must be no freer than the agent.
    if not (program := settings["programs"].get(os.uname().machine)):
        sys.exit(f"The node must run on {' or '.join(settings['programs'])}")
    syscalls_unsafe.set_dumpable(False)
    syscalls_unsafe.forbid_new_privileges()
    syscalls_unsafe.load_seccomp(program)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with _connect(settings["door"]) as line:
        socket.send_fds(line, [b"+"], [0, 1, 2])
    os.closerange(0, 3)
    while True:
        signal.pause()


def _connect(door: str) -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    for _ in range(_TRIES):
        if line.connect_ex(door) == 0:
            return line
        time.sleep(0.02)
    sys.exit("Process 1 is not waiting for a channel")
