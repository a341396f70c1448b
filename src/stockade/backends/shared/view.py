"""Decides which Python a guest gets and which of the host's files it sees. Nothing else exists for it."""

import contextlib
import functools
import glob
import hashlib
import json
import os
import re
import shutil
import site
import stat
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from stockade.backends.shared import desktops, fonts, interpreter, size
from stockade.backends.shared.layout import HOME_PATH, base_environment
from stockade.backends.shared.packages import GUEST_PYTHON
from stockade.errors import BackendUnavailable
from stockade.jail import rootfs
from stockade.jail.orders import View
from stockade.jail.rootfs import is_within

OWN_BIN = os.path.dirname(GUEST_PYTHON)
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin", "/usr/local/go/bin")
# Under /usr, yet neither programs nor libraries: sources, settings and, in many images, the application.
_NOT_SYSTEM = ("/usr/src", "/usr/local/src", "/usr/local/etc", "/usr/local/var", "/usr/home")
_SHARED_ETC = (
    "/etc/alternatives",
    "/etc/fonts",
    "/etc/ssl/certs",
    "/etc/pki/ca-trust/extracted",
    "/etc/ca-certificates/extracted",
)
# Without the cache, every program that draws text would first read every font.
_FOR_DESKTOPS = ("/etc/X11/app-defaults", "/var/cache/fontconfig")
_COPIED_ETC = ("ld.so.cache", "matplotlibrc", "mime.types", "os-release", "protocols", "services")
_PACKAGE_DATABASE = "/var/lib/dpkg/status"
_SHIPPED_FILE = re.compile(rb"\n (/etc/.+) ([0-9a-f]{32})(?=\n)")
# Of the files that packages generate, only this one: others may hold an administrator's answers.
_GENERATED_DATABASE, _GENERATED_FILE = "/var/lib/ucf/hashfile", re.compile(rb"([0-9a-f]{32}) +(/etc/R/Renviron)\n")
_DEVICES = tuple(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty"))
OWN_FILES = {
    "/etc/passwd": b"root:x:0:0:root:/:/bin/false\nuser:x:1000:1000:user:/home/user:/bin/bash\n"
    b"nobody:x:65534:65534:nobody:/:/bin/false\n",
    "/etc/group": b"root:x:0:\nuser:x:1000:\nnogroup:x:65534:\n",
    "/etc/hosts": b"127.0.0.1 localhost stockade\n::1 localhost\n",
    "/etc/hostname": b"stockade\n",
    "/etc/nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files dns\n",
    "/etc/resolv.conf": b"",
    "/etc/shells": b"/bin/sh\n/bin/bash\n",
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
# These pick the code that a numeric library runs on this processor; with the wrong choice some miscompute.
_PROCESSOR_SETTINGS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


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
    kernels = _existing([os.path.join(sys.prefix, "share/jupyter/kernels")])
    files = launchers(interpreter.executable(), {"python": "", "python3": "", "pip": "-m pip", "pip3": "-m pip"})
    links = {}
    if sys.prefix != sys.base_prefix:
        files[os.path.join(os.path.realpath(sys.prefix), "pyvenv.cfg")] = venv_settings()
        if os.path.islink(lib64 := os.path.join(os.path.realpath(sys.prefix), "lib64")):
            links[lib64] = os.readlink(lib64)
    return GuestPython(
        executable=interpreter.executable(),
        shown=(*_base(), *packages, *scripts, *kernels, interpreter.executable()),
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
            f"{prefix}/pyvenv.cfg": venv_settings(),
            **launchers(GUEST_PYTHON, {"pip": "-m pip", "pip3": "-m pip"}),
        },
        links={GUEST_PYTHON: base_executable(), f"{OWN_BIN}/python3": "python"},
        placed={packages: folder},
    )


def _base() -> tuple[str, ...]:
    """Not the whole prefix: ~/.local, for one, holds far more than Python."""
    prefixes = {sys.base_prefix, sys.base_exec_prefix}
    parts = [os.path.join(prefix, part) for prefix in prefixes for part in ("bin", "lib", "lib64", "include")]
    return (*_existing([*parts, sysconfig.get_path("stdlib")]), base_executable(), *interpreter.libraries(_SYSTEM))


def base_executable() -> str:
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _base_packages() -> tuple[str, ...]:
    return tuple(map(os.path.realpath, _existing(site.getsitepackages([sys.base_prefix, sys.base_exec_prefix]))))


def venv_settings() -> bytes:
    """Only this setting lets pip install into the guest's home. The base packages stay hidden all the same."""
    return os.fsencode(f"home = {os.path.dirname(base_executable())}\ninclude-system-site-packages = true\n")


def launchers(executable: str, commands: dict[str, str], folder: str = OWN_BIN) -> dict[str, bytes]:
    quoted = executable.replace("'", "'\\''")
    return {
        f"{folder}/{name}": os.fsencode(f"#!/bin/sh\nexec '{quoted}' {rest} \"$@\"\n")
        for name, rest in commands.items()
    }


def _existing(folders: list[str]) -> tuple[str, ...]:
    return tuple(os.path.normpath(folder) for folder in folders if os.path.isdir(folder))


class Programs(NamedTuple):
    """Further programs of the host's, and folders inside them to hide."""

    shown: tuple[str, ...] = ()
    unshown: tuple[str, ...] = ()


def not_yet_shown(
    shown: Sequence[str], unshown: Sequence[str], hidden: Sequence[str], package_set: str | None
) -> Programs:
    """Mostly none, and then the sandbox shares the usual jail."""
    if not shown:
        return Programs()
    exposed, links = _exposed(package_set)
    seen, covered = (tuple(f"{each}/" for each in paths) for paths in (exposed, hidden))
    new = {}
    for path in shown:
        way: dict[str, str] = {}
        real = _resolve(path, way)
        needed = [f"{each}/" for each in (real, *(way.keys() - links.keys()))]
        if any(not each.startswith(seen) or each.startswith(covered) for each in needed):
            new[path] = real
    inside = tuple(f"{real}/" for real in new.values() if not f"{real}/".startswith(seen))
    return Programs(tuple(new), tuple(real for real in map(os.path.realpath, unshown) if real.startswith(inside)))


def describe(hidden: tuple[str, ...], package_set: str | None, desktop: bool, programs: Programs) -> View:
    python = guest_python(package_set)
    exposed, links = _exposed(package_set, desktop)
    links = dict(links)
    exposed += tuple(_resolve(path, links) for path in programs.shown if os.path.exists(path))
    hidden += programs.unshown
    added = {path: text.encode() for path, text in desktops.FILES.items()} if desktop else {}
    added |= {} if package_set else fonts.files()
    wanted: dict[str, str | None] = {path: path for path in exposed} | dict.fromkeys([*hidden, *python.unused])
    binds: dict[str, str | None] = {}
    for path in sorted(wanted):
        outer = [each for each in binds if is_within(path, each)]
        already_shown = bool(outer and binds[max(outer, key=len)])
        if already_shown != (wanted[path] is not None):
            binds[path] = wanted[path]
    binds |= {path: path for path in _DEVICES} | python.placed
    links = links | python.links
    # Our own version of a file takes a mount of its own where a bind or the scratch space would cover it.
    overlaid = [
        path for path in python.files if rootfs.in_scratch(path) or any(is_within(path, each) for each in binds)
    ]
    return View(
        python=python.executable,
        binds=binds,
        links=links | _OWN_LINKS | size.LINKS,
        files=_shipped_etc(exposed) | _copied_etc() | size.processors() | OWN_FILES | added | python.files,
        overlaid=overlaid,
        covered=[path for path in (*filter(binds.get, binds), *overlaid) if rootfs.in_scratch(path)],
        covered_links={path: target for path, target in links.items() if rootfs.in_scratch(path)},
    )


def package_folders(package_set: str | None) -> Sequence[str]:
    return [package_set] if package_set else guest_python(None).libraries[1:]


def readable(hidden: tuple[str, ...], package_set: str | None, programs: Programs) -> tuple[list[str], list[str]]:
    """The same view where nothing can be mounted: the programs and libraries that may be read, and the settings."""
    exposed = [*_exposed(package_set)[0], *map(os.path.realpath, (*programs.shown, *package_folders(package_set)))]
    pending, hidden, found = exposed[:], (*hidden, *programs.unshown), set()
    while pending:
        if not any(is_within(each, pending[-1]) for each in hidden):
            found.add(pending.pop())
        elif (path := pending.pop()) not in hidden:
            pending += [each.path for each in os.scandir(path) if not each.is_symlink()]
    settings = [*_shipped_etc(tuple(exposed)), *_copied_etc(), f"{sys.prefix}/pyvenv.cfg", "/sys/devices/system/cpu"]
    return sorted(filter(os.path.exists, found)), [os.path.realpath(each) for each in settings if os.path.exists(each)]


def identity(sources: Iterable[str | None]) -> list[tuple[int, ...]]:
    """Changes when something that the view shows is replaced, as by a venv that is made again at the same path."""
    found: list[tuple[int, ...]] = []
    for source in sources:
        try:
            found.append(os.stat(source)[1:3] if source and source not in _DEVICES else ())
        except OSError:
            found.append(())
    return found


def look_again() -> None:
    for cached in (guest_python, to_hide, _exposed, _editable_sources):
        cached.cache_clear()


def require_desktop() -> None:
    if missing := [name for name in desktops.PROGRAMS if not shutil.which(name, path=":".join(_SYSTEM_PATH))]:
        raise BackendUnavailable(
            f"A desktop needs {', '.join(missing)}, which this host lacks. On Debian, run: {desktops.INSTALL}\n"
            f'Or use backend="docker", after: {desktops.BUILD}'
        )


@functools.lru_cache(maxsize=64)
def to_hide(private_folders: tuple[str, ...]) -> tuple[str, ...]:
    """Those of the caller's own folders that lie inside something that we expose."""
    exposed, _ = _exposed(None)
    needed = [*exposed, *_system_essentials()]
    candidates = {os.path.realpath(each) for each in (*private_folders, *_NOT_SYSTEM, *_editable_sources())}
    return tuple(
        folder
        for folder in sorted(candidates)
        if os.path.isdir(folder)
        and any(is_within(folder, tree) for tree in exposed)
        and folder not in needed
        and not any(is_within(folder, library) for library in guest_python(None).libraries)
    )


def search_path(own: str, scripts: Sequence[str], root: str = "") -> str:
    in_home = (root + each for each in HOME_PATH.split(":"))
    return ":".join([own, *in_home, *(each for each in scripts if each not in _SYSTEM_PATH), *_SYSTEM_PATH])


def environment(cpus: float, package_set: str | None) -> dict[str, str]:
    python = guest_python(package_set)
    return {
        **base_environment(cpus),
        **interpreter.environment(),
        "PATH": search_path(OWN_BIN, python.scripts),
        **({"PYTHONPATH": python.search_path} if python.search_path else {}),
        **{name: os.environ[name] for name in _PROCESSOR_SETTINGS if name in os.environ},
    }


@functools.lru_cache(maxsize=64)
def _exposed(package_set: str | None, desktop: bool = False) -> tuple[tuple[str, ...], dict[str, str]]:
    """The real paths to bind, and the links that lead to them."""
    links: dict[str, str] = {}
    wanted = [*_SYSTEM, *_SHARED_ETC, *glob.glob("/etc/java-*"), *guest_python(package_set).shown]
    wanted += _FOR_DESKTOPS if desktop else ()
    return tuple(sorted({_resolve(path, links) for path in wanted if os.path.exists(path)})), links


def _resolve(path: str, links: dict[str, str]) -> str:
    """realpath(), noting each link on the way so that the guest can take the same way."""
    resolved = "/"
    for part in path.split("/"):
        resolved = os.path.normpath(os.path.join(resolved, part))
        if os.path.islink(resolved):
            target = links[resolved] = os.readlink(resolved)
            resolved = _resolve(os.path.join(os.path.dirname(resolved), target), links)
    return resolved


def _system_essentials() -> list[str]:
    """Hiding one of these, because the caller happens to be in it, would break every program."""
    parts = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share", "local", "local/bin", "local/lib")
    return [*(f"/usr/{part}" for part in parts), *glob.glob("/usr/lib/*-linux-*")]


@functools.cache
def _editable_sources() -> tuple[str, ...]:
    found = []
    for folder in guest_python(None).libraries:
        for path in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "direct_url.json")):
            with contextlib.suppress(OSError, ValueError, KeyError), open(path, "rb") as file:
                origin = json.load(file)
                if origin["dir_info"]["editable"]:
                    found.append(unquote(urlsplit(origin["url"]).path))
    return tuple(found)


def _shipped_etc(exposed: tuple[str, ...]) -> dict[str, bytes]:
    """The files in /etc that are still as their package shipped them, and so hold nothing of this host's."""
    listed, files = [], {}
    with contextlib.suppress(OSError), open(_PACKAGE_DATABASE, "rb") as file:
        listed = _SHIPPED_FILE.findall(file.read())
    with contextlib.suppress(OSError), open(_GENERATED_DATABASE, "rb") as file:
        listed += [(name, checksum) for checksum, name in _GENERATED_FILE.findall(file.read())]
    bound = tuple(f"{folder}/" for folder in exposed)
    is_open = functools.cache(_is_open_folder)
    for name, checksum in listed:
        with contextlib.suppress(OSError):
            mode = os.lstat(path := os.fsdecode(name)).st_mode
            is_public = stat.S_ISREG(mode) and mode & stat.S_IROTH and is_open(os.path.dirname(path))
            if is_public and not path.startswith(bound):
                with open(path, "rb") as file:
                    content = file.read()
                if hashlib.md5(content, usedforsecurity=False).hexdigest() == checksum.decode():
                    files[path] = content
    return files


def _is_open_folder(path: str) -> bool:
    """To everyone, all the way down from the root, and through no link."""
    mode = os.lstat(path).st_mode
    return stat.S_ISDIR(mode) and bool(mode & stat.S_IXOTH) and (path == "/" or _is_open_folder(os.path.dirname(path)))


def _copied_etc() -> dict[str, bytes]:
    files = {}
    for name in _COPIED_ETC:
        with contextlib.suppress(OSError), open(f"/etc/{name}", "rb") as file:
            files[f"/etc/{name}"] = file.read()
    return files
