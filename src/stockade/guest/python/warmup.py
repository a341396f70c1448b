"""Does libraries' first-use work once, in the fork server, and learns which pages ordinary work touches."""

import array
import contextlib
import io
import os
import select
import socket
import sys
from collections.abc import Callable, Sequence

from stockade.guest.interpreters import CellOrder, Setup, Summary
from stockade.guest.python.kernel import Kernel
from stockade.guest.python.reporter import Reporter
from stockade.linux import syscalls_unsafe
from stockade.linux.descriptors import read_whole
from stockade.linux.processes import fork
from stockade.protocol import wire

# Enough rounds for Python to specialise the kernel's bytecode, which it would otherwise rewrite in every fork.
_ROUNDS = 12

_CELLS = ["x = [n * 0.5 for n in range(3)]", "print(x, 'text')", "len(x)", "{'x': x}", "x[9]", "%pwd"]
_LIBRARY_CELLS = {
    "numpy": ["import numpy as np; a = np.arange(6.0).reshape(2, 3); print(a.mean(), a @ a.T); a.max(axis=0)"],
    "pandas": [
        "import io, pandas as pd; t = pd.read_csv(io.StringIO('k,n,f\\na,1,0.5\\nb,2,1.5\\na,3,2.5'))",
        "print(t.groupby('k')['f'].mean(), t[t['n'] > 1].sort_values('f'), t['n'].max())",
        "pd.DataFrame({'v': range(4), 'w': [0.1, 0.2, 0.3, 0.4]}).describe()",
    ],
}
_SLOW_LIBRARY_CELLS = {
    "matplotlib.pyplot": [
        "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.title('a'); plt.close(); plt.bar(1, 1)"
    ]
}


def warm_up(kernel: Kernel) -> None:
    _run(kernel, _for_loaded(_SLOW_LIBRARY_CELLS) + _for_loaded(_LIBRARY_CELLS) * 3 + _CELLS * _ROUNDS)
    kernel.forget()


def warm_up_the_line() -> None:
    """What a kernel does around its first cell, on a line of its own."""
    order = CellOrder("", {}, 1, Setup({"PATH": ""}, 1, 1, None, None, "/"))
    for _ in range(_ROUNDS):
        ours, theirs = socket.socketpair()
        with ours:
            ours.send(wire.frame(wire.OPEN, 0, wire.encode(order)))
            ours.shutdown(socket.SHUT_WR)
            reporter = Reporter()
            reporter.connect(theirs.detach())
            for _ in reporter.orders(None):
                reporter.note_identities()
                reporter.send(wire.END, wire.encode(Summary(cpu_time=0.1, peak_memory=1)))
            reporter.close()


def rehearse(kernel: Kernel, loaded: Sequence[str]) -> None:
    """One round of everyday work."""
    for name in loaded:  # those that are hidden
        with contextlib.suppress(ImportError):
            __import__(name)
    _run(kernel, _CELLS + _for_loaded(_LIBRARY_CELLS))


def _for_loaded(table: dict[str, list[str]]) -> list[str]:
    return [cell for module, cells in table.items() if module in sys.modules for cell in cells]


def _run(kernel: Kernel, cells: list[str]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        for cell in cells:
            kernel.run(cell, {})


_PAGE = os.sysconf("SC_PAGE_SIZE")
_PRESENT, _FROM_FILE, _EXCLUSIVE = 1 << 63, 1 << 61, 1 << 56
_READ, _WRITE = 22, 23  # MADV_POPULATE_READ and MADV_POPULATE_WRITE
_LARGEST_AREA = 256 << 20
_MOST_COPIED = 12 << 20
# A kernel that gets work sooner than this skips the faulting in, which would only delay that work.
_IDLE_SECONDS = 0.04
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

    def fault_in_until_readable(self, descriptor: int) -> None:
        """Changes no byte of memory, and runs none of the libraries' code."""
        runs, wait = self._runs, _IDLE_SECONDS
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
