"""The first process's side of the handshake, and what it can find out about its container.

It runs inside a container, a pod or a hosted sandbox, so it uses the standard library alone.
"""

import marshal
import os
import re
import sys

from stockade.jail.orders import Standalone
from stockade.protocol import wire


def send_report(report: wire.Message) -> Standalone:
    """Tells the host what the engine built, and gives the order that comes back. Exits if the host refuses."""
    os.write(1, wire.encode(report) + b"\n")
    (size,) = wire.COUNT.unpack(_receive(wire.COUNT.size))
    if not size:
        sys.exit(1)
    return wire.from_plain(Standalone, marshal.loads(_receive(size)))


def _receive(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit(1)
    return data


def has_capabilities() -> bool:
    return any(int(held, 16) for held in re.findall(r"^Cap\w+:\s*(\w+)", read("/proc/self/status"), re.MULTILINE))


def writable_mount_points() -> list[str]:
    options = {row[4]: row[5] for row in (line.split(" ") for line in read("/proc/self/mountinfo").split("\n") if line)}
    points = (point for point, flags in options.items() if "rw" in flags.split(","))
    return [re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), point) for point in points]


def read(path: str) -> str:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except FileNotFoundError:
        return ""
