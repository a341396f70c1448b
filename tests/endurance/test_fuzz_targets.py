"""Keeps the fuzz targets working, without atheris."""

import pytest
from fuzz_frames import run
from fuzz_secrets import KEPT, kept
from fuzz_targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_each_seed_passes_whole_and_cut_short(name):
    check, seeds = TARGETS[name]
    for seed in seeds:
        for length in range(len(seed), -1, -17):
            check(seed[:length])


def test_the_kept_connection_gets_as_far_as_a_second_request():
    assert run(kept(KEPT)) == 2
