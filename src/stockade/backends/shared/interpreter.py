"""What it takes to start the caller's Python again."""

import glob
import os
import sys


def executable() -> str:
    """Python keeps the `..` of `../.venv/bin/python`, and that way leads through a folder that a guest lacks."""
    return os.path.abspath(sys.executable)


def environment() -> dict[str, str]:
    """A Python from `module load` finds its own libraries only by this variable."""
    return {"LD_LIBRARY_PATH": ":".join(folders)} if (folders := _library_folders()) else {}


def libraries(but_under: tuple[str, ...]) -> list[str]:
    """The shared libraries that this variable leads to. Their folders may hold anything else."""
    folders = [each for each in _library_folders() if not f"{each}/".startswith(tuple(f"{top}/" for top in but_under))]
    patterns = [f"{glob.escape(folder)}/{name}" for folder in folders for name in ("*.so", "*.so.[0-9]*")]
    return [path for pattern in patterns for path in glob.glob(pattern) if os.path.isfile(path)]


def _library_folders() -> list[str]:
    """A relative entry would mean another folder in each process."""
    return [os.path.normpath(each) for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if os.path.isabs(each)]
