import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.host import alive, cgroups_of, eventually
from support.projects import repository


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("seed", "count", "has_project"),
    [(1, 250, False), (2, 120, True), pytest.param(1, 1000, False, marks=pytest.mark.long)],
)
def test_random_steps_agree_with_a_model_and_leave_nothing(tmp_path, seed, count, has_project):
    project = [repository(tmp_path / "project")] if has_project else []
    env = {**os.environ, "STOCKADE_HOME": str(tmp_path / "home"), "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "snapshots.random_steps", str(seed), str(count), *project]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    pids = list(map(int, done.stdout.split()))
    assert eventually(lambda: not alive(pids) and not cgroups_of(pids[0]))
    # A sandbox that was killed keeps its changes, and says so.
    said = [line for line in done.stderr.splitlines() if "are kept" in line]
    assert (said, len(list((tmp_path / "home").glob("**/changes/*")))) == (done.stderr.splitlines(), len(said))
