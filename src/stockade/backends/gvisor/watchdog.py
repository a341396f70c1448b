"""Holds the memory limit where there is no cgroup. The host cannot single out one of gVisor's processes."""

import os
import signal

from stockade.backends.native.watchdog import Watchdog

_SENTRY = b"runsc-sandbox\0"
_MEMORY_FILE = "/memfd:runsc-memory"


class SentryWatchdog(Watchdog):
    """All of the guest's memory, mapped or not, is in one file that gVisor's kernel holds open."""

    _memory_file: str | None = None

    def _hold_memory(self, resident: dict[str, int], limit: int) -> None:
        scratch = os.fstatvfs(self._scratch)
        used = (scratch.f_blocks - scratch.f_bfree) * scratch.f_frsize + sum(map(self._private_size, resident))
        self._memory_file = self._memory_file or self._find_memory_file(resident)
        # Before the file exists, or with a runsc that names it otherwise, this errs on the side of a kill.
        used += (
            os.stat(self._memory_file, dir_fd=self._proc).st_blocks * 512
            if self._memory_file
            else sum(resident.values())
        )
        if used > limit:
            self.kills = 1
            self._signal("1", signal.SIGKILL)

    def _private_size(self, pid: str) -> int:
        sizes = self._read(f"{pid}/statm").split()
        return (int(sizes[1]) - int(sizes[2])) * os.sysconf("SC_PAGE_SIZE") if sizes else 0

    def _find_memory_file(self, resident: dict[str, int]) -> str | None:
        for pid in resident:
            if self._read(f"{pid}/cmdline").startswith(_SENTRY):
                folder = os.open(f"{pid}/fd", os.O_RDONLY, dir_fd=self._proc)
                try:
                    for name in os.listdir(folder):
                        if os.readlink(name, dir_fd=folder).startswith(_MEMORY_FILE):
                            return f"{pid}/fd/{name}"
                finally:
                    os.close(folder)
        return None
