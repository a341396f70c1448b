"""The tests that need a framework run in the environment that .ci/frameworks.sh makes, and must not skip there."""

import contextlib
import os
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples/frameworks"
_scripted = runpy.run_path(str(EXAMPLES / "scripted_model.py"))

if os.environ.get("STOCKADE_TEST_FRAMEWORKS"):
    os.environ.update(_scripted["NO_TELEMETRY"])  # before any framework is imported
else:
    collect_ignore_glob = ["test_with_*.py", "workspaces"]


@pytest.fixture
def scripted(monkeypatch, tmp_path):
    """Starts a model that plays the given turns, and points the SDKs at it."""
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"):  # the frameworks keep their state there
        monkeypatch.setenv(name, str(tmp_path))
    with contextlib.ExitStack() as stack:

        def start(*turns):
            model = stack.enter_context(_scripted["ScriptedModel"](list(turns) or None))
            for name, value in model.environment.items():
                monkeypatch.setenv(name, value)
            return model

        yield start


@pytest.fixture
def example_path():
    return EXAMPLES.joinpath


@pytest.fixture
def run_example(scripted, capsys, backend):
    def run(name):
        scripted()
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run
