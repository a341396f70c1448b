"""Decides which of the host's files a guest sees. Whatever is not named here does not exist for it."""

import contextlib
import functools
import glob
import json
import os
import shutil
from urllib.parse import unquote, urlsplit

from stockade.backends import desktops
from stockade.backends.environment import base_environment
from stockade.backends.native.jail import rootfs
from stockade.backends.native.jail.rootfs import is_within
from stockade.backends.native.python import OWN_BIN, guest_python
from stockade.errors import BackendUnavailable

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
# Without the cache, every program that draws text would first read every font.
_FOR_DESKTOPS = ("/etc/X11/app-defaults", "/var/cache/fontconfig")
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
# These pick the code that a numeric library runs on this processor; with the wrong choice some miscompute.
_PROCESSOR_SETTINGS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def describe(hidden: tuple[str, ...], package_set: str | None, desktop: bool = False) -> rootfs.View:
    """`binds` maps a guest path to the host path shown there, or to None for an empty folder."""
    python = guest_python(package_set)
    exposed, links = _exposed(package_set, desktop)
    desktop_files = {path: text.encode() for path, text in desktops.FILES.items()} if desktop else {}
    wanted: dict[str, str | None] = {path: path for path in exposed} | dict.fromkeys([*hidden, *python.unused])
    binds: dict[str, str | None] = {}
    for path in sorted(wanted):
        outer = [each for each in binds if is_within(path, each)]
        already_shown = bool(outer and binds[max(outer, key=len)])
        if already_shown != (wanted[path] is not None):
            binds[path] = wanted[path]
    binds |= {f"/dev/{name}": f"/dev/{name}" for name in _DEVICES} | python.placed
    links = links | python.links
    # Our own version of a file takes a mount of its own where a bind or the scratch space would cover it.
    overlaid = [
        path for path in python.files if rootfs.in_scratch(path) or any(is_within(path, each) for each in binds)
    ]
    return {
        "python": python.executable,
        "binds": binds,
        "links": links | _OWN_LINKS,
        "files": _copied_etc() | _OWN_FILES | desktop_files | python.files,
        "overlaid": overlaid,
        # The scratch space is mounted over these, so they are put back after it.
        "covered": [path for path in (*filter(binds.get, binds), *overlaid) if rootfs.in_scratch(path)],
        "covered_links": {path: target for path, target in links.items() if rootfs.in_scratch(path)},
    }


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


def environment(cpus: float, package_set: str | None) -> dict[str, str]:
    python = guest_python(package_set)
    scripts = [folder for folder in python.scripts if folder not in _SYSTEM_PATH]
    return {
        **base_environment(cpus),
        "PATH": ":".join([OWN_BIN, "/home/user/.local/bin", *scripts, *_SYSTEM_PATH]),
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


def _copied_etc() -> dict[str, bytes]:
    files = {}
    for name in _COPIED_ETC:
        with contextlib.suppress(OSError), open(f"/etc/{name}", "rb") as file:
            files[f"/etc/{name}"] = file.read()
    return files
