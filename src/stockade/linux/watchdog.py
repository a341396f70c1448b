"""Holds the memory and CPU limits from outside, by sampling, on a host that gives us no cgroup.

It reads the sandbox's own /proc, through a descriptor that was handed over before any agent code ran.
"""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Iterable

from stockade.linux import syscalls_unsafe
from stockade.linux.descriptors import read_file

_BUSY_INTERVAL = 0.02
_IDLE_INTERVAL = 1.0
_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS = os.sysconf("SC_CLK_TCK")
_OUT_OF_REACH = (FileNotFoundError, ProcessLookupError, PermissionError)


class Watchdog:
    _first = "1"  # the supervisor
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, proc: int, scratch: int, memory: int | None, cpus: float | None) -> None:
        self._proc = proc
        self._scratch = scratch
        self._memory = memory
        self._cpus = cpus
        self.kills = 0
        self.keeps_stopped = False  # while the sandbox is paused, which our SIGCONT would undo
        self._interval = _BUSY_INTERVAL
        self._last_activity: tuple[int, int] = (0, 0)
        self._last_time = time.monotonic()
        self._cpu_debt = 0.0
        self._paused: list[str] = []
        self._victim = ""
        self._sample_in(self._interval)

    def wake(self) -> None:
        if self._interval > _BUSY_INTERVAL and not self._paused:
            self._interval = _BUSY_INTERVAL
            self._sample_in(self._interval)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        os.close(self._proc)
        os.close(self._scratch)

    def _sample_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._sample)

    def _pids(self) -> Iterable[str]:
        return filter(str.isdigit, os.listdir(self._proc))

    def _in_files(self) -> int:
        scratch = os.fstatvfs(self._scratch)
        return (scratch.f_blocks - scratch.f_bfree) * scratch.f_frsize

    def _sample(self) -> None:
        try:
            if not self.keeps_stopped:
                self._resume()
            wait = self._check()
        except OSError:  # the sandbox is ending, or we are out of descriptors for the moment
            wait = _BUSY_INTERVAL
        self._sample_in(wait)

    def _resume(self) -> None:
        # Children first, so that a shell never sees its job stopped. Those that are not reached stay listed.
        while self._paused:
            self._signal(self._paused[-1], signal.SIGCONT)
            self._paused.pop()

    def _check(self) -> float:
        ticks, resident = 0, {}
        for pid in self._pids():
            if fields := self._read(f"{pid}/stat").rpartition(b")")[2].split():
                ticks += sum(map(int, fields[11:15]))
                resident[pid] = int(fields[21]) * _PAGE or self._resident_without_leader(pid)
        spent = max(0, ticks - self._last_activity[0]) / _TICKS
        activity = ticks, sum(resident.values())
        is_idle = activity == self._last_activity
        self._last_activity = activity
        self._interval = min(self._interval * 1.5, _IDLE_INTERVAL) if is_idle else _BUSY_INTERVAL
        if self._memory and not is_idle:
            self._hold_memory(resident, self._memory)
        if self._cpus:
            return self._hold_cpu(resident, spent, self._cpus) or self._interval
        return self._interval

    def _hold_memory(self, resident: dict[str, int], limit: int) -> None:
        in_files = self._in_files()
        # The resident size is cheap but counts pages that are shared, so it only says when to look closer.
        if sum(resident.values()) + in_files <= limit:
            return
        shares = {pid: self._own_share(pid) or (size, 0) for pid, size in resident.items() if pid != self._first}
        private, shared = (sum(share[index] for share in shares.values()) for index in (0, 1))
        # Shared memory is mostly files in /dev/shm, which must not count twice.
        if shares and private + max(shared, in_files) > limit:
            victim = max(shares, key=lambda pid: sum(shares[pid]))
            self.kills += victim != self._victim
            self._victim = victim
            self._signal(victim, signal.SIGKILL)

    def _hold_cpu(self, resident: dict[str, int], spent: float, cpus: float) -> float:
        """Stops everything but the supervisor for as long as it has overspent."""
        now = time.monotonic()
        self._cpu_debt = max(-0.1 * cpus, self._cpu_debt + spent - (now - self._last_time) * cpus)
        self._last_time = now
        if self._cpu_debt <= 0:
            return 0
        self._paused = sorted(resident.keys() - {self._first}, key=int)
        for pid in self._paused:
            self._signal(pid, signal.SIGSTOP)
        return min(self._cpu_debt / cpus, 0.25)

    def _own_share(self, pid: str) -> tuple[int, int] | None:
        """The process's part of the private and of the shared memory."""
        words = self._read(f"{pid}/smaps_rollup").split()
        if b"Pss_Anon:" not in words:
            return None
        return int(words[words.index(b"Pss_Anon:") + 1]) << 10, int(words[words.index(b"Pss_Shmem:") + 1]) << 10

    def _resident_without_leader(self, pid: str) -> int:
        """A process whose main thread has ended shows no memory, though its other threads may hold plenty."""
        with contextlib.suppress(OSError):
            tasks = os.open(f"{pid}/task", os.O_RDONLY, dir_fd=self._proc)
            try:
                last = os.listdir(tasks)[-1:]
            finally:
                os.close(tasks)
            return sum(int(size) for task in last for size in self._read(f"{task}/statm").split()[1:2]) * _PAGE
        return 0

    def _read(self, path: str) -> bytes:
        try:
            return read_file(path, self._proc)
        except _OUT_OF_REACH:
            return b""

    def _signal(self, pid: str, number: int) -> None:
        """Raises only if we are short of descriptors, so that a later sample can try again."""
        try:
            process = os.open(pid, os.O_RDONLY, dir_fd=self._proc)
        except _OUT_OF_REACH:
            return
        with contextlib.suppress(OSError):
            syscalls_unsafe.pidfd_send_signal(process, number)
        os.close(process)
