"""A host folder or file that the guest may see, and the checks that it must pass."""

import os
import posixpath
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath, PurePosixPath

from stockade import home
from stockade.errors import InvalidArgument, PolicyError
from stockade.policy import values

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
_FOR_APPLICATIONS = "/usr/src/"  # where images put one. No program needs what is there
_KERNEL_FOLDERS = ("/proc", "/sys")


@dataclass(frozen=True, init=False)
class Mount:
    """Shows the host's `host` at `guest`. A relative `guest` starts at /workspace.

    The guest's writes reach the host only if it is `writable`. With `copy_on_write` they are kept for review.
    """

    host: str
    guest: str
    writable: bool
    copy_on_write: bool
    hide: tuple[str, ...]

    def __init__(
        self,
        host: str | os.PathLike[str],
        guest: str | os.PathLike[str],
        writable: bool = False,
        *,
        copy_on_write: bool = False,
        hide: Sequence[str] = (),
    ) -> None:
        host_path, guest_path = _path("host", host), _path("guest", guest)
        guest_path = posixpath.normpath("/" + posixpath.join("/workspace", guest_path).lstrip("/"))
        is_system = any(PurePosixPath(guest_path).is_relative_to(each) for each in _SYSTEM)
        if guest_path in _NOT_TO_COVER or (is_system and not guest_path.startswith(_FOR_APPLICATIONS)):
            raise PolicyError(f"Mount: guest {guest_path!r} is part of the system; use /workspace/... or /mnt/...")
        for name, value in (("writable", writable), ("copy_on_write", copy_on_write)):
            if not isinstance(value, bool):
                raise PolicyError(f"Mount: {name} must be true or false, not {value!r}.")
        try:
            object.__setattr__(self, "hide", values.globs(hide))
        except ValueError as error:
            raise PolicyError(f"Mount: hide: {error}.") from None
        if hide and writable and not copy_on_write:
            raise PolicyError("Mount: `hide` cannot hold in a writable mount. Use copy_on_write=True instead.")
        object.__setattr__(self, "host", os.path.realpath(os.path.expanduser(host_path)))
        object.__setattr__(self, "guest", guest_path)
        object.__setattr__(self, "writable", writable and not copy_on_write)
        object.__setattr__(self, "copy_on_write", copy_on_write)

    def to_dict(self) -> dict[str, object]:
        """Fit for JSON. `copy_on_write` and `hide` are left out where they are not set."""
        layered = {"copy_on_write": self.copy_on_write, "hide": list(self.hide)} if self.is_layered else {}
        return {"host": self.host, "guest": self.guest, "writable": self.writable, **layered}

    @property
    def is_layered(self) -> bool:
        return self.copy_on_write or bool(self.hide)


def parse_mount(text: str) -> Mount:
    """As the command line gives one."""
    paths, _, mode = text.rpartition(":")
    host, guest = split_paths(paths if mode in ("ro", "rw", "cow") else text)
    if not host or not guest or ":" in guest:
        raise InvalidArgument(f"--mount {text}: expected HOST:GUEST or HOST:GUEST:rw, such as ./data:/workspace/data.")
    return Mount(host, guest, writable=mode == "rw", copy_on_write=mode == "cow")


def split_paths(text: str) -> tuple[str, str]:
    drive, rest = os.path.splitdrive(text)
    host, _, guest = rest.partition(":")
    return drive + host, guest


def check_mounts(mounts: Sequence[Mount], hide: Sequence[str], project: str | None = None) -> None:
    """Looks at the host as it is now, so this belongs at the start of each sandbox."""
    if hide and not any(mount.is_layered for mount in mounts):
        raise PolicyError("hide: it holds for `project` and copy-on-write mounts. Give a plain Mount its own `hide`.")
    for mount in mounts:
        check_safe_to_mount(mount, "project" if mount.guest == project else "mounts")
        around = [each for each in mounts if each is not mount and mount.guest.startswith(f"{each.guest}/")]
        if outer := max(around, key=lambda each: each.guest, default=None):
            _check_nesting(mount, outer)


def _check_nesting(inner: Mount, outer: Mount) -> None:
    covered = outer.host + inner.guest.removeprefix(outer.guest)
    if inner.is_layered and outer.is_layered:
        raise PolicyError(
            f"mounts: {inner.guest} lies in {outer.guest}, and only one of two such may be copy-on-write."
        )
    # Linux drops a mount when the host renames a file over its place, as editors do. Losing a right is harmless.
    only_adds_a_right = inner.host == covered and inner.writable >= outer.writable
    if not outer.is_layered and os.path.isfile(covered) and not only_adds_a_right:
        raise PolicyError(
            f"mounts: {inner.guest} covers the file {covered}, which would show again once the host replaces it. "
            f"Mount the folder with hide=[{inner.guest.removeprefix(outer.guest)!r}], or with copy_on_write=True."
        )


def check_safe_to_mount(mount: Mount, key: str = "mounts") -> None:
    host = PurePath(mount.host)
    try:
        mode = os.stat(host).st_mode
    except OSError as error:
        raise PolicyError(f"{key}: cannot use {host}: {error.strerror}.") from error
    if os.path.realpath(host) != mount.host:
        raise PolicyError(f"{key}: {host} has become a link since the policy was made.")
    for own in (home.state_folder(), home.cache_folder()):
        is_for_guests = str(host.parent.parent) in (home.homes_folder(), home.volumes_folder())
        if (host.is_relative_to(own) and not is_for_guests) or PurePath(own).is_relative_to(host):
            raise PolicyError(f"{key}: {host} overlaps Stockade's own folder {own}. Name a narrower folder.")
    if any(host.is_relative_to(each) or PurePath(each).is_relative_to(host) for each in _KERNEL_FOLDERS):
        raise PolicyError(f"{key}: {host} would show the host's processes and kernel settings.")
    if mount.is_layered:  # its sockets and pipes lead nowhere
        if not stat.S_ISDIR(mode):
            raise PolicyError(f"{key}: {host} is not a folder, which `project`, copy_on_write and `hide` need.")
    elif stat.S_ISDIR(mode):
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
