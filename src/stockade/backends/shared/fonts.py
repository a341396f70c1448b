"""Matplotlib's list of fonts, which takes a second to make. It is made once on the host, and given to native guests."""

import contextlib
import glob
import hashlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from stockade import home
from stockade.backends.shared import interpreter
from stockade.protocol.well_known import FONT_LISTS

_FOLDERS = ("/usr/share/fonts", "/usr/local/share/fonts")
# It ends the work itself, since the caller may have exited by then.
_MAKE = """
import glob, os, shutil, sys
try:
    import matplotlib, matplotlib.font_manager as fonts
    for found in fonts.fontManager.ttflist, fonts.fontManager.afmlist:
        found[:] = [each for each in found if each.fname.startswith(("/usr/", matplotlib.get_data_path()))]
    fonts.json_dump(fonts.fontManager, *glob.glob("fontlist-*.json"))
    os.rename(sys.argv[1], sys.argv[2])
finally:
    shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


def files() -> dict[str, bytes]:
    """By their paths in the guest. Empty until make() has run for these fonts and this matplotlib."""
    with contextlib.suppress(OSError):
        found = map(Path, glob.glob(f"{glob.escape(_place())}/fontlist-*.json"))
        return {f"{FONT_LISTS}/{each.name}": each.read_bytes() for each in found}
    return {}


def make() -> None:
    """It blocks. No guest has a part in it: Python runs isolated, in an empty folder, on the caller's own packages."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if os.path.exists(place := _place()):
            return
        os.makedirs(home.cache_folder(), mode=0o700, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=".fonts-", dir=home.cache_folder())
        env, null = {"HOME": folder, "MPLCONFIGDIR": folder, "PATH": "/usr/bin:/bin"}, subprocess.DEVNULL
        env |= interpreter.environment()
        command = [sys.executable, "-I", "-c", _MAKE, folder, place]
        subprocess.run(command, cwd=folder, env=env, stdin=null, stdout=null, stderr=null, timeout=120, check=False)


def _place() -> str:
    """Raises OSError where there is no matplotlib."""
    paths = [f"{sysconfig.get_path('platlib')}/matplotlib/__init__.py"]
    paths += (folder for top in _FOLDERS for folder, _, _ in os.walk(top))
    state = repr([(path, os.stat(path).st_ctime_ns) for path in sorted(paths)])
    return os.path.join(home.cache_folder(), f"fonts-{hashlib.sha256(state.encode()).hexdigest()[:32]}")
