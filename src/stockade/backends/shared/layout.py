"""What every guest finds as it starts: its environment, and the folders that it can write to."""

import math
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from stockade.backends.base import Spec
from stockade.jail.orders import Scratch
from stockade.protocol import wire

# Where installers put commands when they cannot write to the system's folders.
HOME_PATH = "/home/user/.local/bin:/home/user/go/bin:/home/user/.cargo/bin"
_ALWAYS_WRITABLE = ("/home/user", "/tmp", "/dev/shm")
_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "LOKY_MAX_CPU_COUNT")
_CORE_COUNTS = (*_THREAD_POOLS, "GOMAXPROCS", "PYTHON_CPU_COUNT")
_PROXY_SETTINGS = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_FIXED = {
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
    # pip can write only to the guest's home, so there is no system to break and no use for a cache.
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_CACHE_DIR": "1",
    # These would install into the system's folders.
    **dict.fromkeys(("NPM_CONFIG_PREFIX", "GEM_HOME"), "/home/user/.local"),
    "PNPM_HOME": "/home/user/.local/bin",
    "PERL_MM_OPT": "INSTALL_BASE=/home/user/.local",
    "PERL_MB_OPT": "--install_base /home/user/.local",
    "PERL5LIB": "/home/user/.local/lib/perl5",
    # git's last resort, so any config wins over it.
    "EMAIL": "user@stockade.invalid",
    # The leak check needs ptrace, and without it fails a correct program as it exits.
    "ASAN_OPTIONS": "detect_leaks=0",
    # Under `paths` the working folder is read-only, and otherwise these would crowd `changed_files`.
    "MYPY_CACHE_DIR": "/tmp/.mypy_cache",
    "RUFF_CACHE_DIR": "/tmp/.ruff_cache",
    **dict.fromkeys(_PROXY_SETTINGS, f"http://127.0.0.1:{wire.PROXY_PORT}"),
    # The gate sets these, mostly to this, and a kernel then has nothing to change.
    **dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(wire.OWN_HOSTS)),
}


def base_environment(cpus: float, root: str = "") -> dict[str, str]:
    """What every guest starts with, on any backend. Its own folders lie under `root`."""
    fixed = (
        {name: re.sub("/home/user|/tmp/", lambda own: root + own[0], each) for name, each in _FIXED.items()}
        if root
        else _FIXED
    )
    return {**fixed, **dict.fromkeys(_CORE_COUNTS, str(math.ceil(cpus)))}


def scratch(spec: Spec) -> Scratch:
    return Scratch(spec.room_for_files, spec.most_files, spec.listed_folders, copied_folders(spec))


def copied_folders(spec: Spec) -> list[str]:
    """The places of the copies that lie in no folder which the guest has anyway."""
    given = [*_ALWAYS_WRITABLE, "/workspace", *(mount.guest for mount in spec.mounts)]
    places = {copy.guest for copy in spec.copies if not _is_within(copy.guest, given)}
    return sorted(place for place in places if not _is_within(place, places - {place}))


def closed_folders(spec: Spec) -> list[str]:
    """Those on the way to a copy that images keep from the guest. An engine has to put an empty one in their place."""
    return ["/root"] * any(folder.startswith("/root/") for folder in copied_folders(spec))


def writable_folders(spec: Spec) -> list[str]:
    """Each is mounted separately in a container."""
    in_workspace = ["/workspace"] if spec.listed_folders is None else spec.listed_folders
    roots = {*_ALWAYS_WRITABLE, *in_workspace, *copied_folders(spec)}
    roots = {root for root in roots if not _is_within(root, roots - {root})}
    # The engine would make the folders above a mount as root, and the guest could not write beside it.
    above = {str(parent) for mount in spec.mounts for parent in PurePosixPath(mount.guest).parents}
    folders = roots | {folder for folder in above if _is_within(folder, roots)}
    return sorted(folder for folder in folders if not _is_within(folder, (mount.guest for mount in spec.mounts)))


def rooted_folders(spec: Spec) -> list[str]:
    """Those that lie under a folder of the host's, for a guest with no root of its own."""
    return sorted({"/workspace", *writable_folders(spec)})


def placed(path: str, root: str, rooted: Iterable[str]) -> str:
    """Where such a guest's programs find what a request would call `path`."""
    is_own = f"{path}/".startswith(tuple(f"{each}/" for each in rooted)) and not f"{path}/".startswith(f"{root}/")
    return root + path if is_own else path


def _is_within(path: str, folders: Iterable[str]) -> bool:
    return any(PurePosixPath(path).is_relative_to(folder) for folder in folders)
