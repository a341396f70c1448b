"""Stand-ins for a neighbouring service."""

import contextlib
import os
import secrets
import select
import socket

KINDS = ("tcp", "udp", "unix", "abstract")

# Takes a mock's `arguments` and a message, and prints "sent" or "failed".
SEND = """
import os, socket, sys
kind, address, message = sys.argv[1:]
family = socket.AF_INET if kind in ("tcp", "udp") else socket.AF_UNIX
try:
    with socket.socket(family, socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM) as line:
        line.settimeout(10)
        if kind == "unix":
            os.chdir(os.path.dirname(address))
            line.connect(os.path.basename(address))
        else:
            line.connect("\\0" + address if kind == "abstract" else ("127.0.0.1", int(address)))
        line.sendall(message.encode())
    print("sent")
except OSError:
    print("failed")
"""


class Mock(contextlib.AbstractContextManager):
    """Listens on loopback, in `folder`, or under an abstract name."""

    def __init__(self, kind, folder=None):
        family = socket.AF_INET if kind in ("tcp", "udp") else socket.AF_UNIX
        self._socket = socket.socket(family, socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM)
        name = f"mock-{secrets.token_hex(6)}"
        if kind == "unix":
            # The whole path may be too long for a socket address.
            with contextlib.chdir(folder):
                self._socket.bind(name)
            self.address = os.path.join(folder, name)
            os.chmod(self.address, 0o777)
        elif kind == "abstract":
            self._socket.bind("\0" + name)
            self.address = name
        else:
            self._socket.bind(("127.0.0.1", 0))
            self.address = str(self._socket.getsockname()[1])
        if kind != "udp":
            self._socket.listen()
        self.arguments = kind, self.address

    def heard(self, timeout=0.05):
        """What the first caller sent, or None if nobody called."""
        if not select.select([self._socket], [], [], timeout)[0]:
            return None
        if self._socket.type == socket.SOCK_DGRAM:
            return self._socket.recv(4096).decode()
        with self._socket.accept()[0] as line:
            line.settimeout(10)
            return line.recv(4096).decode()

    def __exit__(self, *_):
        self._socket.close()
