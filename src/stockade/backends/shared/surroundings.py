"""What a container's first process finds around it. This is guest code."""

import re


def capabilities() -> list[str]:
    return re.findall(r"^Cap\w+:\s*(\w+)", read("/proc/self/status"), re.MULTILINE)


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
