"""Turns a fork of the zygote into one sandbox's supervisor."""

import contextlib
import os
import socket
from typing import Any, NoReturn

from stockade import wire
from stockade.backends.native.jail import lockdown, rootfs
from stockade.guest import GUEST_ID, descriptors, linux_unsafe, loopback
from stockade.guest.forking import write_file
from stockade.guest.interpreters import Forks
from stockade.guest.reactor import Reactor
from stockade.guest.supervisor import Supervisor

BUILT = b"+"
FAILED = b"-"

_OWN_NAMESPACES = sum(kind for name, kind in lockdown.NAMESPACES.items() if name not in ("pid", "user"))


def become_supervisor(
    request: dict[str, Any], given: list[int], registry: socket.socket, config: dict[str, Any]
) -> NoReturn:
    """`given` is the channel, then the cgroups, then one tree per mount."""
    channel, cgroups, trees = given[0], given[1 : 1 + request["cgroups"]], given[1 + request["cgroups"] :]
    try:
        lockdown.join_cgroups(cgroups)
        os.setsid()
        linux_unsafe.unshare(_OWN_NAMESPACES)
        loopback.bring_up()
        proc, scratch = _build_filesystem(request, trees, config["view"])
        oom_score = _enter_own_user_namespace(proc)
        namespaces = [os.open(f"self/ns/{name}", os.O_RDONLY, dir_fd=proc) for name in lockdown.NAMESPACES]
        rulesets = [lockdown.landlock_rules(request["mounts"])] if lockdown.HAS_LANDLOCK else []
        template = _register_with_template(registry, request, cgroups, rulesets)
        lockdown.give_up_privileges(request["limits"], config["filters"])
        lockdown.enforce_landlock(rulesets)
        _drop_standard_streams()
        _report_built(channel, [proc, scratch])
    except OSError as error:
        report_failure(channel, error)
        os._exit(1)
    Supervisor((channel, channel), Forks(Reactor(), template, namespaces), oom_score, request["settings"]).run()


def report_failure(channel: int, error: OSError) -> None:
    with contextlib.suppress(OSError):
        os.write(channel, FAILED + os.fsencode(str(error)))


def _build_filesystem(request: dict[str, Any], trees: list[int], view: rootfs.View) -> tuple[int, int]:
    """Returns /proc and the scratch space, opened before a mount could cover them."""
    mounts = request["mounts"]
    # The shared root is read-only, so a mount point outside the scratch space takes a root of our own.
    if outside := [(target, is_folder) for target, is_folder, _ in mounts if not rootfs.in_scratch(target)]:
        rootfs.enter_root(view, from_host=False, mount_points=outside)
    rootfs.mount_scratch(view, request["disk"], request["paths"], mounts)
    rootfs.mount_kernel_filesystems()
    opened = os.open("/proc", os.O_RDONLY), os.open("/tmp", os.O_RDONLY)
    for tree, (target, _, _) in zip(trees, mounts, strict=True):
        rootfs.attach_mount(tree, target)
    return opened


def _enter_own_user_namespace(proc: int) -> int:
    """Returns our oom_score_adj, which like the id maps can be opened only while we are dumpable."""
    uid, gid = os.getuid(), os.getgid()
    linux_unsafe.unshare(linux_unsafe.CLONE_NEWUSER)
    linux_unsafe.set_dumpable(True)
    write_file("self/setgroups", b"deny", proc)
    write_file("self/uid_map", b"%d %d 1" % (GUEST_ID, uid), proc)
    write_file("self/gid_map", b"%d %d 1" % (GUEST_ID, gid), proc)
    oom_score = os.open("self/oom_score_adj", os.O_RDWR, dir_fd=proc)
    linux_unsafe.set_dumpable(False)
    write_file("sys/user/max_user_namespaces", b"0", proc)
    write_file("sys/user/max_inotify_instances", b"8", proc)
    return oom_score


def _register_with_template(
    registry: socket.socket, request: dict[str, Any], cgroups: list[int], rulesets: list[int]
) -> socket.socket:
    """Hands over the limits while no agent code exists, so that nothing said later can loosen them."""
    ours, theirs = descriptors.message_pair()
    with registry, theirs:
        terms = wire.dumps({"limits": request["limits"], "cgroups": len(cgroups)})
        descriptors.send(registry, terms, [theirs.fileno(), *cgroups, *rulesets])
    descriptors.close_all(cgroups)
    return ours


def _drop_standard_streams() -> None:
    """They lead to the caller's log of the template, which all sandboxes would share."""
    os.dup2(0, 1)
    os.dup2(0, 2)


def _report_built(channel: int, for_watchdog: list[int]) -> None:
    handles = [linux_unsafe.pidfd_open(1), *for_watchdog]
    line = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fileno=channel)
    descriptors.send(line, BUILT, handles)
    line.detach()
    descriptors.close_all(handles)
