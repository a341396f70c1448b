import pytest
from support.projects import SECRET, repository, write


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    """Each test sees only its own kept changes."""
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def project(tmp_path):
    return write(repository(tmp_path / "shop"), {".env": SECRET})


@pytest.fixture
def outside(tmp_path):
    folder = write(tmp_path / "outside", {"canary": SECRET})
    yield folder
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"canary": SECRET}


@pytest.fixture(params=["overlay", "copy"])
def open_project(request, make_box, monkeypatch):
    """Both ways in which the native backend gives a project."""
    if request.param == "copy":

        def refuse(*_):
            raise OSError(22, "No overlay in this test")

        monkeypatch.setattr("stockade.backends.native.layers.prepare", refuse)

    def make(project, **keys):
        box = make_box(project=project, **keys)
        assert ("watchdog for the project" in box.info().limits["disk"]) == (request.param == "overlay")
        return box

    return make
