"""Finds what a program outside the system's folders needs, so that the native backend can show that and no more."""

import contextlib
import glob
import hashlib
import logging
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from stockade import home
from stockade.errors import PolicyError
from stockade.sandbox.project.git import read_small

_PYTHON = re.compile(r"(python|pypy)3\.\d+t?")
# Bun and yarn put a global package's dependencies beside it.
_NODE_PACKAGE = re.compile(r".*?/(global/node_modules(?=/)|node_modules/(@[^/]+/)?[^/]+)")
_PYENV_SHIM = re.compile(r'^exec "(/[^"\n]*/pyenv)" exec "\$program"', re.MULTILINE)
# Not its top, where uv, pipx and pip note the index that they used, with its password. Nor all of ~/.local/share.
_VENV_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg")
# Besides its standard library. Conda's and uv's keep their certificates, terminal tables and time zones here.
_PYTHON_PARTS = (
    "lib/*.so*",
    "lib/tcl*",
    "lib/tk*",
    "include/python3*",
    "ssl/*.pem",
    "share/terminfo",
    "share/zoneinfo",
)
_NODE_PARTS = (
    "bin/npm",
    "bin/npx",
    "bin/corepack",
    "lib/node_modules/npm",
    "lib/node_modules/corepack",
    "include/node",
)

_logger = logging.getLogger("stockade")


@dataclass
class Programs:
    projects: list[str] = field(default_factory=list)  # no command in these is believed
    shown: list[str] = field(default_factory=list)
    unshown: list[str] = field(default_factory=list)  # inside those
    on_path: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)

    def add_environment(self, project: str, name: str) -> None:
        """A project's virtual environment. What it points at is shown only if that is an installed Python."""
        folder = f"{project}/{name}"
        if os.path.isfile(f"{folder}/pyvenv.cfg") and not self._add_base_of(folder, project):
            _logger.warning("%s does not lead to an installed Python, so it is not used. Make it again.", folder)
        else:
            self.on_path.append(f"{folder}/bin")
            # An edit gives src/ a new birth time in the copy, for which `uv run` would fetch tools and build again.
            self.env["UV_NO_SYNC"] = "1"

    def add_node(self) -> None:
        for name in ("node", "npm", "pnpm", "yarn", "bun"):
            self.add_command(name, is_required=False)
        self.env["npm_config_update_notifier"] = "false"  # or each `npm test` would end with a refused connection

    def add_command(self, name: str, *, is_required: bool = True) -> None:
        """The caller chose it, so its links are believed."""
        name = os.path.expanduser(name)
        folders = os.pathsep.join(each for each in os.get_exec_path() if not self._is_in_project(each))
        if not (found := shutil.which(name, path=folders)) or self._is_in_project(os.path.dirname(found)):
            if is_required and not shutil.which(name):
                raise PolicyError(f"programs: {name[:200]!r} is not a command on this host.")
            return
        if (found := _behind_shim(os.path.abspath(found))) in self.shown:
            return
        if packages := _user_packages(found):
            self.shown += [packages, launcher := _launcher(found)]
            self.on_path.append(os.path.dirname(launcher))
        self.shown.append(found)
        real = os.path.realpath(found)
        prefix = os.path.dirname(os.path.dirname(real))
        if not found.startswith(("/usr/bin/", "/usr/local/bin/", "/bin/")):
            self.on_path.append(os.path.dirname(found))
        # A virtual environment's own `python` is a link that leads out of it.
        tops = (prefix, os.path.dirname(os.path.dirname(found)))
        if venv := next((top for top in tops if os.path.isfile(f"{top}/pyvenv.cfg")), None):
            parts = _VENV_PARTS if os.path.basename(venv) == ".local" else (*_VENV_PARTS, "share")
            self.shown += [path for part in parts if os.path.exists(path := f"{venv}/{part}")]
            self._add_base_of(venv, venv)
        elif package := _NODE_PACKAGE.match(real):
            self.shown.append(package[0])
            self.add_command("node", is_required=False)
        elif os.path.basename(real) == "node":
            self.shown += [real, *_parts(prefix, _NODE_PARTS), *_conda_libraries(prefix)]
            self.on_path += [os.path.dirname(real)] * (prefix not in ("/usr", "/usr/local"))
        elif not self._add_python(found, with_packages=True):
            self.shown += _conda_libraries(prefix)
            if interpreter := _interpreter_of(real):
                self.add_command(interpreter, is_required=False)

    def _is_in_project(self, folder: str) -> bool:
        """PATH has such a folder while a virtual environment is active."""
        steps = (path := Path(os.path.abspath(folder)), *path.parents)
        return any(Path(os.path.realpath(step)).is_relative_to(project) for step in steps for project in self.projects)

    def _add_base_of(self, venv: str, but_within: str) -> bool:
        lines = (line.partition("=") for line in read_small(f"{venv}/pyvenv.cfg").splitlines())
        settings = {key.strip().lower(): value.strip() for key, _, value in lines}  # as Python reads it
        path = f"{venv}/bin/python"
        for _ in range(8):
            if path.startswith(f"{but_within}/") and os.path.islink(path):
                path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        if path.startswith(f"{but_within}/"):  # a copy of the interpreter
            version = ".".join(settings.get("version", settings.get("version_info", "")).split(".")[:2])
            path = os.path.normpath(os.path.join(venv, settings.get("home", ""), f"python{version}"))
        if "\0" in path:
            return False
        return (os.path.realpath(path).startswith(f"{but_within}/") and os.path.isfile(path)) or self._add_python(path)

    def _add_python(self, path: str, with_packages: bool = False) -> bool:
        real = os.path.realpath(path)
        prefix, name = os.path.dirname(os.path.dirname(real)), os.path.basename(real)
        if not _PYTHON.fullmatch(name) or not os.path.isfile(real) or os.stat(prefix).st_uid not in (0, os.geteuid()):
            return False
        if not (stdlib := [each for each in _parts(prefix, [f"lib*/{name}"]) if os.path.isfile(f"{each}/os.py")]):
            return False
        self.shown += [path, real, *stdlib, *(_conda_libraries(prefix) or ()), *_parts(prefix, _PYTHON_PARTS)]
        self.unshown += () if with_packages else _parts(prefix, ["lib*/p*/site-packages", "lib/node_modules"])
        return True


def as_run_inside(path: str) -> str:
    """What starts this command in a sandbox, where its name alone would have found that on PATH."""
    path = _behind_shim(path)
    return _launcher(path) if _user_packages(path) else path


def _behind_shim(path: str) -> str:
    """A shim of pyenv's needs all of pyenv, so the program that it would run is shown instead."""
    shims, name = os.path.split(path)
    if os.path.basename(shims) != "shims" or not (shim := _PYENV_SHIM.search(read_small(path))):
        return path
    root, chosen = os.path.dirname(shims), ""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        env = {**os.environ, "PYENV_ROOT": root}
        said = subprocess.run([shim[1], "which", name], env=env, input=b"", capture_output=True, timeout=30).stdout
        chosen = os.path.normpath(os.fsdecode(said).removesuffix("\n"))
    # A project's .python-version has a say in that, and may hold a path.
    others = os.pathsep.join(each for each in os.get_exec_path() if os.path.normpath(each) != shims)
    if not (chosen.startswith(f"{root}/versions/") or chosen == shutil.which(name, path=others)):
        raise PolicyError(f"programs: pyenv has no {name!r} in the version chosen here. See `pyenv which {name}`.")
    return chosen


def _user_packages(script: str) -> str | None:
    """Where `pip install --user` put the packages of this script, if it made it."""
    base = os.path.expanduser(os.environ.get("PYTHONUSERBASE") or "~/.local")
    if os.path.dirname(os.path.realpath(script)) != os.path.realpath(f"{base}/bin"):
        return None
    interpreter = shutil.which(_interpreter_of(script) or "")
    version = _PYTHON.fullmatch(os.path.basename(os.path.realpath(_behind_shim(interpreter)))) if interpreter else None
    folder = os.path.realpath(base) + f"/lib/{version[0]}/site-packages" if version else ""
    return folder if os.path.isdir(folder) else None


def _launcher(script: str) -> str:
    """Python looks for those packages under HOME, and the sandbox has a home of its own."""
    base = os.path.dirname(os.path.dirname(os.path.realpath(script)))
    text = os.fsencode(f'#!/bin/sh\nPYTHONUSERBASE={shlex.quote(base)} exec {shlex.quote(script)} "$@"\n')
    folder = os.path.join(home.cache_folder(), "launchers", hashlib.sha256(text).hexdigest()[:16])
    if not os.path.exists(path := os.path.join(folder, os.path.basename(script))):
        os.makedirs(folder, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(text)
        os.chmod(file.name, 0o755)
        os.replace(file.name, path)
    return path


def _parts(prefix: str, patterns: "list[str] | tuple[str, ...]") -> list[str]:
    """Without any that a link leads out of the prefix's own library folders."""
    own = tuple(f"{prefix}/{name}/" for name in ("lib", "lib64", "include", "ssl", "share/terminfo", "share/zoneinfo"))
    found = (path for pattern in patterns for path in glob.glob(f"{glob.escape(prefix)}/{pattern}"))
    return sorted(path for path in found if f"{os.path.realpath(path)}/".startswith(own))


def _conda_libraries(prefix: str) -> list[str]:
    return _parts(prefix, ["lib"]) if os.path.isdir(f"{prefix}/conda-meta") else []


def _interpreter_of(script: str) -> str | None:
    with open(script, "rb") as file:
        line = file.readline(512)
    words = [word for word in os.fsdecode(line[2:]).split() if not word.startswith("-")] if line[:2] == b"#!" else []
    return next((word for word in words if os.path.basename(word) != "env"), None)
