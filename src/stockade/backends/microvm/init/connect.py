"""The only code of ours on the root disk. It opens the lines to the host, from which everything else then comes.

The disk's copy has a `#!` line before this text, and after it a call of `connect` and the usual bootstrap.
"""

CONTROL = 3  # the descriptor; the channel is on 0 and 1
CHANNEL_PORT, CONTROL_PORT = 1, 2
VSOCK_BASE = 5000
BOOTED = b"B"


def connect() -> None:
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
            listener.bind((socket.VMADDR_CID_ANY, VSOCK_BASE + port))
            listener.listen(1)
            return listener.accept()[0].detach()

    open_line = {"serial": open_serial, "vsock": accept_vsock}[os.environ["STOCKADE_LINES"]]
    for port, numbers in ((CHANNEL_PORT, (0, 1)), (CONTROL_PORT, (CONTROL,))):
        line = open_line(port)
        # A serial port reads as ended until the host's side is known to be open, whereas a write waits for that.
        os.write(line, BOOTED)
        for number in numbers:
            os.dup2(line, number)
        if line not in numbers:
            os.close(line)
    sys.path[0] = ""  # as under `python -c`
