import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def open_folder():
    """Unlike `tmp_path` it lets any user in, so that a test cannot pass thanks to file permissions."""
    with tempfile.TemporaryDirectory(prefix="canary-", dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)
