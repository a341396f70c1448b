"""Decides which of the host's files a guest sees. Whatever is not named here does not exist for it."""

import contextlib
import functools
import glob
import json
import math
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from urllib.parse import unquote, urlsplit

from stockade.backends.native.jail import rootfs
from stockade.backends.native.jail.rootfs import is_within

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")
# Under /usr, yet neither programs nor libraries: sources, settings and, in many images, the application.
_NOT_SYSTEM = ("/usr/src", "/usr/local/src", "/usr/local/etc", "/usr/local/var", "/usr/home")
_SHARED_ETC = (
    "/etc/alternatives",
    "/etc/fonts",
    "/etc/ssl/certs",
    "/etc/pki/ca-trust/extracted",
    "/etc/ca-certificates/extracted",
)
_COPIED_ETC = ("ld.so.cache", "matplotlibrc", "mime.types", "os-release", "protocols", "services")
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_OWN_FILES = {
    "/etc/passwd": b"root:x:0:0:root:/:/bin/false\nuser:x:1000:1000:user:/home/user:/bin/bash\n"
    b"nobody:x:65534:65534:nobody:/:/bin/false\n",
    "/etc/group": b"root:x:0:\nuser:x:1000:\nnogroup:x:65534:\n",
    "/etc/hosts": b"127.0.0.1 localhost stockade\n::1 localhost\n",
    "/etc/hostname": b"stockade\n",
    "/etc/nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files\n",
    "/etc/resolv.conf": b"",
}
_OWN_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
    "/etc/mtab": "/proc/self/mounts",
    "/var/tmp": "/tmp",
}
_OWN_BIN = "/opt/stockade/bin"
_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "LOKY_MAX_CPU_COUNT")
# These pick the code that a numeric library runs on this processor; with the wrong choice some miscompute.
_PROCESSOR_SETTINGS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def describe(hidden: tuple[str, ...]) -> rootfs.View:
    """`binds` maps a guest path to the host path shown there, or to None for an empty folder."""
    exposed, links = _exposed()
    wanted: dict[str, str | None] = {path: path for path in exposed} | dict.fromkeys(hidden)
    binds: dict[str, str | None] = {}
    for path in sorted(wanted):
        outer = [each for each in binds if is_within(path, each)]
        already_shown = bool(outer and binds[max(outer, key=len)])
        if already_shown != (wanted[path] is not None):
            binds[path] = wanted[path]
    binds.update({f"/dev/{name}": f"/dev/{name}" for name in _DEVICES})
    launcher = b"#!/bin/sh\nexec '%s' \"$@\"\n" % os.fsencode(sys.executable.replace("'", "'\\''"))
    return {
        "python": sys.executable,
        "binds": binds,
        "links": links | _OWN_LINKS,
        "files": _copied_etc() | _OWN_FILES | {f"{_OWN_BIN}/{name}": launcher for name in ("python", "python3")},
        # The scratch space is mounted over these, so they are put back after it.
        "covered": [path for path, source in binds.items() if source and rootfs.in_scratch(path)],
        "covered_links": {path: target for path, target in links.items() if rootfs.in_scratch(path)},
    }


@functools.lru_cache(maxsize=64)
def to_hide(private_folders: tuple[str, ...]) -> tuple[str, ...]:
    """Those of the caller's own folders that lie inside something that we expose."""
    exposed, _ = _exposed()
    needed = [*exposed, *_python_library_folders(), *_system_essentials()]
    candidates = {os.path.realpath(each) for each in (*private_folders, *_NOT_SYSTEM, *_editable_sources())}
    hidden = [
        folder
        for folder in candidates
        if os.path.isdir(folder)
        and any(is_within(folder, tree) for tree in exposed)
        and folder not in needed
        and not any(is_within(folder, library) for library in _python_library_folders())
    ]
    return tuple(sorted([*hidden, *_base_packages_outside_venv()]))


def environment(cpus: float) -> dict[str, str]:
    scripts = [folder for folder in _script_folders() if folder not in _SYSTEM_PATH]
    env = {
        "PATH": ":".join([_OWN_BIN, "/home/user/.local/bin", *scripts, *_SYSTEM_PATH]),
        "HOME": "/home/user",
        "USER": "user",
        "LOGNAME": "user",
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "TERM": "dumb",
        "PAGER": "cat",
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "MPLBACKEND": "Agg",
        "JE_ARROW_MALLOC_CONF": "background_thread:false",
        **dict.fromkeys(_THREAD_POOLS, str(math.ceil(cpus))),
        **{name: os.environ[name] for name in _PROCESSOR_SETTINGS if name in os.environ},
    }
    if user_site := _user_site():
        env["PYTHONPATH"] = user_site
    return env


@functools.cache
def _exposed() -> tuple[tuple[str, ...], dict[str, str]]:
    """The real paths to bind, and the links that lead to them."""
    links: dict[str, str] = {}
    wanted = [
        *_SYSTEM,
        *_SHARED_ETC,
        *glob.glob("/etc/java-*"),
        *_python_library_folders(),
        *_script_folders(),
    ]
    # Not the whole prefix: a venv may be a project's own folder, and ~/.local holds far more than Python.
    for prefix in {sys.base_prefix, sys.base_exec_prefix}:
        wanted += [os.path.join(prefix, part) for part in ("bin", "lib", "lib64", "include")]
    wanted += [os.path.join(sys.prefix, "pyvenv.cfg"), sys.executable]
    if os.path.islink(lib64 := os.path.join(sys.prefix, "lib64")):
        links[os.path.join(os.path.realpath(sys.prefix), "lib64")] = os.readlink(lib64)
    real = {_resolve(path, links) for path in wanted if os.path.exists(path)}
    return tuple(sorted(real)), links


def _resolve(path: str, links: dict[str, str]) -> str:
    """realpath(), noting each link on the way so that the guest can take the same way."""
    resolved = "/"
    for part in path.split("/"):
        resolved = os.path.normpath(os.path.join(resolved, part))
        if os.path.islink(resolved):
            target = links[resolved] = os.readlink(resolved)
            resolved = _resolve(os.path.join(os.path.dirname(resolved), target), links)
    return resolved


@functools.cache
def _python_library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), *filter(None, [_user_site()])]
    return tuple(folder for folder in folders if os.path.isdir(folder))


def _script_folders() -> list[str]:
    folders = [sysconfig.get_path("scripts")]
    return [folder for folder in folders if os.path.isdir(folder)]


def _user_site() -> str | None:
    return site.USER_SITE if site.ENABLE_USER_SITE and os.path.isdir(site.USER_SITE or "") else None


def _base_packages_outside_venv() -> Iterable[str]:
    """A venv does not use its base interpreter's packages, so the guest has no need to see them."""
    base = os.path.realpath(os.path.join(sysconfig.get_path("stdlib"), "site-packages"))
    if (
        os.path.isdir(base)
        and not is_within(base, "/usr")
        and base not in map(os.path.realpath, site.getsitepackages())
    ):
        yield base


def _system_essentials() -> list[str]:
    """Hiding one of these, because the caller happens to be in it, would break every program."""
    parts = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share", "local", "local/bin", "local/lib")
    return [*(f"/usr/{part}" for part in parts), *glob.glob("/usr/lib/*-linux-*")]


@functools.cache
def _editable_sources() -> tuple[str, ...]:
    found = []
    for folder in _python_library_folders():
        for path in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "direct_url.json")):
            with contextlib.suppress(OSError, ValueError, KeyError), open(path, "rb") as file:
                origin = json.load(file)
                if origin["dir_info"]["editable"]:
                    found.append(unquote(urlsplit(origin["url"]).path))
    return tuple(found)


def _copied_etc() -> dict[str, bytes]:
    files = {}
    for name in _COPIED_ETC:
        with contextlib.suppress(OSError), open(f"/etc/{name}", "rb") as file:
            files[f"/etc/{name}"] = file.read()
    return files
