import pytest
from support import backends

from stockade import runtime
from stockade.sandbox import session
from stockade.sandbox.state import parts


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    """Each test has its own folder of snapshots. Unlike another STOCKADE_HOME, this leaves the spares usable."""
    (folder := tmp_path / "snapshots").mkdir()
    monkeypatch.setattr(parts, "folder", lambda: str(folder))
    return folder


@pytest.fixture(autouse=True)
def exact_snapshots(backend):
    if why := runtime.run_blocking(session.why_not_exact()):
        backends.skip_unless_it_must_work(f"this host has no exact snapshots: {why}")


@pytest.fixture(params=["exact", "portable"])
def take(request):
    def take(box):
        snapshot = box.snapshot(portable=request.param == "portable")
        assert snapshot.exact == (request.param == "exact")
        return snapshot

    return take
