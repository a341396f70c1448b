"""Exercises the template once, so that each sandbox does not repeat the libraries' first-use work."""

import contextlib
import io
import sys

from stockade.guest.python.kernel import Kernel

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


def rehearse(kernel: Kernel) -> None:
    """One round of everyday work."""
    _run(kernel, _CELLS + _for_loaded(_LIBRARY_CELLS))


def _for_loaded(table: dict[str, list[str]]) -> list[str]:
    return [cell for module, cells in table.items() if module in sys.modules for cell in cells]


def _run(kernel: Kernel, cells: list[str]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        for cell in cells:
            kernel.run(cell, {})
