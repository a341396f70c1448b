"""These frameworks need newer packages than CrewAI allows, so .ci/frameworks.sh gives them a second environment."""

import os

import pytest
from support import backends


def pytest_configure(config):
    config.addinivalue_line("markers", "anyio: Pydantic AI's suite has it, and pytest-asyncio runs those tests")


@pytest.fixture(autouse=True)
def walls(monkeypatch, tmp_path):
    """The backend, also for the adapters that make their own sandboxes. STOCKADE_BACKEND chooses another."""
    name = os.environ.get("STOCKADE_BACKEND") or backends.require("native")
    monkeypatch.setenv("STOCKADE_BACKEND", name)
    monkeypatch.chdir(tmp_path)
    return name


@pytest.fixture
def backend(walls):
    return walls
