"""Holds `memory` and `cpus` for a sandbox that runs as this host's processes: by a cgroup, or else by a watchdog."""

import asyncio
import itertools
import math
import os

from stockade.backends.base import Instance, Spec
from stockade.backends.shared.anchor import TEARDOWN_TIMEOUT
from stockade.errors import BackendUnavailable
from stockade.jail.orders import Limits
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

    def _limits(self, is_on_disk: bool) -> Limits:
        spec = self._spec
        # An outer bound on each process, should the watchdog be late. Thread stacks and libraries count in it.
        data = spec.memory + spec.processes * (8 << 20) + (1 << 30)
        return Limits(spec.processes, spec.max_file_size, self._watched()[0] and data, self._pick_cores(), is_on_disk)

    def _watched(self) -> tuple[int | None, float | None]:
        """`memory` and `cpus`, where a watchdog holds them."""
        spec, holders = self._spec, self.limits
        memory = spec.memory if holders["memory"] == "watchdog" else None
        return memory, spec.cpus if holders["cpus"] == "watchdog" else None

    def _start_watching(self, kind: type[Watchdog], proc: int, scratch: int) -> None:
        """Takes over the two descriptors."""
        memory, cpus = self._watched()
        if memory or cpus:
            self._watchdog = kind(proc, scratch, memory, cpus)
        else:
            descriptors.close_all([proc, scratch])

    def _stop_watching(self) -> None:
        self._final_memory_kills = self.memory_kills()
        if self._watchdog:
            self._watchdog.close()

    async def _remove_cgroup(self) -> None:
        """A sandbox that was called off as it was built ends by itself, a moment later."""
        pause = 0.001
        # One that stays busy goes with the jail's tree.
        while not self._cgroup.remove() and pause < TEARDOWN_TIMEOUT:
            await asyncio.sleep(pause)
            pause *= 2
