"""Confines the template, then forks one supervisor for each sandbox that the caller asks for."""

import contextlib
import gc
import marshal
import os
import resource
import select
import signal
import socket
from typing import Any

from stockade import wire
from stockade.backends.native.jail import construction, lockdown, rootfs
from stockade.guest import descriptors, linux_unsafe, tags
from stockade.guest.bundle import BOOTSTRAP
from stockade.guest.forking import fork, in_memory, write_file
from stockade.guest.linux_unsafe import CAP_NET_ADMIN, CAP_SYS_ADMIN, CAP_SYS_CHROOT

LONGEST_REQUEST = 60_000
_TEMPLATE_SCRATCH = 256 << 20, 65536


def serve(control: socket.socket, anchor: int, config: dict[str, Any]) -> None:
    try:
        _confine_self(config)
        _die_with(anchor)
        registry, template = _start_template(config)
        verdict = registry.recv(65536) or wire.dumps({"problem": "the template died as it loaded"})
    except OSError as error:
        descriptors.send(control, wire.dumps({"refused": error.errno, "problem": str(error)}))
        return
    descriptors.send(control, verdict)

    del config["template_bundle"]
    own_namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    poller = select.poll()
    poller.register(control, select.POLLIN)
    poller.register(template, select.POLLIN)
    gc.collect()
    gc.freeze()
    while template not in dict(poller.poll()):
        payload, given = descriptors.receive(control, LONGEST_REQUEST)
        if not payload:
            return
        _fork_supervisor(payload, given, registry, config)
        linux_unsafe.setns(own_namespace, linux_unsafe.CLONE_NEWPID)
        descriptors.close_all(given)


def _confine_self(config: dict[str, Any]) -> None:
    os.umask(0o022)
    linux_unsafe.unshare(
        linux_unsafe.CLONE_NEWNS | linux_unsafe.CLONE_NEWNET | linux_unsafe.CLONE_NEWIPC | linux_unsafe.CLONE_NEWUTS
    )
    socket.sethostname("stockade")
    rootfs.enter_root(config["view"], from_host=True)
    _share_inotify_with_the_host(config["inotify"])
    _set_template_pid_apart()
    if config["guest_id"] is not None:
        linux_unsafe.keep_capabilities_across_setuid()
        os.setgroups([])
        os.setresgid(*[config["guest_id"]] * 3)
        os.setresuid(*[config["guest_id"]] * 3)
    linux_unsafe.limit_capabilities(CAP_SYS_ADMIN, CAP_SYS_CHROOT, CAP_NET_ADMIN)
    linux_unsafe.set_dumpable(False)
    linux_unsafe.forbid_new_privileges()
    linux_unsafe.load_seccomp(config["filters"]["allowlist"])
    linux_unsafe.load_seccomp(config["filters"]["refusals"])
    lockdown.forbid_core_dumps()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    tags.set_tag(tags.UNTAGGED)
    # An oversized file is then an error that says so, not a death by signal.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
        signal.signal(number, signal.SIG_IGN if number == signal.SIGXFSZ else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _die_with(anchor: int) -> None:
    """Comes after the change of user, which clears the setting."""
    linux_unsafe.die_with_parent()
    poller = select.poll()
    poller.register(anchor, select.POLLIN)
    if poller.poll(0):
        os._exit(1)
    os.close(anchor)


def _share_inotify_with_the_host(limits: dict[str, int]) -> None:
    """Sandboxes draw on the caller's quota, and must not leave its own programs without."""
    for name, limit in limits.items():
        write_file(f"/proc/sys/user/{name}", b"%d" % (limit // 2))


def _set_template_pid_apart() -> None:
    """OpenSSL and others notice a fork by its new pid, yet both template and kernel would be pid 2."""
    with contextlib.suppress(OSError):
        write_file("/proc/sys/kernel/ns_last_pid", b"30000")


def _start_template(config: dict[str, Any]) -> tuple[socket.socket, int]:
    ours, theirs = descriptors.message_pair()

    def become_template() -> None:
        linux_unsafe.unshare(linux_unsafe.CLONE_NEWNS)
        rootfs.mount_scratch(config["view"], _TEMPLATE_SCRATCH)
        # It needs these two to place its forks. The filter leaves them no other use.
        linux_unsafe.limit_capabilities(CAP_SYS_ADMIN, CAP_SYS_CHROOT, across_exec=True)
        linux_unsafe.load_seccomp(config["filters"]["template"])
        settings = marshal.dumps({"preload": config["preload"], "filters": config["filters"]})
        given = [in_memory(config["template_bundle"]), theirs.fileno(), in_memory(settings)]
        for descriptor in given:
            os.set_inheritable(descriptor, True)
        bundle, *rest = map(str, given)
        module = "stockade.backends.native.jail.template"
        python = config["view"]["python"]
        os.execve(python, [python, "-c", BOOTSTRAP, bundle, module, *rest], config["env"])

    pid = fork(become_template, keep=[theirs.fileno()])
    theirs.close()
    return ours, linux_unsafe.pidfd_open(pid)


def _fork_supervisor(request: bytes, given: list[int], registry: socket.socket, config: dict[str, Any]) -> None:
    """The fork reads the request: each page that we write to between two forks is copied once more."""
    try:
        linux_unsafe.unshare(linux_unsafe.CLONE_NEWPID)
        fork(
            lambda: construction.become_supervisor(wire.loads(request), given, registry, config),
            [*given, registry.fileno()],
        )
    except OSError as error:
        construction.report_failure(given[0], error)
