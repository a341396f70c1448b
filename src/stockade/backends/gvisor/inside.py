"""The first code that gVisor's kernel runs. It becomes the guest's user, and then the supervisor.

Without root or subordinate ids, runsc has one user on the host, and shows that user's files as uid 0's. So we start
as uid 0, and a user namespace within gVisor renames it. It is the same for a caller who is root.
"""

import os
from typing import Any, NoReturn

from stockade.jail import standalone
from stockade.jail.orders import Standalone
from stockade.linux import syscalls_unsafe
from stockade.linux.descriptors import write_file
from stockade.protocol import wire
from stockade.protocol.messages import NotLoaded

_NOBODY = 65534
_UNWANTED_DEVICES = ("/dev/fuse", "/dev/net/tun")


def main(order: dict[str, Any]) -> NoReturn:
    # Given one socket as both stdin and stdout, gVisor makes one of the two non-blocking, at random.
    os.dup2(0, 1)
    try:
        _hide_supervisor()
        _close_dev()
        _become(wire.GUEST_ID)
    except OSError as error:
        os.write(1, wire.encode(NotLoaded(f"gVisor refused a step of the lockdown: {error}")) + b"\n")
        os._exit(1)
    standalone.run(wire.from_plain(Standalone, order))


def _hide_supervisor() -> None:
    """gVisor shows these to any process of the same user, dumpable or not. Our pipes could be opened through them."""
    for name in ("fd", "task"):
        syscalls_unsafe.mount("tmpfs", f"/proc/1/{name}", "tmpfs", syscalls_unsafe.MS_RDONLY, "mode=0")
    closed = "/dev/closed"
    os.close(os.open(closed, os.O_CREAT, 0))
    os.chown(closed, _NOBODY, _NOBODY)
    syscalls_unsafe.mount(closed, "/proc/1/environ", flags=syscalls_unsafe.MS_BIND)
    os.unlink(closed)


def _close_dev() -> None:
    """gVisor's /dev is a tmpfs with no size, which its owner could fill."""
    for path in filter(os.path.exists, _UNWANTED_DEVICES):
        os.unlink(path)
    for folder, inner, _ in os.walk("/dev"):
        inner[:] = set(inner) - {"pts", "shm"}
        os.chmod(folder, 0o755)
        os.chown(folder, _NOBODY, _NOBODY)


def _become(guest_id: int) -> None:
    syscalls_unsafe.unshare(syscalls_unsafe.CLONE_NEWUSER)
    for name in ("uid_map", "gid_map"):
        write_file(f"/proc/self/{name}", b"%d 0 1\n" % guest_id)
    syscalls_unsafe.empty_bounding_set()
    syscalls_unsafe.limit_capabilities()
