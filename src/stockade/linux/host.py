"""What namespaces need of the host, and what to do when something is missing."""

import contextlib
import errno
import itertools
import os
import pathlib
import re
import resource
import stat
from collections.abc import Iterator, Sequence

from stockade.errors import BackendUnavailable, CannotIsolate
from stockade.linux import apparmor
from stockade.linux.descriptors import read_file, write_file

_OLDEST_KERNEL = (5, 14)  # where RLIMIT_NPROC began to count per user namespace
# In a range that neither login accounts, subordinate ids nor systemd hand out.
_UNUSED_ID = 2_100_001_000
_UNUSED_SMALL_IDS = range(61184, 65520)  # where only 16 bits are mapped
_CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH = 1, 2
_PASSING_SHORTAGES = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def require_support() -> None:
    found = re.match(r"(\d+)\.(\d+)", os.uname().release)
    if found and (int(found[1]), int(found[2])) < _OLDEST_KERNEL:
        needed = ".".join(map(str, _OLDEST_KERNEL))
        raise CannotIsolate(f"The native backend needs Linux {needed} or later; this is {found[0]}.")


def guest_id() -> int | None:
    """The guest's uid and gid on the host where the caller is root; None where they are the caller's own."""
    if os.geteuid():
        return None
    users, groups = _mapped("uid_map"), _mapped("gid_map")
    for candidate in (_UNUSED_ID, 65533):
        if all(any(candidate in each for each in ranges) for ranges in (users, groups)):
            return candidate
    raise CannotIsolate(
        "Stockade runs as root in a user namespace that has no other user for the guest to be. "
        "Run it as a plain user, or map more ids (`unshare --map-auto`)."
    )


def guest_ids() -> Iterator[int] | None:
    """The same, where each guest gets its own. Two callers start far apart, and sharing one opens no wall."""
    if (shared := guest_id()) is None:
        return None
    ids = range(shared + 1, shared + (1 << 22)) if shared == _UNUSED_ID else _UNUSED_SMALL_IDS
    return (ids[each % len(ids)] for each in itertools.count(int.from_bytes(os.urandom(4))))


def to_reach(paths: Sequence[str]) -> list[int]:
    """The capabilities that a user other than root needs to read these paths."""
    steps = {step for path in paths for step in pathlib.Path(path).parents}
    if all(step.stat().st_mode & stat.S_IXOTH for step in steps) and all(
        os.stat(each).st_mode & stat.S_IROTH for each in paths if each.endswith("-packages")
    ):
        return []
    held = int(read_file("/proc/self/status").partition(b"CapEff:")[2].split()[0], 16)
    return [_CAP_DAC_READ_SEARCH if held >> _CAP_DAC_READ_SEARCH & 1 else _CAP_DAC_OVERRIDE]


def map_ids(anchor: int, as_root: bool) -> None:
    """Every id keeps its number. Root maps them all, to reach an interpreter that another user owns."""
    if not as_root:
        write_file(f"/proc/{anchor}/setgroups", b"deny")
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        ranges = _mapped(name) if as_root else [range(own, own + 1)]
        lines = (b"%d %d %d\n" % (each.start, each.start, len(each)) for each in ranges)
        write_file(f"/proc/{anchor}/{name}", b"".join(lines))


def inotify_limits() -> dict[str, int]:
    names = {"max_inotify_instances": "max_user_instances", "max_inotify_watches": "max_user_watches"}
    return {name: int(value) for name, file in names.items() if (value := _sysctl(f"fs/inotify/{file}"))}


def require_descriptors_for(sandboxes: int) -> None:
    """The fork server holds a few for each sandbox, and must keep room to serve those that are open."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 40 + 5 * sandboxes > hard > 0:
        raise BackendUnavailable(
            f"The hard limit of {hard} open files leaves no room for another sandbox. Close some, or raise "
            "the limit (`ulimit -Hn`, or LimitNOFILE in a systemd unit)."
        )


def refusal(number: int | None, problem: str) -> BackendUnavailable:
    kind = BackendUnavailable if number in _PASSING_SHORTAGES else CannotIsolate
    return kind(f"The native backend cannot isolate here ({problem}). {cure(number, problem)}")


def cure(number: int | None, problem: str = "") -> str:
    if number == errno.EPERM and "/proc'" in problem and (covered := _mounts_in_proc()):
        return (
            f"Parts of /proc are masked here, such as {covered[0]}, and Linux then refuses a new /proc. Give this "
            "container `--security-opt systempaths=unconfined` (Docker), `--security-opt unmask=ALL` (Podman) or "
            "`procMount: Unmasked` (Kubernetes). In a systemd unit, turn off ProtectKernelTunables and "
            "ProtectKernelLogs."
        )
    if apparmor.restricts_us():
        return "AppArmor restricts user namespaces. `stockade doctor --fix` shows a narrow exception, and installs it."
    if _sysctl("kernel/unprivileged_userns_clone") == "0":
        return "User namespaces are off for plain users: sudo sysctl kernel.unprivileged_userns_clone=1"
    if number == errno.ENOSPC or _sysctl("user/max_user_namespaces") == "0":
        return "User namespaces are off or used up: sudo sysctl user.max_user_namespaces=16384"
    if number in (errno.EPERM, errno.EACCES, errno.ENOSYS):
        return (
            "User namespaces, or mounts inside them, are refused, as in a default container. Run on the host, or "
            "give this container `--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
            "--security-opt systempaths=unconfined`; it needs no added capability."
        )
    return "`stockade doctor` shows what this host offers."


def _mounts_in_proc() -> list[str]:
    with open("/proc/self/mountinfo", errors="replace") as file:
        points = [line.split()[4] for line in file]
    return [point for point in points if point.startswith("/proc/") and "binfmt_misc" not in point]


def _mapped(name: str) -> list[range]:
    with open(f"/proc/self/{name}") as file:
        return [range(int(first), int(first) + int(count)) for first, _, count in map(str.split, file)]


def _sysctl(name: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/sys/{name}") as file:
        return file.read().strip()
    return ""
