"""The journey on a real engine, while Stockade sees the standard library of macOS or of Windows."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import backends
from support.engines import RUNS_ALL

HERE = Path(__file__).parent
# The others take longer, and add little here: `packages` needs Windows's own uv to mean anything.
SHORT_RUN = """
    no_engine_the_refusal_says_what_to_start files_and_signals snapshots ports secrets_and_host_functions projects
    the_command_line the_server
"""


def imitating(platform, *words, **env):
    env = os.environ | {"IMITATE": platform, "PYTHONPATH": str(HERE / "imitation"), **env}
    done = subprocess.run([sys.executable, *words], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(900)
@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_the_journey(platform):
    host, steps = backends.require("docker").host, [] if RUNS_ALL else SHORT_RUN.split()
    printed = imitating(platform, HERE / "journey.py", *steps, DOCKER_HOST=host, STOCKADE_BACKEND="auto")
    assert printed.count("passed") >= len(SHORT_RUN.split())


def test_the_imitation_hides_what_windows_lacks():
    code = "try: import stockade.linux.host\nexcept ImportError as error: print(error.name)"
    assert imitating("win32", "-c", code) == "resource\n"


def test_macoss_low_limit_on_open_files_is_raised():
    code = """
import resource
from stockade import open_files
from stockade.backends.shared import streams
def limit(): return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
before, pairs = limit(), [streams.pair() for _ in range(300)]
open_files.raise_limit(1 << 20)  # as the server does
print(before, limit() == min(10240, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
"""
    assert imitating("darwin", "-c", code) == "256 True\n"


def test_windows_launchers_become_scripts(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/greet.exe").write_bytes(b"MZ")
    (tmp_path / "greeting.py").write_text("class Door:\n    def main(): print('hello'); return 3")
    (about := tmp_path / "greeting-1.dist-info").mkdir()
    (about / "entry_points.txt").write_text("[console_scripts]\ngreet = greeting:Door.main [x]\n../out = a:b")
    code = (
        "import sys, pathlib, stockade.backends.shared.packages as p; p._replace_launchers(pathlib.Path(sys.argv[1]))"
    )
    imitating("win32", "-c", code, tmp_path)
    assert (os.listdir(tmp_path / "bin"), (tmp_path / "out").exists()) == (["greet"], False)
    done = subprocess.run([sys.executable, tmp_path / "bin/greet"], env={"PYTHONPATH": tmp_path}, capture_output=True)
    assert (done.returncode, done.stdout) == (3, b"hello\n")


def test_the_table_of_signals_is_linuxs():
    import signal

    from stockade.linux import signals

    assert {each.value: each.name for each in signal.Signals} == signals.NAMES
