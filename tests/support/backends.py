"""The backends that take the conformance suite, and what each cannot do."""

import functools
import os
from typing import NamedTuple

import pytest

from stockade import BackendUnavailable, Sandbox


class Refusal(NamedTuple):
    error: type[Exception]
    message: str  # a regular expression


# A test marked `needs(feature)` must end in the refusal that its backend declares here, for example
#   "remote": {"mounts": Refusal(BackendUnavailable, "mounts"), "memory_recovery": Refusal(SandboxClosed, "memory")}
CANNOT: dict[str, dict[str, Refusal]] = {
    "native": {},
}


def require(name):
    if problem := _problem_with(name):
        skip_unless_it_must_work(f"the {name} backend does not work here: {problem}")
    return name


def skip_unless_it_must_work(reason):
    if os.environ.get("STOCKADE_MUST_WORK"):
        pytest.fail(f"STOCKADE_MUST_WORK is set, and {reason}", pytrace=False)
    pytest.skip(reason)


@functools.cache
def _problem_with(name):
    try:
        Sandbox(backend=name).close()
    except BackendUnavailable as error:
        return str(error)
    return None
