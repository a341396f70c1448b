"""The last steps of confinement, which the supervisor and every interpreter take alike."""

import os
import resource
from collections.abc import Sequence

from stockade.jail.orders import Filters, Limits, MountPoint
from stockade.jail.rootfs import SCRATCH, is_within
from stockade.linux import boot_id, landlock, processes, syscalls_unsafe

# In the order in which they are joined. The user namespace is last: after it we lack the capability to join the rest.
NAMESPACES = {
    "pid": syscalls_unsafe.CLONE_NEWPID,
    "cgroup": syscalls_unsafe.CLONE_NEWCGROUP,
    "ipc": syscalls_unsafe.CLONE_NEWIPC,
    "uts": syscalls_unsafe.CLONE_NEWUTS,
    "net": syscalls_unsafe.CLONE_NEWNET,
    "mnt": syscalls_unsafe.CLONE_NEWNS,
    "user": syscalls_unsafe.CLONE_NEWUSER,
}


def landlock_rules(mounts: Sequence[MountPoint]) -> int:
    """The mount layout once more, in case the layout or the kernel's mount code has a hole."""
    rules = {"/": landlock.READ, "/dev": landlock.OVERWRITE, boot_id.PATH: landlock.OVERWRITE}
    for folder in (*SCRATCH, *(mount.path for mount in mounts if mount.writable)):
        # A socket that appears in a mount after the start must stay out of reach, and rights are inherited.
        holds_a_mount = any(mount.is_shared and is_within(mount.path, folder) for mount in mounts)
        rules[folder] = landlock.ALL_BUT_SOCKETS if holds_a_mount else landlock.ALL
    return landlock.ruleset(rules)


def give_up_privileges(limits: Limits, filters: Filters) -> None:
    """Call inside the sandbox's own user namespace: only there is RLIMIT_NPROC counted per sandbox."""
    processes.lower_limit(resource.RLIMIT_NPROC, limits.processes)
    processes.lower_limit(resource.RLIMIT_FSIZE, limits.max_file_size)
    if limits.data:
        processes.lower_limit(resource.RLIMIT_DATA, limits.data)
        syscalls_unsafe.load_seccomp(filters.watched)
    if limits.is_on_disk:
        syscalls_unsafe.load_seccomp(filters.on_disk)
    if limits.cores:
        os.sched_setaffinity(0, limits.cores)
    syscalls_unsafe.empty_bounding_set()
    syscalls_unsafe.limit_capabilities()
    syscalls_unsafe.load_seccomp(filters.pinned if limits.cores else filters.sandbox)
    processes.lower_limit(resource.RLIMIT_NOFILE, 8192)


def enforce_landlock(rulesets: Sequence[int]) -> None:
    for ruleset in rulesets:
        syscalls_unsafe.landlock_enforce(ruleset)
        os.close(ruleset)


def forbid_core_dumps() -> None:
    # With 1, unlike 0, the kernel also keeps a dump from the host's crash handler.
    processes.lower_limit(resource.RLIMIT_CORE, 1)
