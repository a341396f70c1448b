"""Learns which pages ordinary work touches, so that an idle fork can fault them in before anyone waits for it."""

import array
import contextlib
import os
import select
from collections.abc import Callable

from stockade.linux import syscalls_unsafe
from stockade.linux.descriptors import read_whole
from stockade.linux.processes import fork

_PAGE = os.sysconf("SC_PAGE_SIZE")
_PRESENT, _FROM_FILE, _EXCLUSIVE = 1 << 63, 1 << 61, 1 << 56
_READ, _WRITE = 22, 23  # MADV_POPULATE_READ and MADV_POPULATE_WRITE
_LARGEST_AREA = 256 << 20
_MOST_COPIED = 12 << 20
# A fork that gets work sooner than this skips the faulting in, which would only delay that work.
IDLE_SECONDS = 0.04
_RUNS_BETWEEN_LOOKS = 32


class Footprint:
    def __init__(self, work: Callable[[], object]) -> None:
        """Does `work` in a fork, so that an idle spare can fault in the same pages.

        Where the kernel does not say what that touched, the footprint is empty.
        """
        self._runs = array.array("Q")  # address, length and advice
        readable, writable = os.pipe()

        def report() -> None:
            areas = _private_areas()
            work()
            with contextlib.suppress(OSError), open(writable, "wb") as pipe:
                syscalls_unsafe.set_dumpable(True)  # or our own page map is closed to us
                pipe.write(_touched(areas))

        pid = fork(report, keep=[writable])
        os.close(writable)
        found = read_whole(readable)
        if os.waitpid(pid, 0)[1] == 0:
            self._runs.frombytes(found)

    def fault_in_until_readable(self, descriptor: int, wait: float = IDLE_SECONDS) -> None:
        """Changes no byte of memory, and runs none of the libraries' code."""
        runs = self._runs
        for start in range(0, len(runs), 3 * _RUNS_BETWEEN_LOOKS):
            if select.select([descriptor], [], [], wait)[0]:
                return
            wait = 0
            for index in range(start, min(len(runs), start + 3 * _RUNS_BETWEEN_LOOKS), 3):
                syscalls_unsafe.advise(*runs[index : index + 3])


def _private_areas() -> list[range]:
    with open("/proc/self/maps", "rb") as maps:
        spans = [line.split()[0].split(b"-") for line in maps if line.split()[1].startswith(b"r")]
    areas = [range(int(start, 16), int(end, 16), _PAGE) for start, end in spans]
    return [area for area in areas if len(area) * _PAGE <= _LARGEST_AREA]


def _touched(areas: list[range]) -> bytes:
    runs, room = array.array("Q"), _MOST_COPIED
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        tables = [os.pread(pagemap.fileno(), len(area) * 8, area.start // _PAGE * 8) for area in areas]
    for area, table in zip(areas, tables, strict=True):
        for address, entry in zip(area, memoryview(table).cast("Q"), strict=False):
            if not entry & _PRESENT or not entry & (_FROM_FILE | (_EXCLUSIVE if room > 0 else 0)):
                continue
            advice = _READ if entry & _FROM_FILE else _WRITE
            room -= _PAGE * (advice == _WRITE)
            if runs and runs[-1] == advice and runs[-3] + runs[-2] == address:
                runs[-2] += _PAGE
            else:
                runs.extend((address, _PAGE, advice))
    return runs.tobytes()
