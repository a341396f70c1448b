"""The two lines between the host and the VM's init: how they are opened, and what is said on the control line."""

from typing import NamedTuple

from stockade.jail.orders import Scratch, Standalone

CHANNEL_PORT, CONTROL_PORT = 1, 2
VSOCK_BASE = 5000
CONTROL = 3  # init's descriptor; the channel is on 0 and 1
BOOTED = b"B"


class InitOrder(NamedTuple):
    """Comes with init's code. A snapshot holds it."""

    guest: Standalone
    memory: int


class LateLimits(NamedTuple):
    """First on the control line: what may differ between the sandboxes of one snapshot."""

    cpus: float
    processes: int
    max_file_size: int
    scratch: Scratch


class Renewal(NamedTuple):
    """Second and last: makes a restored VM differ from its snapshot, and so from every other clone."""

    entropy: str  # in hex
    time_ns: int


class Applied(NamedTuple):
    """Init's answer to each of the two, unless it is NotApplied."""


class NotApplied(NamedTuple):
    problem: str


class GuestEnded(NamedTuple):
    by_memory: bool


def connect(descriptors: dict[int, tuple[int, ...]], vsock_base: int, booted: bytes) -> None:
    """Runs in the VM, apart from the rest of this module."""
    import os
    import sys
    import time

    def open_serial(port: int) -> int:
        while True:
            for name in os.listdir("/dev"):
                if name.startswith("vport") and name.endswith(f"p{port}"):
                    return os.open(f"/dev/{name}", os.O_RDWR)
            time.sleep(0.005)

    def accept_vsock(port: int) -> int:
        import socket

        with socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM) as listener:
            listener.bind((socket.VMADDR_CID_ANY, vsock_base + port))
            listener.listen(1)
            return listener.accept()[0].detach()

    open_line = {"serial": open_serial, "vsock": accept_vsock}[os.environ["STOCKADE_LINES"]]
    for port, numbers in descriptors.items():
        line = open_line(port)
        # A serial port reads as ended until the host's side is known to be open, whereas a write waits for that.
        os.write(line, booted)
        for number in numbers:
            os.dup2(line, number)
        if line not in numbers:
            os.close(line)
    sys.path[0] = ""  # as under `python -c`
