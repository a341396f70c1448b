"""Finds and runs the host's programs."""

import os
import shutil
import subprocess
from pathlib import Path

from stockade.backends.shared.arguments import one_line
from stockade.errors import BackendUnavailable


def find(name: str, cure: str) -> str:
    # A plain user's PATH often lacks the folders that hold mke2fs.
    path = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if path is None:
        raise BackendUnavailable(f"A microVM needs `{name}`, which was not found. {cure}")
    return os.path.abspath(path)


def run(*command: str | Path, cure: str, folder: Path | None = None, given: bytes = b"") -> bytes:
    """Blocks, and gives the program's output."""
    program = find(str(command[0]), cure)
    env = {**os.environ, "LC_ALL": "C"}
    done = subprocess.run([program, *command[1:]], cwd=folder, env=env, input=given, capture_output=True, check=False)
    if done.returncode:
        raise BackendUnavailable(f"`{command[0]}` failed: {one_line(done.stderr[-1000:])}. {cure}")
    return done.stdout
