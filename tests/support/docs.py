"""Runs the manual's examples as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def printed_by(page, folder, **env):
    """What all the Python examples on the page print. Each must succeed."""
    printed = ""
    for example in blocks(page, "python"):
        command = [sys.executable, "-c", example]
        done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed += done.stdout
    return printed
