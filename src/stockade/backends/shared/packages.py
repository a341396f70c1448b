"""Builds a package set with uv, once, for guests to use in place of the host's site-packages."""

import asyncio
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from stockade import home, runtime
from stockade.errors import BackendUnavailable, PolicyError

# Where a guest finds the interpreter that goes with the set.
GUEST_PYTHON = "/opt/stockade/bin/python"

FOR_THE_GUEST = ("ipython>=8.18", "matplotlib-inline>=0.1.7", "pip", "threadpoolctl>=3.1")
_BUILD_TIMEOUT = 1800
_SCRIPT = """#!{python}
import pkgutil, sys
if __name__ == "__main__":
    sys.exit(pkgutil.resolve_name({function!r})())
"""
# uv does not read pip's settings, yet those are where most people name their index.
_FROM_PIP = {"UV_DEFAULT_INDEX": "PIP_INDEX_URL"}


async def ensure(requirements: Sequence[str]) -> str:
    """The set's folder, built if need be. Sandboxes that start together share one build."""
    folder = _folder_for(requirements)
    builds = runtime.current().local(_Builds)
    if not os.path.isdir(folder):
        if folder not in builds:
            builds[folder] = runtime.in_thread(lambda: _build(requirements, Path(folder)))
            builds[folder].add_done_callback(lambda _: builds.pop(folder))
        await asyncio.shield(builds[folder])
    return folder


def is_built(requirements: Sequence[str]) -> bool:
    return os.path.isdir(_folder_for(requirements))


class _Builds(dict[str, asyncio.Future[None]]):
    """Those under way in this process, by folder."""


def _folder_for(requirements: Sequence[str]) -> str:
    identity = [
        sorted(requirements),
        FOR_THE_GUEST,
        sys.implementation.cache_tag,
        getattr(sys, "abiflags", ""),  # Windows has none
        sysconfig.get_platform(),
    ]
    return os.path.join(home.cache_folder(), "packages", hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24])


def _build(requirements: Sequence[str], folder: Path) -> None:
    """Wheels only, so no package's code runs on the host. The folder appears whole or not at all."""
    try:
        os.makedirs(home.cache_folder(), mode=0o700, exist_ok=True)
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix="building-") as scratch:
            target = Path(scratch, "site-packages")
            install(requirements, target, ["--compile-bytecode"])
            try:
                target.rename(folder)
            except OSError:
                if not folder.is_dir():  # else another process built it meanwhile
                    raise
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BackendUnavailable(f"Cannot build the package set in {folder.parent}: {error}.") from error


def install(requirements: Sequence[str], target: Path, uv_options: Sequence[str]) -> None:
    """Fills `target` with these and what the guest needs. Its scripts run under GUEST_PYTHON."""
    options = ["--only-binary=:all:", "--link-mode=copy", "--no-sources", "--color=never", *uv_options]
    places = ["--python", sys.executable, "--target", str(target)]
    inherited = {ours: os.environ[pips] for ours, pips in _FROM_PIP.items() if pips in os.environ}
    done = subprocess.run(
        [_uv(), "pip", "install", "--quiet", *options, *places, "--", *requirements, *FOR_THE_GUEST],
        # Not the caller's folder, where an agent may have left a uv.toml or a folder named like a package.
        cwd=target.parent,
        env={**({} if "UV_INDEX_URL" in os.environ else inherited), **os.environ},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_BUILD_TIMEOUT,
        umask=0o022,
    )
    if done.returncode:
        raise PolicyError(
            f"packages: cannot install {', '.join(requirements)}. Check each name, and that it has a wheel for this "
            f"Python.\n{done.stderr.decode(errors='replace').strip()[-2000:]}"
        )
    _point_scripts_at_guest_python(target / "bin")
    if sys.platform == "win32":
        _replace_launchers(target)


def _uv() -> str:
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        if found := shutil.which("uv"):
            return found
    raise BackendUnavailable("`packages` needs uv. Install it with: pip install uv")


def _replace_launchers(target: Path) -> None:
    """On Windows uv makes each command an .exe, whichever platform the packages are for."""
    from importlib import metadata

    for launcher in list(target.glob("bin/*.exe")):
        launcher.unlink()
    for package in metadata.distributions(path=[str(target)]):
        for entry in package.entry_points:
            if entry.group in ("console_scripts", "gui_scripts") and re.fullmatch(r"\w[\w.+-]*", entry.name):
                (target / "bin").mkdir(exist_ok=True)
                script = _SCRIPT.format(python=GUEST_PYTHON, function=f"{entry.module}:{entry.attr}")
                (target / "bin" / entry.name).write_bytes(script.encode())


def _point_scripts_at_guest_python(scripts: Path) -> None:
    ours = os.fsencode(sys.executable)
    for script in scripts.glob("*"):
        if script.is_symlink() or not script.is_file():
            continue
        with script.open("rb") as file:
            is_script = file.read(2) == b"#!"
        if is_script:
            script.write_bytes(script.read_bytes().replace(ours, GUEST_PYTHON.encode(), 1))
