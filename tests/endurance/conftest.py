import os
import textwrap
from pathlib import Path

import pytest
from support.host import run_client

HERE = Path(__file__).parent
PRELUDE = f"""
import faulthandler, pathlib, threading
sys.path += [{str(HERE)!r}, {str(HERE.parent)!r}]
import soak_checks
faulthandler.dump_traceback_later(80, exit=True)
folder = pathlib.Path.cwd()
"""


@pytest.fixture
def client(backend, tmp_path):
    """Runs a program with `soak_checks` loaded, and all its files in `folder`. One that hangs shows its stacks."""
    env = {**os.environ, "STOCKADE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    return lambda code, *args: run_client(PRELUDE + textwrap.dedent(code), *args, env=env, cwd=tmp_path)
