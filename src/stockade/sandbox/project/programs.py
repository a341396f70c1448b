"""Finds what a program outside the system's folders needs, so that the native backend can show that and no more."""

import glob
import logging
import os
import re
import shutil
from dataclasses import dataclass, field

from stockade.errors import PolicyError
from stockade.sandbox.project.git import read_small

_PYTHON = re.compile(r"(python|pypy)3\.\d+t?")
_NODE_PACKAGE = re.compile(r".*?/node_modules/(@[^/]+/)?[^/]+")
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
    shown: list[str] = field(default_factory=list)
    unshown: list[str] = field(default_factory=list)  # inside those
    on_path: list[str] = field(default_factory=list)

    def add_environment(self, project: str, name: str) -> None:
        """A project's virtual environment. What it points at is shown only if that is an installed Python."""
        folder = f"{project}/{name}"
        if os.path.isfile(f"{folder}/pyvenv.cfg") and not self._add_base_of(folder, project):
            _logger.warning("%s does not lead to an installed Python, so it is not used. Make it again.", folder)
        else:
            self.on_path.append(f"{folder}/bin")

    def add_command(self, name: str, *, is_required: bool = True) -> None:
        """The caller chose it, so its links are believed."""
        if not (found := shutil.which(os.path.expanduser(name))):
            if is_required:
                raise PolicyError(f"programs: {name[:200]!r} is not a command on this host.")
            return
        if (found := os.path.abspath(found)) in self.shown:
            return
        self.shown.append(found)
        real = os.path.realpath(found)
        prefix = os.path.dirname(os.path.dirname(real))
        if not found.startswith(("/usr/bin/", "/usr/local/bin/", "/bin/")):
            self.on_path.append(os.path.dirname(found))
        if os.path.isfile(f"{prefix}/pyvenv.cfg"):
            self.shown.append(prefix)
            self._add_base_of(prefix, prefix)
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

    def _add_base_of(self, venv: str, but_within: str) -> bool:
        settings = dict(re.findall(r"(?m)^(\w+) *= *(.*?)\r?$", read_small(f"{venv}/pyvenv.cfg")))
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
