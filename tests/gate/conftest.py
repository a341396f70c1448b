import contextlib

import pytest
from channel.scripted_guest import ScriptedBackend

from gate.web import Resolver
from stockade import AuditLog, Sandbox


@pytest.fixture(autouse=True)
def resolver(monkeypatch):
    return Resolver(monkeypatch)


@pytest.fixture
def log(tmp_path, monkeypatch):
    """A log of this test's own."""
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "home"))
    return AuditLog()


@pytest.fixture
def make_echo_box():
    """A sandbox whose guest only echoes each cell, for tests that are about the host alone."""
    with contextlib.ExitStack() as stack:
        yield lambda script=None, **keys: stack.enter_context(
            Sandbox(backend=ScriptedBackend(script=script or {}), **keys)
        )
