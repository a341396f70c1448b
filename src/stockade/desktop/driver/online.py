"""Keeps Chromium from telling pages that they are offline.

It lists the network devices over netlink, finds only loopback, and sets navigator.onLine to false although the proxy
works. Where it cannot open a netlink socket it assumes that it is online. The filter here only takes away.
"""

import errno
import os
import socket
import struct

from stockade.linux import syscalls_unsafe

_SOCKET_CALL = {"x86_64": 41, "aarch64": 198}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER, _FIRST_ARGUMENT = 0, 16  # offsets in struct seccomp_data
_ALLOW, _FAIL_WITH = 0x7FFF_0000, 0x5_0000


def refuse_netlink() -> None:
    """For the calling thread, and the processes that it starts."""
    if (call := _SOCKET_CALL.get(os.uname().machine)) is None:
        return
    program = [
        (_LOAD, 0, 0, _NUMBER),
        (_JUMP_IF_EQUAL, 0, 3, call),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_JUMP_IF_EQUAL, 0, 1, socket.AF_NETLINK),
        (_RETURN, 0, 0, _FAIL_WITH | errno.EAFNOSUPPORT),
        (_RETURN, 0, 0, _ALLOW),
    ]
    syscalls_unsafe.load_seccomp(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
