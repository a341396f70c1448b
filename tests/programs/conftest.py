import os
import shutil
import tempfile
from pathlib import Path

import pytest

from stockade import NativeBackend

PATH = "/usr/local/bin:/usr/bin:/bin:/usr/local/go/bin"


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        (pytest.fail if os.environ.get("STOCKADE_MUST_WORK") else pytest.skip)(f"needs {', '.join(missing)}")


@pytest.fixture
def open_folder():
    """Everyone may enter it, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture(params=["cgroup", "no cgroup"])
def make_held_box(request, make_box, monkeypatch):
    """With each way of holding the limits."""
    if request.param == "no cgroup":
        monkeypatch.setenv("STOCKADE_CGROUP", "none")
    return lambda **keys: make_box(backend=NativeBackend(spares=0), timeout=120, **keys)
