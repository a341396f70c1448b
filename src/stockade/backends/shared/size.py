"""Puts a sandbox's memory and cores where programs look for them: in /sys, laid out as the host's cgroups are."""

import contextlib
import functools
import glob
import math
import os
from collections.abc import Collection, Sequence

from stockade.jail.orders import Size
from stockade.jail.rootfs import CGROUP_FOLDERS

_CGROUP, _CPU = "/sys/fs/cgroup", "/sys/devices/system/cpu"
_ONLINE = "/sys/fs/cpus_online"  # of all /sys, only /sys/fs is each sandbox's own
_PERIOD = 100_000
LINKS = {f"{_CPU}/online": _ONLINE}


def processors() -> dict[str, bytes]:
    """All of the host's, since programs size tables by them that they index by the core they run on."""
    files = {f"{folder}/online": b"1\n" for folder in glob.glob(f"{_CPU}/cpu[0-9]*")}
    for path in (f"{_CPU}/possible", f"{_CPU}/present"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            files[path] = file.read()
    return files


def describe(memory: int, cpus: float, cores: Sequence[int] | None, controllers: Collection[str]) -> Size:
    """`cores` are those that the sandbox is pinned to, and `controllers` those of its own cgroup."""
    quota, hierarchies = round(cpus * _PERIOD), _v1_hierarchies() or {_CGROUP: ""}
    limits: dict[str, object] = {}
    if _CGROUP in hierarchies:
        own = {_CGROUP} if "memory" in controllers else set()
        limits |= {} if own else {"memory.max": memory, "memory.high": memory, "cpu.max": f"{quota} {_PERIOD}"}
    else:
        own = {CGROUP_FOLDERS[name] for name in controllers}
        if "memory" not in controllers:
            limits |= {"memory/memory.limit_in_bytes": memory, "memory/memory.soft_limit_in_bytes": memory}
        if "cpu" not in controllers:
            limits |= {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": _PERIOD}
    online = ",".join(map(str, sorted(cores or os.sched_getaffinity(0))[: math.ceil(cpus)]))
    return Size(
        {_ONLINE: f"{online}\n"} | {f"{_CGROUP}/{name}": f"{value}\n" for name, value in limits.items()},
        {folder: each for folder, each in hierarchies.items() if folder not in own},
        {folder: each for folder, each in hierarchies.items() if folder in own},
    )


@functools.cache
def _v1_hierarchies() -> dict[str, str]:
    """By the folder of each controller that Java asks for. Empty where `memory` is on v2."""
    listed = []
    with contextlib.suppress(OSError), open("/proc/self/cgroup", errors="replace") as file:
        listed = [line.split(":")[1] for line in file]
    found = {folder: each for name, folder in CGROUP_FOLDERS.items() for each in listed if name in each.split(",")}
    return found if CGROUP_FOLDERS["memory"] in found else {}
