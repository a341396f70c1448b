"""One module for each engine that takes the conformance suite.

A module has `VARIANTS`, which maps a test id to a `Variant`.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

# The long run, which does not fit CI's time.
RUNS_ALL = bool(os.environ.get("STOCKADE_TEST_ALL"))
# Where a project lies, which each engine sees to in its own way.
PROJECTS = ("test_a_project_is_edited", "test_a_project_outside", "test_a_copy_can_lie")
# What depends on the backend most. The rest tests the guest and the gate, which every backend shares.
WALLS = (
    "threats/",
    "test_user_cases",
    "test_mounts",
    "test_paths",
    "test_nothing_outlives",
    "lifetime",
    "outlast",
    "test_ports",
    "test_direct_clients",
    "test_snapshots",
    *PROJECTS,
)
# For the engines on which each start takes long.
WITHOUT_USER_CASES = (*(part for part in WALLS if part != "test_user_cases"), "survive_a_timeout")
# The slowest of those, which say little about an engine.
SLOW = ("test_output_does_not_bloat", "test_output_keeps_its_head", "test_a_plot_comes_back")


def in_the_short_run(*parts):
    return () if RUNS_ALL else parts


class Refusal(NamedTuple):
    error: type[Exception]
    message: str  # a regular expression


class Variant(NamedTuple):
    backend: Callable[[], object]  # gives the `backend` argument of Sandbox
    cannot: dict[str, Refusal] = {}  # noqa: RUF012  # a test marked `needs(feature)` must end in this refusal
    slowness: float = 1  # multiplies the deadlines within which a test needs the guest to get something done
    only: tuple[str, ...] = ()  # for a second engine of one backend: the parts of the suite that it takes
    without: tuple[str, ...] = ()  # what it leaves out of those parts
    exposes: frozenset[str] = frozenset()  # paths inside that others hide and its docs admit; tests expect just these
    resolves_names: bool = True  # for clients that know of no proxy
    weaker: frozenset[str] = frozenset()  # where its docs admit that it differs; tests expect just these
    is_restored: bool = False  # each sandbox starts from an exact snapshot
