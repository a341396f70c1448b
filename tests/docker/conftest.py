import tempfile
from pathlib import Path

import pytest
from support import backends

from stockade.backends.shared import engine


@pytest.fixture(params=["docker", "podman"])
def backend(request):
    return backends.require(request.param)


@pytest.fixture
def client(backend):
    with engine.connect(backend.name, backend.host) as client:
        yield client


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """A folder that stands for every usual place, so that no test can find an engine of this machine's own."""
    # Not tmp_path, which is too long for a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        for variable in ("HOST", "CONTEXT", "CONFIG", "TLS", "TLS_VERIFY", "CERT_PATH"):
            monkeypatch.delenv(f"DOCKER_{variable}", raising=False)
        monkeypatch.delenv("CONTAINER_HOST", raising=False)
        monkeypatch.setenv("HOME", f"{name}/home")
        monkeypatch.setenv("XDG_RUNTIME_DIR", f"{name}/session")
        for kind in ("docker", "podman"):
            monkeypatch.setitem(engine.SYSTEM_SOCKETS, kind, f"{name}/system/{kind}.sock")
        yield Path(name)
