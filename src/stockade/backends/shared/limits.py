"""Holds `memory` and `cpus` for a sandbox that runs as this host's processes: by a cgroup, or else by a watchdog."""

import itertools
import math
import os

from stockade.backends.base import Instance, Spec
from stockade.errors import BackendUnavailable
from stockade.linux import descriptors
from stockade.linux.cgroups import Cgroup, Tree
from stockade.linux.watchdog import Watchdog

GET_CGROUPS = "Run in a systemd user session, or set STOCKADE_CGROUP to a delegated cgroup v2 folder."

_next_core = itertools.count(os.getpid())


class LimitedInstance(Instance):
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._cgroup = Cgroup(0, {})
        self._watchdog: Watchdog | None = None
        self._final_memory_kills: int | None = None

    def expect_work(self) -> None:
        if self._watchdog:
            self._watchdog.wake()

    def memory_kills(self) -> int:
        if self._final_memory_kills is not None:
            return self._final_memory_kills
        if "memory" in self._cgroup.folders:
            return self._cgroup.memory_kills()
        return self._watchdog.kills if self._watchdog else 0

    def _choose_holders(self, tree: Tree, disk: str) -> None:
        in_cgroup = f"cgroup v{tree.version}"
        self.limits = {
            "memory": in_cgroup if "memory" in tree.folders else "watchdog",
            "cpus": in_cgroup if "cpu" in tree.folders else "watchdog" if self._spec.cpus % 1 else "affinity",
            "processes": "rlimit",
            "disk": disk,
            "max_file_size": "rlimit",
        }
        watched = [name for name, holder in self.limits.items() if holder == "watchdog"]
        if watched and self._spec.strict_limits:
            raise BackendUnavailable(
                f"strict_limits is set, but with no cgroup here `{'` and `'.join(watched)}` could only be watched. "
                f"{GET_CGROUPS}"
            )

    def _pick_cores(self) -> list[int] | None:
        """None where a cgroup holds `cpus`."""
        if "cpu" in self._cgroup.folders:
            return None
        cores = sorted(os.sched_getaffinity(0))
        return [cores[next(_next_core) % len(cores)] for _ in range(min(math.ceil(self._spec.cpus), len(cores)))]

    def _start_watching(self, kind: type[Watchdog], proc: int, scratch: int) -> None:
        """Takes over the two descriptors."""
        memory = self._spec.memory if self.limits["memory"] == "watchdog" else None
        cpus = self._spec.cpus if self.limits["cpus"] == "watchdog" else None
        if memory or cpus:
            self._watchdog = kind(proc, scratch, memory, cpus)
        else:
            descriptors.close_all([proc, scratch])

    def _stop_watching(self) -> None:
        self._final_memory_kills = self.memory_kills()
        if self._watchdog:
            self._watchdog.close()
