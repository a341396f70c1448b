import os
import shutil
import sysconfig
import tempfile
import venv
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import pytest
from packaging.requirements import Requirement

import stockade

# Large, and of no use to these tests.
_LEFT_OUT = {"pip", "uv", "jedi", "rich", "typer"}


class Venv(NamedTuple):
    root: Path
    python: Path
    packages: Path
    source: Path


@pytest.fixture(autouse=True)
def _backend_works(backend):
    pass


def needed_by(distribution):
    """The names in site-packages that it needs, with no extra."""
    for needed in map(Requirement, metadata.requires(distribution) or ()):
        if needed.name not in _LEFT_OUT and (not needed.marker or needed.marker.evaluate({"extra": ""})):
            tops = {file.parts[0] for file in metadata.files(needed.name)} - {"..", "__pycache__"}
            yield from (top for top in tops if not top.endswith((".pth", ".dist-info")))
            yield from needed_by(needed.name)


@pytest.fixture(scope="session")
def own_venv():
    """A project under /tmp whose root is also its venv, with Stockade as an editable install."""
    with tempfile.TemporaryDirectory(prefix="venv-", dir="/tmp") as name:
        root, umask = Path(name), os.umask(0o022)
        root.chmod(0o755)
        venv.create(root, symlinks=True)
        (packages,) = root.glob("lib/python*/site-packages")
        for source in {Path(sysconfig.get_path("purelib"), top) for top in needed_by("stockade")}:
            (shutil.copytree if source.is_dir() else shutil.copy)(source, packages / source.name)
        shutil.copytree(Path(stockade.__file__).parent, root / "src/stockade")
        (packages / "editable.pth").write_text(f"{root / 'src'}\n")
        os.umask(umask)
        yield Venv(root, root / "bin/python", packages, root / "src")
