"""A host folder or file that the guest may see, and the checks that it must pass."""

import os
import posixpath
import stat
from dataclasses import dataclass
from pathlib import PurePath, PurePosixPath

from stockade import home
from stockade.errors import InvalidArgument, PolicyError

_SYSTEM = (
    "/bin",
    "/dev",
    "/etc",
    "/lib",
    "/lib32",
    "/lib64",
    "/opt/stockade",
    "/proc",
    "/sbin",
    "/sys",
    "/usr",
)
_NOT_TO_COVER = ("/", "/home", "/opt", "/tmp", "/var", "/var/tmp")
_KERNEL_FOLDERS = ("/proc", "/sys")


@dataclass(frozen=True, init=False)
class Mount:
    """Shows the host's `host` at `guest`. A relative `guest` starts at /workspace."""

    host: str
    guest: str
    writable: bool

    def __init__(self, host: str | os.PathLike[str], guest: str | os.PathLike[str], writable: bool = False) -> None:
        host_path, guest_path = _path("host", host), _path("guest", guest)
        guest_path = posixpath.normpath("/" + posixpath.join("/workspace", guest_path).lstrip("/"))
        if guest_path in _NOT_TO_COVER or any(PurePosixPath(guest_path).is_relative_to(each) for each in _SYSTEM):
            raise PolicyError(f"Mount: guest {guest_path!r} is part of the system; use /workspace/... or /mnt/...")
        if not isinstance(writable, bool):
            raise PolicyError(f"Mount: writable must be true or false, not {writable!r}.")
        object.__setattr__(self, "host", os.path.realpath(os.path.expanduser(host_path)))
        object.__setattr__(self, "guest", guest_path)
        object.__setattr__(self, "writable", writable)


def parse_mount(text: str) -> Mount:
    """As the command line gives one."""
    paths, _, mode = text.rpartition(":")
    host, guest = split_paths(paths if mode in ("ro", "rw") else text)
    if not host or not guest or ":" in guest:
        raise InvalidArgument(f"--mount {text}: expected HOST:GUEST or HOST:GUEST:rw, such as ./data:/workspace/data.")
    return Mount(host, guest, writable=mode == "rw")


def split_paths(text: str) -> tuple[str, str]:
    drive, rest = os.path.splitdrive(text)
    host, _, guest = rest.partition(":")
    return drive + host, guest


def check_safe_to_mount(mount: Mount) -> None:
    """Looks at the host as it is now, so this belongs at the start of each sandbox."""
    host = PurePath(mount.host)
    try:
        mode = os.stat(host).st_mode
    except OSError as error:
        raise PolicyError(f"mounts: cannot use {host}: {error.strerror}.") from error
    if os.path.realpath(host) != mount.host:
        raise PolicyError(f"mounts: {host} has become a link since the policy was made.")
    for own in (home.state_folder(), home.cache_folder()):
        if host.is_relative_to(own) or PurePath(own).is_relative_to(host):
            raise PolicyError(f"mounts: {host} overlaps Stockade's own folder {own}. Mount a narrower folder.")
    if any(host.is_relative_to(each) or PurePath(each).is_relative_to(host) for each in _KERNEL_FOLDERS):
        raise PolicyError(f"mounts: {host} would show the host's processes and kernel settings.")
    if stat.S_ISDIR(mode):
        _refuse_doors_in(mount.host)
    else:
        _refuse_door(mount.host, mode)


def _refuse_doors_in(top: str) -> None:
    pending = [top]
    while pending:
        folder = pending.pop()
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
                    elif not (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
                        _refuse_door(entry.path, entry.stat(follow_symlinks=False).st_mode)
        except FileNotFoundError:
            continue
        except OSError as error:
            if not isinstance(error, PermissionError) or os.access(folder, os.X_OK):
                raise PolicyError(f"mounts: cannot check {folder!r} for sockets: {error.strerror}.") from error


def _refuse_door(path: str, mode: int) -> None:
    if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
        kind = "Unix socket" if stat.S_ISSOCK(mode) else "named pipe"
        raise PolicyError(
            f"mounts: {path!r} is a {kind}, through which the guest could reach the host even from a read-only "
            "mount. Mount a folder without it, or copy the files in with files.upload()."
        )


def _path(name: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or not _fits_the_system(path):
        raise PolicyError(f"Mount: {name} must be a path, not {value!r}.")
    return path


def _fits_the_system(path: str) -> bool:
    try:
        return b"\0" not in os.fsencode(path)
    except UnicodeEncodeError:
        return False
