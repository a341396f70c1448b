"""Does libraries' first-use work once, in the fork server, and rehearses ordinary work."""

import contextlib
import io
import os
import socket
import sys
from collections.abc import Callable, Sequence

from stockade.guest import children
from stockade.guest.interpreters import CellOrder, Setup, Summary
from stockade.guest.python.kernel import Kernel
from stockade.guest.python.reporter import Reporter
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


def warm_up_the_line(set_up: Callable[[Setup], object], rounds: int = _ROUNDS) -> None:
    """What a kernel does around its first cell, on a line of its own."""
    order = CellOrder("", {}, 1, Setup(dict(os.environ), 1, 1, None, None, "/"))
    for _ in range(rounds):
        ours, theirs = socket.socketpair()
        with ours:
            ours.send(wire.frame(wire.OPEN, 0, wire.encode(order)))
            ours.shutdown(socket.SHUT_WR)
            reporter = Reporter()
            reporter.connect(theirs.detach())
            for sent, _ in reporter.orders(None):
                assert isinstance(sent, CellOrder) and sent.setup
                set_up(sent.setup)
                reporter.send(wire.END, wire.encode(Summary(cpu_time=0.1, peak_memory=1)))
            reporter.close()


def rehearse(kernel: Kernel, set_up: Callable[[Setup], object], loaded: Sequence[str]) -> None:
    """A kernel's first cells of everyday work. It changes the process, so it is for a fork."""
    children.set_tag(1)
    warm_up_the_line(set_up, rounds=1)
    for name in loaded:  # those that are hidden
        with contextlib.suppress(ImportError):
            __import__(name)
    for cell in _CELLS + _for_loaded(_LIBRARY_CELLS):
        kernel.run(cell, {})


def _for_loaded(table: dict[str, list[str]]) -> list[str]:
    return [cell for module, cells in table.items() if module in sys.modules for cell in cells]


def _run(kernel: Kernel, cells: list[str]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        for cell in cells:
            kernel.run(cell, {})
