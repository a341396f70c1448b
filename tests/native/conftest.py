import os
import shutil
import sysconfig
import tempfile
import venv
from pathlib import Path
from typing import NamedTuple

import pytest

import stockade

# Large, and of no use to these tests.
_LEFT_OUT = ("pandas*", "scipy*", "sklearn", "numpy*", "matplotlib", "mypy*", "fontTools", "pip", "PIL", "pillow*")


class Venv(NamedTuple):
    root: Path
    python: Path
    packages: Path
    source: Path


@pytest.fixture(autouse=True)
def _backend_works(backend):
    pass


@pytest.fixture(scope="session")
def own_venv():
    """A project under /tmp whose root is also its venv, with Stockade as an editable install."""
    with tempfile.TemporaryDirectory(prefix="venv-", dir="/tmp") as name:
        root, umask = Path(name), os.umask(0o022)
        root.chmod(0o755)
        venv.create(root, symlinks=True)
        (packages,) = root.glob("lib/python*/site-packages")
        ignore = shutil.ignore_patterns(*_LEFT_OUT, "*.pth", "*.dist-info", "typeshed", "stockade")
        shutil.copytree(sysconfig.get_path("purelib"), packages, ignore=ignore, dirs_exist_ok=True)
        shutil.copytree(Path(stockade.__file__).parent, root / "src/stockade")
        (packages / "editable.pth").write_text(f"{root / 'src'}\n")
        os.umask(umask)
        yield Venv(root, root / "bin/python", packages, root / "src")
