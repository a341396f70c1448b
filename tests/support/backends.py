"""The backends that take the conformance suite, and what each cannot do."""

import functools
import importlib
import os
import pkgutil

import pytest

from stockade import BackendUnavailable, Sandbox
from support import engines

_MODULES = [
    importlib.import_module(f"{engines.__name__}.{each.name}") for each in pkgutil.iter_modules(engines.__path__)
]
VARIANTS = {name: variant for module in _MODULES for name, variant in module.VARIANTS.items()}
# STOCKADE_TEST_BACKENDS narrows a run to some of them, such as "native,docker".
CHOSEN = os.environ.get("STOCKADE_TEST_BACKENDS", ",".join(VARIANTS)).split(",")


def require(name):
    """The variant's `backend` argument, if it works on this host."""
    if problem := _problem_with(name):
        skip_unless_it_must_work(f"the {name} backend does not work here: {problem}")
    return VARIANTS[name].backend()


def skip_unless_it_must_work(reason):
    if os.environ.get("STOCKADE_MUST_WORK"):
        pytest.fail(f"STOCKADE_MUST_WORK is set, and {reason}", pytrace=False)
    pytest.skip(reason)


@functools.cache
def _problem_with(name):
    try:
        Sandbox(backend=VARIANTS[name].backend()).close()
    except BackendUnavailable as error:
        return str(error)
    return None
