"""Finds the kernel for a language, in Jupyter's own folders."""

import glob
import json
import os
import shutil
import sys
from collections.abc import Mapping
from typing import NamedTuple


class KernelSpec(NamedTuple):
    language: str
    argv: list[str]
    env: Mapping[str, str] = {}
    interrupts_by_message: bool = False


class MissingKernel(Exception):
    pass


_DENO = ["deno", "jupyter", "--kernel", "--conn", "{connection_file}"]
_DENO_ENV = {"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1"}
# These work as soon as their program is installed, with no further step to register it.
_UNREGISTERED = {
    "javascript": KernelSpec("javascript", _DENO, _DENO_ENV, True),
    "typescript": KernelSpec("typescript", _DENO, _DENO_ENV, True),
    "r": KernelSpec("r", ["R", "--slave", "-e", "IRkernel::main()", "--args", "{connection_file}"]),
}
_INSTALL = {
    "javascript": "pip install deno",
    "typescript": "pip install deno",
    "r": "apt install r-cran-irkernel",
    "java": "pip install jjava",
}


def find(wanted: str) -> KernelSpec:
    """By a kernel's name, or else by its language."""
    installed = _installed()
    candidates = [installed.get(wanted), *(each for each in installed.values() if each.language == wanted)]
    for spec in (*candidates, _UNREGISTERED.get(wanted)):
        if spec and shutil.which(spec.argv[0]):
            return spec
    cure = f"Install one where the sandbox's programs are: {_INSTALL.get(wanted, 'jupyter kernelspec install FOLDER')}"
    others = f" (The installed kernels are {', '.join(sorted(installed))}.)" if installed else ""
    raise MissingKernel(f"The sandbox has no kernel for {wanted!r}.{others} {cure}")


def how_to_install(language: str) -> str:
    return f" It may need: {_INSTALL[language]}" if language in _INSTALL else ""


def _installed() -> dict[str, KernelSpec]:
    # Python packages bring kernels too, and put them beside the folder of their commands.
    prefixes = [sys.prefix, *map(os.path.dirname, os.get_exec_path()), os.path.expanduser("~/.local"), "/usr/local"]
    folders = [*filter(None, os.environ.get("JUPYTER_PATH", "").split(":"))]
    folders += [f"{prefix}/share/jupyter" for prefix in (*prefixes, "/usr")]
    found: dict[str, KernelSpec] = {}
    for path in (path for each in folders for path in sorted(glob.glob(f"{glob.escape(each)}/kernels/*/kernel.json"))):
        folder = os.path.dirname(path)
        try:
            with open(path, "rb") as file:
                said = json.load(file)
            program, *rest = (word.replace("{resource_dir}", folder) for word in said["argv"])
            env = {**(_DENO_ENV if os.path.basename(program) == "deno" else {}), **said.get("env", {})}
            spec = KernelSpec(said["language"].lower(), [program, *rest], env, said.get("interrupt_mode") == "message")
        except (OSError, ValueError, LookupError, TypeError, AttributeError):  # it must not hide the others
            continue
        found.setdefault(os.path.basename(folder).lower(), spec)
    return found
