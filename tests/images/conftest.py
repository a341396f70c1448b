import io
import json
import os
import shutil
import sys
import tarfile

import pytest
from support.backends import skip_unless_it_must_work

from stockade import BackendUnavailable
from stockade.backends import images
from stockade.backends.images import package_sets

FACTS = {"version": "{}.{}.0".format(*sys.version_info), "machine": "x86_64", "glibc": "2.36"}


@pytest.fixture(scope="session")
def default_root(stockade_home):
    """The real default image. Tests only read it."""
    try:
        return images.rootfs(None, None).resolve()
    except BackendUnavailable as error:
        skip_unless_it_must_work(str(error))


@pytest.fixture
def empty_home(tmp_path, monkeypatch):
    """No image, and no engine within reach."""
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "home"))
    for variable in ("DOCKER_HOST", "CONTAINER_HOST"):
        monkeypatch.setenv(variable, f"unix://{tmp_path}/absent.sock")
    yield tmp_path / "home"
    shutil.rmtree(tmp_path / "home", ignore_errors=True)


@pytest.fixture
def fake_mmdebstrap(tmp_path, monkeypatch, empty_home):
    """A program that notes its arguments in `calls` beside it, and prints a tiny system."""
    (folder := tmp_path / "programs").mkdir()
    with tarfile.open(folder / "system.tar", "w") as archive:
        for name, text in {
            "opt/stockade/python.json": json.dumps(FACTS),
            "usr/local/bin/python": "",
            "etc/resolv.conf": "nameserver of-the-build-host",
        }.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    program = folder / "mmdebstrap"
    program.write_text(f'#!/bin/sh\necho "$@" >> {folder}/calls\necho "I: working" >&2\ncat {folder}/system.tar\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return program


@pytest.fixture
def fake_downloads(monkeypatch):
    """Each requirement becomes a module and a script. Holds the requirements of each download."""
    downloads = []

    def download(requirements, python, target):
        downloads.append(list(requirements))
        (target / "bin").mkdir(parents=True)
        for name in requirements:
            (target / f"{name}.py").write_text("x = 1\n")
            (target / "bin" / name).touch()

    monkeypatch.setattr(package_sets, "download", download)
    return downloads
