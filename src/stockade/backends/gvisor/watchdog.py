"""Holds the memory and CPU limits where there is no cgroup. The host cannot single out one of gVisor's processes."""

import contextlib
import os
import signal
from collections.abc import Iterable

from stockade.linux.watchdog import Watchdog

_SENTRY = b"runsc-sandbox\0"
_MEMORY_FILE = "/memfd:runsc-memory"
_PAGE = os.sysconf("SC_PAGE_SIZE")


class SentryWatchdog(Watchdog):
    """All of the guest's memory, mapped or not, is in one file that gVisor's kernel holds open."""

    _memory_file = -1
    _has_loaded = False

    def watch_guest(self) -> bool:
        """Call once the guest has loaded, and before any code of the agent's runs. False if its memory is hidden."""
        self._has_loaded = True
        if not self._memory:
            return True
        with contextlib.suppress(OSError):
            for pid in filter(str.isdigit, os.listdir(self._proc)):
                if self._read(f"{pid}/cmdline").startswith(_SENTRY):
                    self._open_memory_file(pid)
        return self._memory_file >= 0

    def close(self) -> None:
        super().close()
        if self._memory_file >= 0:
            os.close(self._memory_file)

    def _hold_memory(self, resident: dict[str, int], limit: int) -> None:
        in_guest = os.fstat(self._memory_file).st_blocks * 512 if self._memory_file >= 0 else 0
        if self._in_files() + in_guest + self._taken_by_gvisor(resident) > limit:
            self.kills = 1
            self._signal("1", signal.SIGKILL)

    def _hold_cpu(self, resident: dict[str, int], spent: float, cpus: float) -> float:
        """The boot is not counted: a pause in it would catch runsc's helpers, and processes that are not yet traced."""
        return super()._hold_cpu(resident, spent if self._has_loaded else 0, cpus)

    def _taken_by_gvisor(self, pids: Iterable[str]) -> int:
        sizes = (self._read(f"{pid}/statm").split() for pid in pids)
        return sum(int(each[1]) - int(each[2]) for each in sizes if each) * _PAGE

    def _open_memory_file(self, pid: str) -> None:
        folder = os.open(f"{pid}/fd", os.O_RDONLY, dir_fd=self._proc)
        try:
            for name in os.listdir(folder):
                with contextlib.suppress(FileNotFoundError):
                    if self._memory_file < 0 and os.readlink(name, dir_fd=folder).startswith(_MEMORY_FILE):
                        self._memory_file = os.open(name, os.O_PATH, dir_fd=folder)
        finally:
            os.close(folder)


class PtraceWatchdog(SentryWatchdog):
    """gVisor's kernel resumes the processes that it traces, and panics if a SIGCONT wakes one that it is setting up."""

    def _resume(self) -> None:
        for count, pid in enumerate(self._paused, 1):
            if self._read(f"{pid}/cmdline").startswith(_SENTRY):
                del self._paused[count:]  # once runsc's own helpers have ended, the younger ones are the traced ones
                break
        super()._resume()
