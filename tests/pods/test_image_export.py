"""The test cluster imports archives from the same writer. This is the command around it."""

import hashlib
import io
import json
import subprocess
import sys
import tarfile

import pytest

from stockade.backends.images import store


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "home"))
    image = store.Image("default", store.new_id(), "", "mmdebstrap", 0)
    (store.folder() / image.id).mkdir(parents=True)
    (store.folder() / image.id / "greeting").write_text("hello")
    store.save(image, tmp_path)
    command = [sys.executable, "-m", "stockade", "image", "export"]
    return lambda *arguments: subprocess.run([*command, *arguments], capture_output=True, cwd=tmp_path)


def test_the_archive_holds_the_image_under_the_given_name(export):
    with tarfile.open(fileobj=io.BytesIO(export("-", "--as", "registry.test:5000/box:1").stdout)) as archive:
        (listed,) = json.load(archive.extractfile("manifest.json"))
        config, layer = json.load(archive.extractfile(listed["Config"])), archive.extractfile(*listed["Layers"]).read()
    assert listed["RepoTags"] == ["registry.test:5000/box:1"]
    assert config["rootfs"]["diff_ids"] == [f"sha256:{hashlib.sha256(layer).hexdigest()}"]
    with tarfile.open(fileobj=io.BytesIO(layer)) as files:
        assert files.extractfile("greeting").read() == b"hello"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["kept"], b"exists already"), (["new", "--as", "no-tag"], b"--as takes"), (["new", "--image", "dev"], b"--dev")],
)
def test_a_refusal_leaves_the_files_as_they_were(export, tmp_path, arguments, message):
    (tmp_path / "kept").write_text("intact")
    done = export(*arguments)
    assert (done.returncode != 0, message in done.stderr) == (True, True), done.stderr
    assert ((tmp_path / "kept").read_text(), (tmp_path / "new").exists()) == ("intact", False)
