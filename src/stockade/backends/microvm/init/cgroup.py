"""The cgroup, inside the VM, that holds every process of the guest."""

import os
import resource

from stockade.linux.descriptors import read_whole, write_file

_PERIOD = 100_000
_LEAST_QUOTA = 1000


class Cgroup:
    def __init__(self, root: int, memory: int) -> None:
        write_file("cgroup.subtree_control", b"+cpu +memory +pids", root)
        os.mkdir("guest", dir_fd=root)
        self.folder = os.open("guest", os.O_RDONLY | os.O_DIRECTORY, dir_fd=root)
        write_file("memory.max", b"%d" % memory, self.folder)

    def join(self) -> None:
        write_file("cgroup.procs", b"0", self.folder)

    def limit(self, cpus: float, processes: int, max_file_size: int) -> None:
        """Call while the guest is at rest, so that no process is born between the listing and the limit."""
        if cpus % 1:
            write_file("cpu.max", b"%d %d" % (max(_LEAST_QUOTA, cpus * _PERIOD), _PERIOD), self.folder)
        write_file("pids.max", b"%d" % processes, self.folder)
        for pid in self._read("cgroup.procs").split():
            resource.prlimit(int(pid), resource.RLIMIT_FSIZE, (max_file_size, max_file_size))

    def has_killed(self) -> bool:
        return b"oom_kill 0" not in self._read("memory.events").splitlines()

    def _read(self, name: str) -> bytes:
        return read_whole(os.open(name, os.O_RDONLY, dir_fd=self.folder))
