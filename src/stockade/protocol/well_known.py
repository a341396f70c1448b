"""The only libraries that a fork server may load unasked, and the variables that they read as they are imported."""

import re
from typing import NamedTuple


class Library(NamedTuple):
    modules: tuple[str, ...]
    needs: tuple[str, ...]
    variables: tuple[str, ...]  # how their names start


_NUMERIC = ("OPENBLAS_", "GOTO_", "MKL_", "OMP_", "GOMP_", "KMP_")
# Each after those that it needs.
LIBRARIES = {
    "numpy": Library(("numpy", "numpy.random"), (), ("NPY_", "NUMPY_", *_NUMERIC)),
    "pandas": Library(("pandas",), ("numpy",), ("PANDAS_", "ARROW_", "PYARROW_", "NUMEXPR_")),
    "matplotlib": Library(("matplotlib.pyplot",), ("numpy",), ("PILLOW_",)),
    "scipy": Library(("scipy.stats",), ("numpy",), ("SCIPY_", *_NUMERIC)),
    "seaborn": Library(("seaborn",), ("numpy", "pandas", "matplotlib", "scipy"), ()),
    "sklearn": Library(
        ("sklearn.linear_model", "sklearn.model_selection"),
        ("numpy", "pandas", "scipy"),
        ("SKLEARN_", "JOBLIB_", "LOKY_PICKLER", "LOKY_MAX_DEPTH", *_NUMERIC),
    ),
}
VARIABLES = tuple(dict.fromkeys(start for each in LIBRARIES.values() for start in each.variables))
# By these, code may change what an import does. With `\b` in front, a search would take ten times as long.
TELLTALES = re.compile("|".join([*(rf"{each}(?<!\w{each})" for each in VARIABLES), r"sys\.path\.insert", "PYTHONPATH"]))
FONT_LISTS = "/etc/stockade/matplotlib"  # where a guest may find the list that matplotlib would have to make
