"""The last steps of confinement, which the supervisor and every interpreter take alike."""

import os
import resource
import stat
from collections.abc import Sequence
from typing import Any

from stockade.backends.native.jail.rootfs import SCRATCH, is_within
from stockade.guest import linux_unsafe, rlimits

# In the order in which they are joined. The user namespace is last: joining it gives up our say over the rest.
NAMESPACES = {
    "pid": linux_unsafe.CLONE_NEWPID,
    "cgroup": linux_unsafe.CLONE_NEWCGROUP,
    "ipc": linux_unsafe.CLONE_NEWIPC,
    "uts": linux_unsafe.CLONE_NEWUTS,
    "net": linux_unsafe.CLONE_NEWNET,
    "mnt": linux_unsafe.CLONE_NEWNS,
    "user": linux_unsafe.CLONE_NEWUSER,
}

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_TRUNCATE, _RESOLVE_UNIX = 1 << 14, 1 << 16
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE

_VERSION = linux_unsafe.landlock_version()
# Version 1 forbids every rename between folders, which ordinary programs cannot live with.
HAS_LANDLOCK = _VERSION >= 2
_HANDLED = (1 << 14) - 1 | _TRUNCATE * (_VERSION >= 3) | _RESOLVE_UNIX * (_VERSION >= 9)


def join_cgroups(cgroups: Sequence[int]) -> None:
    for cgroup in cgroups:
        os.write(cgroup, b"0")


def landlock_rules(mounts: Sequence[Any]) -> int:
    """The mount layout once more, in case the layout or the kernel's mount code has a hole."""
    rules = {"/": _EXECUTE | _READ_FILE | _READ_DIR, "/dev": _WRITE_FILE | _TRUNCATE}
    for folder in SCRATCH:
        # A socket that appears in a mount after the start must stay out of reach, and rights are inherited.
        holds_a_mount = any(is_within(target, folder) for target, _, _ in mounts)
        rules[folder] = ~_RESOLVE_UNIX if holds_a_mount else ~0
    rules.update({target: ~_RESOLVE_UNIX for target, _, writable in mounts if writable})
    ruleset = linux_unsafe.landlock_ruleset(_HANDLED)
    for path, rights in rules.items():
        beneath = os.open(path, os.O_PATH)
        if not stat.S_ISDIR(os.fstat(beneath).st_mode):
            rights &= _FILE_RIGHTS
        linux_unsafe.landlock_allow(ruleset, beneath, rights & _HANDLED)
        os.close(beneath)
    return ruleset


def give_up_privileges(limits: dict[str, Any], filters: dict[str, bytes]) -> None:
    """Call inside the sandbox's own user namespace: only there is RLIMIT_NPROC counted per sandbox."""
    rlimits.lower(resource.RLIMIT_NPROC, limits["processes"])
    rlimits.lower(resource.RLIMIT_FSIZE, limits["max_file_size"])
    if limits["data"]:
        rlimits.lower(resource.RLIMIT_DATA, limits["data"])
        linux_unsafe.load_seccomp(filters["watched"])
    if limits["cores"]:
        os.sched_setaffinity(0, limits["cores"])
    linux_unsafe.empty_bounding_set()
    linux_unsafe.limit_capabilities()
    linux_unsafe.load_seccomp(filters["pinned" if limits["cores"] else "sandbox"])
    rlimits.lower(resource.RLIMIT_NOFILE, 8192)


def enforce_landlock(rulesets: Sequence[int]) -> None:
    for ruleset in rulesets:
        linux_unsafe.landlock_enforce(ruleset)
        os.close(ruleset)


def forbid_core_dumps() -> None:
    # With 1, unlike 0, the kernel also keeps a dump from the host's crash handler.
    rlimits.lower(resource.RLIMIT_CORE, 1)
