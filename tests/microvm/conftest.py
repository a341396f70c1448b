import tempfile
from pathlib import Path

import pytest
from support import backends


@pytest.fixture
def backend():
    return backends.require("qemu")


@pytest.fixture
def open_folder():
    """Unlike `tmp_path`, it lets in the user whom a monitor runs as when the tests run as root."""
    with tempfile.TemporaryDirectory(prefix="stand-in-", dir="/tmp") as name:
        Path(name).chmod(0o777)
        yield Path(name)
