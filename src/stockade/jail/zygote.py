"""The zygote: it confines itself and starts the fork server, and then each fork of it builds one sandbox."""

import contextlib
import gc
import marshal
import os
import resource
import select
import signal
import socket
from collections.abc import Mapping
from typing import NoReturn

from stockade.guest import children
from stockade.guest.footprint import IDLE_SECONDS, Footprint
from stockade.guest.interpreters import Forks, ServedForks
from stockade.guest.supervisor import Supervisor
from stockade.jail import lockdown, rootfs, warmup
from stockade.jail.orders import (
    BUILT,
    FAILED,
    LONGEST_ORDER,
    ForkServerOrder,
    Handles,
    JailOrder,
    Refused,
    Registration,
    SandboxOrder,
    Scratch,
    View,
)
from stockade.linux import descriptors, landlock, processes, syscalls_unsafe
from stockade.linux.descriptors import in_memory, write_file
from stockade.linux.processes import fork
from stockade.linux.reactor import Reactor
from stockade.linux.syscalls_unsafe import CAP_NET_ADMIN, CAP_SYS_ADMIN, CAP_SYS_CHROOT
from stockade.protocol import bundle, wire
from stockade.protocol.messages import Loaded, NotLoaded
from stockade.protocol.wire import GUEST_ID, Descriptor

_FORK_SERVER_SCRATCH = Scratch(256 << 20, 65536)
_OWN_NAMESPACES = sum(kind for name, kind in lockdown.NAMESPACES.items() if name not in ("pid", "user"))
_ORDERS = wire.Reader[SandboxOrder](SandboxOrder)


def serve(control: socket.socket, anchor: int, jail: JailOrder) -> None:
    try:
        _confine_self(jail)
        processes.die_with_process(anchor)  # after the change of user, which clears the setting
        registry, fork_server, verdict = None, None, wire.encode(Loaded())
        if jail.loads.use != "commands":
            registry, fork_server = _start_fork_server(jail)
            if jail.loads.use == "cells":  # while the fork server loads
                warmup.warm_up(_ORDERS, keep=[control.fileno(), registry.fileno(), fork_server])
            verdict = registry.recv(65536) or wire.encode(NotLoaded("the fork server died as it loaded"))
    except OSError as error:
        descriptors.send_message(control, Refused(error.errno, str(error)))
        return
    descriptors.send(control, verdict)

    own_namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
    poller = select.poll()
    poller.register(control, select.POLLIN)
    if fork_server is not None:
        poller.register(fork_server, select.POLLIN)
    gc.collect()
    gc.freeze()
    has_libraries = jail.loads.use == "cells" and (jail.loads.preload or jail.loads.learned)
    footprint = Footprint(warmup.relay_a_cell) if has_libraries else None  # as the fork server has one
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while fork_server not in dict(poller.poll()):
        payload, given = descriptors.receive(control, LONGEST_ORDER)
        if not payload:
            return
        _fork_supervisor(payload, given, registry, jail, footprint)
        syscalls_unsafe.setns(own_namespace, syscalls_unsafe.CLONE_NEWPID)
        descriptors.close_all(given)


def _confine_self(jail: JailOrder) -> None:
    os.umask(0o022)
    # First, since each library on LD_LIBRARY_PATH takes a descriptor while the root is built.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    syscalls_unsafe.unshare(
        syscalls_unsafe.CLONE_NEWNS
        | syscalls_unsafe.CLONE_NEWNET
        | syscalls_unsafe.CLONE_NEWIPC
        | syscalls_unsafe.CLONE_NEWUTS
    )
    socket.sethostname("stockade")
    rootfs.enter_root(jail.view, from_host=True)
    _share_inotify_with_the_host(jail.inotify_limits)
    _set_fork_server_pid_apart()
    if jail.guest_id is not None:
        syscalls_unsafe.keep_capabilities_across_setuid()
        os.setgroups([])
        os.setresgid(*[jail.guest_id] * 3)
        os.setresuid(*[jail.guest_id] * 3)
    syscalls_unsafe.limit_capabilities(CAP_SYS_ADMIN, CAP_SYS_CHROOT, CAP_NET_ADMIN)
    syscalls_unsafe.set_dumpable(False)
    syscalls_unsafe.forbid_new_privileges()
    syscalls_unsafe.load_seccomp(jail.filters.allowlist)
    syscalls_unsafe.load_seccomp(jail.filters.refusals)
    lockdown.forbid_core_dumps()
    children.set_tag(children.UNTAGGED)
    # An oversized file is then an error that says so, not a death by signal.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
        signal.signal(number, signal.SIG_IGN if number == signal.SIGXFSZ else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _share_inotify_with_the_host(limits: Mapping[str, int]) -> None:
    """Sandboxes count against the caller's inotify limits, so they get half of each."""
    for name, limit in limits.items():
        write_file(f"/proc/sys/user/{name}", b"%d" % (limit // 2))


def _set_fork_server_pid_apart() -> None:
    """OpenSSL and others notice a fork by its new pid, yet both fork server and kernel would be pid 2."""
    with contextlib.suppress(OSError):
        write_file("/proc/sys/kernel/ns_last_pid", b"30000")


def _start_fork_server(jail: JailOrder) -> tuple[socket.socket, int]:
    ours, theirs = descriptors.message_pair()

    def become_fork_server() -> None:
        syscalls_unsafe.unshare(syscalls_unsafe.CLONE_NEWNS)
        os.close(rootfs.open_scratch(_FORK_SERVER_SCRATCH, jail.view))
        # It needs these two to place its forks. The filter leaves them no other use.
        syscalls_unsafe.limit_capabilities(CAP_SYS_ADMIN, CAP_SYS_CHROOT, across_exec=True)
        syscalls_unsafe.load_seccomp(jail.filters.fork_server)
        order = marshal.dumps(wire.to_plain(ForkServerOrder(jail.loads, jail.filters)))
        given = [in_memory(bundle.pack(bundle.JAIL)), theirs.fileno(), in_memory(order)]
        for descriptor in given:
            os.set_inheritable(descriptor, True)
        code, *rest = map(str, given)
        module = "stockade.jail.shared_fork_server"
        python = jail.view.python
        # Python reads it only as it starts, so every fork would keep the fork server's count.
        env = {name: value for name, value in jail.env.items() if name != "PYTHON_CPU_COUNT"}
        os.execve(python, [python, "-c", bundle.BOOTSTRAP, code, module, *rest], env)

    pid = fork(become_fork_server, keep=[theirs.fileno()])
    theirs.close()
    return ours, syscalls_unsafe.pidfd_open(pid)


def _fork_supervisor(
    order: bytes, given: list[int], registry: socket.socket | None, jail: JailOrder, footprint: Footprint | None
) -> None:
    """The fork decodes the order: each page that we write to between two forks is copied once more."""
    try:
        syscalls_unsafe.unshare(syscalls_unsafe.CLONE_NEWPID)
        kept = [*given, registry.fileno()] if registry else given
        fork(lambda: _become_supervisor(_ORDERS.decode(order, given), registry, jail, footprint), kept)
    except OSError as error:
        _report_failure(given[0], error)


def _become_supervisor(
    order: SandboxOrder, registry: socket.socket | None, jail: JailOrder, footprint: Footprint | None
) -> NoReturn:
    try:
        descriptors.join_cgroups(order.cgroups)
        os.setsid()
        syscalls_unsafe.unshare(_OWN_NAMESPACES)
        syscalls_unsafe.bring_up_loopback()
        proc, scratch = _build_filesystem(order, jail.view)
        _open_low_ports(proc)
        _draw_first_pid(proc)
        oom_score = _enter_own_user_namespace(proc)
        namespaces = [os.open(f"self/ns/{name}", os.O_RDONLY, dir_fd=proc) for name in lockdown.NAMESPACES]
        rulesets = [Descriptor(lockdown.landlock_rules(order.mounts))] if landlock.IS_USABLE else []
        fork_server = registry and _register_with_fork_server(registry, order, rulesets)
        descriptors.close_all(order.cgroups)
        lockdown.give_up_privileges(order.limits, jail.filters)
        lockdown.enforce_landlock(rulesets)
        _drop_standard_streams()
        _report_built(order.channel, Handles(syscalls_unsafe.pidfd_open(1), proc, scratch))
    except OSError as error:
        _report_failure(order.channel, error)
        os._exit(1)
    forks = ServedForks(Reactor(), fork_server, namespaces) if fork_server else Forks(Reactor())
    if footprint:
        forks.reactor.after(IDLE_SECONDS, lambda: footprint.fault_in_until_readable(order.channel, wait=0))
    Supervisor((order.channel, order.channel), forks, oom_score, order.settings, order.handover).run(
        with_kernel=bool(fork_server)
    )


def _report_failure(channel: int, error: OSError) -> None:
    with contextlib.suppress(OSError):
        os.write(channel, FAILED + os.fsencode(str(error)))


def _build_filesystem(order: SandboxOrder, view: View) -> tuple[int, int]:
    """Returns /proc and the scratch space, opened before a mount could cover them."""
    # The shared root is read-only, so a mount point outside the scratch space takes a root of our own.
    if outside := [mount for mount in order.mounts if not rootfs.in_scratch(mount.path)]:
        rootfs.enter_root(view, from_host=False, mount_points=outside)
    rootfs.mount_kernel_filesystems(rootfs.open_scratch(order.scratch, view, order.mounts))
    rootfs.mount_sys(order.size)
    opened = os.open("/proc", os.O_RDONLY), os.open("/tmp", os.O_RDONLY)
    for mount in order.mounts:
        if mount.tree is not None:
            rootfs.attach_mount(mount.tree, mount.path)
    return opened


def _open_low_ports(proc: int) -> None:
    """In the sandbox's own network namespace, where the supervisor answers DNS and stands in for allowed hosts."""
    with contextlib.suppress(OSError):
        write_file("sys/net/ipv4/ip_unprivileged_port_start", b"0", proc)


def _draw_first_pid(proc: int) -> None:
    """A restored kernel must have a pid that it never had, and would otherwise have to be started a second time."""
    with contextlib.suppress(OSError):
        write_file("sys/kernel/ns_last_pid", b"%d" % (300 + int.from_bytes(os.urandom(2)) % 16384), proc)


def _enter_own_user_namespace(proc: int) -> int:
    """Returns our oom_score_adj, which like the id maps can be opened only while we are dumpable."""
    uid, gid = os.getuid(), os.getgid()
    syscalls_unsafe.unshare(syscalls_unsafe.CLONE_NEWUSER)
    syscalls_unsafe.set_dumpable(True)
    write_file("self/setgroups", b"deny", proc)
    write_file("self/uid_map", b"%d %d 1" % (GUEST_ID, uid), proc)
    write_file("self/gid_map", b"%d %d 1" % (GUEST_ID, gid), proc)
    oom_score = os.open("self/oom_score_adj", os.O_RDWR, dir_fd=proc)
    syscalls_unsafe.set_dumpable(False)
    write_file("sys/user/max_user_namespaces", b"0", proc)
    write_file("sys/user/max_inotify_instances", b"8", proc)
    return oom_score


def _register_with_fork_server(
    registry: socket.socket, order: SandboxOrder, rulesets: list[Descriptor]
) -> socket.socket:
    """Hands over the limits while no agent code exists, so that nothing said later can loosen them."""
    ours, theirs = descriptors.message_pair()
    with registry, theirs:
        line = Descriptor(theirs.fileno())
        descriptors.send_message(registry, Registration(line, order.cgroups, rulesets, order.limits))
    return ours


def _drop_standard_streams() -> None:
    """They lead to the caller's log of the jail, which all sandboxes would share."""
    os.dup2(0, 1)
    os.dup2(0, 2)


def _report_built(channel: int, handles: Handles) -> None:
    line = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fileno=channel)
    descriptors.send(line, BUILT, handles)
    line.detach()
    descriptors.close_all(handles)
