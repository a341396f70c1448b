"""Finds a guest's processes, whether they run on the host's kernel or on one of the sandbox's own."""

import contextlib

from support.host import descendants, gvisor_of, pids_running


def shares_the_host(box):
    """With no namespaces, the guest has the host's pids and sees that its paths exist."""
    return box.info().backend == "landlock"


def placed(box, path):
    """Where the guest's programs find one of its own paths."""
    return box.info().workspace.removesuffix("/workspace") + str(path)


def scratch_of(box):
    return [placed(box, folder) for folder in ("/workspace", "/tmp", "/home/user", "/dev/shm")]


def capabilities_admitted_by(box):
    """CAP_DAC_READ_SEARCH, where root's Python lies in a closed folder."""
    return 1 << 2 if any("keeps the capability" in each for each in box.info().weaknesses) else 0


def pids_in(box, command):
    """The processes of an open sandbox that run `command`. File calls still answer at the `processes` limit."""
    if on_host := pids_running(command):
        return on_host
    wanted, found = "\0".join([*command, ""]).encode(), set()
    for pid in (int(each.name) for each in box.files.list("/proc") if each.name.isdigit()):
        with contextlib.suppress(OSError):
            if box.files.read(f"/proc/{pid}/cmdline") == wanted:
                found.add(pid)
    return found


def kill_unheard(box, *pids):
    """Stops them now and kills them soon, so that the next request is sent to processes that will never read it."""
    killer = box.commands.start(
        f"set -e -- {' '.join(map(str, pids))}; kill -STOP $@; "
        "for pid; do until grep -q '(stopped)' /proc/$pid/status; do sleep 0.01; done; done; "
        "echo stopped; sleep 0.5; kill -KILL $@"
    )
    assert killer.read(100) == "stopped\n"


def carriers_of(box, command):
    """The host's processes that run `command`: its own, or else those of the sandbox's kernel."""
    instance = box._core._guest.instance
    host_pid = instance.host_pid or gvisor_of(getattr(instance, "container_id", ""))
    if host_pid is None:
        return pids_running(command)
    return {host_pid, *descendants(host_pid)} if pids_in(box, command) else set()


# Code for a guest. gVisor's statvfs never says that a mount is read-only, so its table of mounts is asked too.
IS_READ_ONLY = """
import os
def is_read_only(path):
    mounts = {point: options for _, point, _, options, *_ in map(str.split, open("/proc/self/mounts"))}
    nearest = max((point for point in mounts if os.path.commonpath([point, os.path.realpath(path)]) == point), key=len)
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY) or "ro" in mounts[nearest].split(",")
"""
