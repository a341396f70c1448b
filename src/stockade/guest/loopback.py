"""A new network namespace starts with its loopback device down."""

import fcntl
import socket
import struct

_SIOCSIFFLAGS = 0x8914
_UP_AND_RUNNING = struct.pack("16sH22x", b"lo", 0x41)


def bring_up() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, _UP_AND_RUNNING)
