import dataclasses
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from engine_stand_ins import front
from support import as_plain_user

from stockade import BackendUnavailable, Mount, PolicyError
from stockade.backends.docker import request
from stockade.backends.images import store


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


@pytest.mark.timeout(600)
def test_mounts_conform_for_a_plain_user_who_is_not_1000(backend, machine):
    """Root is refused writable mounts, so this is where a run by root tests them."""
    shutil.copytree(store.folder() / "names", machine / "cache/images/names")
    door = machine / secrets.token_hex(8)  # nobody can list the folder, so only the child finds it
    env = {
        **os.environ,
        "STOCKADE_HOME": str(machine),
        "STOCKADE_MUST_WORK": "1",
        "STOCKADE_TEST_BACKENDS": backend.name,
        f"STOCKADE_TEST_{backend.name.upper()}_HOST": f"unix://{door}",
    }
    runner = [sys.executable, as_plain_user.__file__] if os.geteuid() == 0 else []
    tests = Path(__file__).parents[1] / "conformance"
    chosen = [tests / "test_mounts.py", f"{tests}/threats/test_exhaustion.py::test_file_size_in_a_mount"]
    with front(backend.host, path=door):
        door.chmod(0o666)
        machine.chmod(0o711)
        command = [*runner, sys.executable, "-m", "pytest", "-q", "-k", "not overlaps", *chosen]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, bool(re.search(r"\d+ passed", done.stdout))) == (0, True), done.stdout + done.stderr


def test_a_folder_that_turns_into_a_link_after_its_check_is_refused(make_box, shared, tmp_path, monkeypatch):
    honest = request.for_container

    def swap_first(engine, spec, *rest):
        if spec.mounts:
            shared.symlink_to(shared.rename(tmp_path / "moved"))
        return honest(engine, spec, *rest)

    monkeypatch.setattr(request, "for_container", swap_first)
    with pytest.raises(BackendUnavailable, match="become a link"):
        make_box(mounts=[Mount(shared, "in")])
