import dataclasses
import shutil

import pytest

from stockade import BackendUnavailable, Mount, PolicyError
from stockade.backends.docker import request


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/data").write_text("ours")
    return tmp_path / "shared"


@pytest.mark.parametrize("exists", [True, False])
def test_an_engine_with_other_files_at_that_path_is_refused(make_box, shared, tmp_path, monkeypatch, exists):
    """The request is bent to a copy, as if the engine looked the path up on another machine."""
    assert make_box(mounts=[Mount(shared, "in")]).files.read_text("in/data") == "ours"
    if exists:
        shutil.copytree(shared, tmp_path / "theirs")
    honest = request.for_container

    def bent(engine, spec, *rest):
        mounts = tuple(Mount(tmp_path / "theirs", each.guest) for each in spec.mounts)
        return honest(engine, dataclasses.replace(spec, mounts=mounts), *rest)

    monkeypatch.setattr(request, "for_container", bent)
    with pytest.raises(BackendUnavailable, match=r"mounts: .*files\.upload"):
        make_box(mounts=[Mount(shared, "in")])


def test_the_engines_socket_is_refused_even_before_it_exists(make_box, backend, machine):
    with pytest.raises(PolicyError, match="socket"):
        make_box(mounts=[Mount(backend.host.removeprefix("unix://"), "in")])
    (machine / "session").mkdir()
    with pytest.raises(PolicyError, match=r"docker\.sock, a container engine's socket"):
        make_box(mounts=[Mount(machine / "session", "in")])


def test_the_guest_can_write_beside_a_mount(make_box, shared):
    box = make_box(mounts=[Mount(shared, "data/raw/in")])
    assert box.commands.run("touch data/a data/raw/b; cat data/raw/in/data").stdout == "ours"
    assert box.files.exists("data/a") and box.files.exists("data/raw/b")


def test_a_link_cannot_steer_a_mount_inside_another(make_box, shared, tmp_path):
    (shared / "inner").symlink_to("/tmp")
    (tmp_path / "other").mkdir()
    for name in ("inner", "absent"):
        with pytest.raises(BackendUnavailable, match="inside another mount"):
            make_box(mounts=[Mount(shared, "in"), Mount(tmp_path / "other", f"in/{name}")])
