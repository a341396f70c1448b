"""A program written against a release keeps working."""

import pytest
from support import surface


@pytest.mark.parametrize("part", ["python", "commands", "routes"])
@pytest.mark.parametrize("release", surface.RELEASES, ids=lambda release: release.name)
def test_nothing_that_a_release_offered_is_gone_or_changed(release, part):
    assert surface.breaks_since(release, part) == []


def released(code, timeout=30, *, env=None):
    pass


@pytest.mark.parametrize(
    "later",
    [
        lambda source, timeout=30, *, env=None: None,
        lambda timeout=30, code=None, *, env=None: None,
        lambda code, timeout=60, *, env=None: None,
        lambda code, *, timeout=30, env=None: None,
        lambda code, timeout=30: None,
        lambda code, timeout=30, *, env=None, language: None,
    ],
)
def test_each_way_to_break_a_call_is_seen(later):
    assert surface.breaks({"run": surface.of_function(released)}, {"run": surface.of_function(later)})


def test_an_addition_is_no_break_but_a_removal_is():
    later = surface.of_function(lambda code, timeout=30, language="python", *, env=None, kernel=0: None)
    assert surface.breaks({"run": surface.of_function(released)}, {"run": later, "fork": {}}) == []
    assert surface.breaks({"run": {}}, {"fork": {}}) == ["run is gone"]
