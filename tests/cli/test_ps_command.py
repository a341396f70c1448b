import contextlib
import sys

import pytest

from stockade.backends.shared.owners import Listed
from stockade.cli import containers


def test_the_advice_to_prune_names_the_same_engine(call, monkeypatch):
    found = containers._Found("docker", Listed("stockade-1", "exited", 90, "7@here", "gone"), lambda: None)
    monkeypatch.setattr(containers, "_finding", lambda *_: contextlib.nullcontext([found]))
    done = call("ps", "--backend", "docker", "--host", "unix:///made/up.sock")
    assert done.stdout.splitlines()[1] == "stockade-1  docker   exited  1m   7@here (gone)"
    assert "`stockade prune --backend docker --host unix:///made/up.sock`" in done.stderr


@pytest.mark.parametrize("command", ["ps", "prune"])
def test_without_docker_py_nothing_is_listed_unless_an_engine_was_named(call, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "docker.errors", None)
    done = call(command)
    assert (done.returncode, "need docker-py" in done.stderr) == (0, True)
    assert call(command, "--backend", "docker").returncode == 125
