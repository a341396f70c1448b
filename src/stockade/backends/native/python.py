"""Which Python a guest gets: the caller's own, or the caller's base interpreter with a package set."""

import functools
import os
import site
import sys
import sysconfig
from dataclasses import dataclass, field

from stockade.backends.packages import GUEST_PYTHON

OWN_BIN = os.path.dirname(GUEST_PYTHON)


@dataclass(frozen=True)
class GuestPython:
    executable: str
    shown: tuple[str, ...]  # host paths that it needs, each at its own path
    libraries: tuple[str, ...]  # those of them that it imports from
    unused: tuple[str, ...]  # package folders inside them that it must not see
    scripts: tuple[str, ...]
    files: dict[str, bytes]
    links: dict[str, str]
    placed: dict[str, str] = field(default_factory=dict)  # guest path to host path
    search_path: str | None = None


@functools.lru_cache(maxsize=64)
def guest_python(package_set: str | None) -> GuestPython:
    return _with_package_set(package_set) if package_set else _the_callers()


def _the_callers() -> GuestPython:
    user_site = _existing([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
    packages = (*_existing(site.getsitepackages()), *user_site)
    user_scripts = [sysconfig.get_path("scripts", "posix_user")] if user_site else []
    scripts = _existing([sysconfig.get_path("scripts"), *user_scripts])
    files = _launchers(sys.executable, {"python": "", "python3": "", "pip": "-m pip", "pip3": "-m pip"})
    links = {}
    if sys.prefix != sys.base_prefix:
        files[os.path.join(os.path.realpath(sys.prefix), "pyvenv.cfg")] = _venv_settings()
        if os.path.islink(lib64 := os.path.join(os.path.realpath(sys.prefix), "lib64")):
            links[lib64] = os.readlink(lib64)
    return GuestPython(
        executable=sys.executable,
        shown=(*_base(), *packages, *scripts, sys.executable),
        libraries=(sysconfig.get_path("stdlib"), *packages),
        unused=tuple(set(_base_packages()) - set(map(os.path.realpath, packages))),
        scripts=scripts,
        files=files,
        links=links,
        search_path=":".join(user_site) or None,
    )


def _with_package_set(folder: str) -> GuestPython:
    prefix = os.path.dirname(OWN_BIN)
    packages = sysconfig.get_path("purelib", "venv", {"base": prefix})
    return GuestPython(
        executable=GUEST_PYTHON,
        shown=_base(),
        libraries=(sysconfig.get_path("stdlib"),),
        unused=(*_base_packages(), *map(os.path.realpath, _existing(site.getsitepackages()))),
        scripts=(f"{packages}/bin",),
        files={
            f"{prefix}/pyvenv.cfg": _venv_settings(),
            **_launchers(GUEST_PYTHON, {"pip": "-m pip", "pip3": "-m pip"}),
        },
        links={GUEST_PYTHON: _base_executable(), f"{OWN_BIN}/python3": "python"},
        placed={packages: folder},
    )


def _base() -> tuple[str, ...]:
    """Not the whole prefix: ~/.local, for one, holds far more than Python."""
    prefixes = {sys.base_prefix, sys.base_exec_prefix}
    parts = [os.path.join(prefix, part) for prefix in prefixes for part in ("bin", "lib", "lib64", "include")]
    return (*_existing([*parts, sysconfig.get_path("stdlib")]), _base_executable())


def _base_executable() -> str:
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _base_packages() -> tuple[str, ...]:
    return tuple(map(os.path.realpath, _existing(site.getsitepackages([sys.base_prefix, sys.base_exec_prefix]))))


def _venv_settings() -> bytes:
    """Only this setting lets pip install into the guest's home. The base packages stay hidden all the same."""
    return os.fsencode(f"home = {os.path.dirname(_base_executable())}\ninclude-system-site-packages = true\n")


def _launchers(executable: str, commands: dict[str, str]) -> dict[str, bytes]:
    quoted = executable.replace("'", "'\\''")
    return {
        f"{OWN_BIN}/{name}": os.fsencode(f"#!/bin/sh\nexec '{quoted}' {rest} \"$@\"\n")
        for name, rest in commands.items()
    }


def _existing(folders: list[str]) -> tuple[str, ...]:
    return tuple(folder for folder in folders if os.path.isdir(folder))
