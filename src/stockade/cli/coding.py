"""The sandbox of `stockade exec`: limits for a working session, the command's own files, and a home that lasts."""

import contextlib
import fcntl
import hashlib
import os
import re
import resource
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stockade import home
from stockade.cli.exits import UsageError
from stockade.cli.launch import Launch
from stockade.policy import Mount, Policy

_GIB = 1 << 30
_GUEST_HOME, _OTHER_HOME = "/home/user", "/mnt/home"
_SHOWING_THE_HOST = ("auto", "native", "landlock")
_ON_THIS_HOST = (*_SHOWING_THE_HOST, "docker", "podman", "gvisor")
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def with_defaults(launch: Launch, can_ask: bool) -> Launch:
    """Only for keys that neither the policy nor a flag has set."""
    policy = launch.policy
    is_here = sys.platform == "linux" and launch.backend.name in _ON_THIS_HOST
    limits = _share_of_host() if is_here else {"memory": 2 * _GIB, "cpus": 2, "processes": 1024, "disk": 2 * _GIB}
    policy = policy.with_defaults(lifetime=policy.max_lifetime, max_connections=100_000, max_transfer="16g", **limits)
    # Whoever would be asked has typed the command. Settled here, so that --home does not count as a writable mount.
    is_moot = not policy.sets("review") or (policy.review == "auto" and not can_ask)
    if is_moot and not any(mount.writable for mount in policy.mounts):
        policy = policy.replace(review="log")
    return launch._replace(policy=policy)


def _share_of_host() -> dict[str, Any]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _MEMORY_LIMITS:  # a container's
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int(Path(path).read_text()))
    state = Path(home.state_folder())
    free = shutil.disk_usage(next(each for each in (state, *state.parents) if each.exists())).free
    most_processes = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    return {
        "memory": _whole_mebibytes(max(min(memory // 2, 16 * _GIB), _GIB)),
        "cpus": min(len(os.sched_getaffinity(0)), 1024),
        "processes": 4096 if most_processes < 0 else max(min(most_processes // 2, 4096), 256),
        "disk": _whole_mebibytes(max(min(free // 4, 20 * _GIB), _GIB // 2)),
    }


def _whole_mebibytes(size: int) -> int:
    return size >> 20 << 20


def with_command(launch: Launch, command: list[str]) -> tuple[Launch, list[str]]:
    """Shows the command if it is installed under the user's home."""
    policy, name = launch.policy, command[0]
    shows_host = sys.platform == "linux" and launch.backend.name in _SHOWING_THE_HOST
    found = shutil.which(name)
    # A relative path is the sandbox's, and `packages` has chosen its own programs.
    if not (shows_host and found and os.path.isabs(found)) or policy.package_set is not None:
        return launch, command
    places = [Path(found), Path(os.path.realpath(os.path.dirname(found))), Path(os.path.realpath(found))]
    # An earlier sandbox may have made what is in a mount, so its links are not followed.
    if any(place.is_relative_to(mount.host) for mount in policy.all_mounts for place in places):
        return launch, command
    if not any(place.is_relative_to(top) for top in (Path.home(), Path.home().resolve()) for place in places):
        return launch, command
    from stockade.sandbox.project import programs

    launch = launch._replace(policy=policy.replace(programs=[found, *policy.programs]))
    return launch, [programs.as_run_inside(found) if "/" in name else name, *command[1:]]


@contextlib.contextmanager
def with_home(launch: Launch, name: str | None) -> Iterator[Launch]:
    if name is None:
        yield launch
        return
    policy = launch.policy
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise UsageError(f"--home {name}: expected a name such as aider, of letters, digits, dots and dashes.")
    if not policy.project:
        raise UsageError("--home needs --project, since each project has homes of its own.")
    folder = Path(home.homes_folder(), _key(policy.project), name)
    for each in (Path(home.state_folder()), *reversed(folder.parents[:2]), folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder.with_name(f".{name}.lock"), "w") as lock:
        with contextlib.suppress(BlockingIOError):  # another sandbox has it, and could swap in a link under us
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove_sockets(folder)
        fcntl.flock(lock, fcntl.LOCK_SH)
        place = _place_for_home(policy)
        policy = policy.replace(mounts=[*policy.mounts, Mount(folder, place, writable=True)])
        yield launch._replace(policy=policy, env=launch.env if place == _GUEST_HOME else {"HOME": place, **launch.env})


def _key(project: str) -> str:
    label = re.sub(r"[^A-Za-z0-9_-]", "_", os.path.basename(project))[:40]
    return f"{label}-{hashlib.sha256(os.fsencode(project)).hexdigest()[:32]}"


def _place_for_home(policy: Policy) -> str:
    """Elsewhere if the user's own home has the same path, since the project and programs appear at theirs."""
    taken = [Path.home(), *(Path(mount.guest) for mount in policy.all_mounts)]
    return _OTHER_HOME if any(path.is_relative_to(_GUEST_HOME) for path in taken) else _GUEST_HOME


def _remove_sockets(top: Path) -> None:
    """And named pipes. Programs leave them behind, and a folder that has one cannot be mounted."""
    pending = [str(top)]
    while pending:
        folder = pending.pop()
        if (mode := stat.S_IMODE(os.lstat(folder).st_mode)) & 0o500 != 0o500:
            os.chmod(folder, mode := mode | 0o500)
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                elif not (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
                    os.chmod(folder, mode | 0o200)
                    os.unlink(entry.path)
