"""Keeps the fuzz targets working, without atheris."""

import os

import pytest
from fuzz_frames import run
from fuzz_projects import changes_of, scratch
from fuzz_secrets import KEPT, kept
from fuzz_targets import TARGETS
from support.host import open_paths

from stockade import SnapshotError
from stockade.sandbox.project.git import read_small
from stockade.sandbox.state import stored


@pytest.mark.parametrize("name", TARGETS)
def test_each_seed_passes_whole_and_cut_short(name):
    check, seeds = TARGETS[name]
    for seed in seeds:
        for length in range(len(seed), -1, -17):
            check(seed[:length])


def test_the_kept_connection_gets_as_far_as_a_second_request():
    assert run(kept(KEPT)) == 2


def test_one_file_over_the_limit_leaves_out_no_other_of_a_copied_project():
    with scratch() as top:
        changes = changes_of(b"flarge=%s\nfsmall=1" % (b"x" * 2000), top)
    assert list(changes.left_out) == ["large"]
    assert [each.path for each in changes if each.kind == "created"] == ["small"]


def test_a_folder_in_place_of_a_projects_file_is_not_kept_open(tmp_path):
    assert read_small(str(tmp_path)) == ""
    assert str(tmp_path) not in open_paths()


def test_a_snapshot_that_cannot_be_begun_removes_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "None").touch()
    with pytest.raises(SnapshotError, match="could not be written"), stored._written([], "missing", True):
        pass
    assert os.listdir() == ["None"]
