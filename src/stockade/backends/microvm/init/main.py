"""The VM's first process. When it ends, for any reason, the kernel stops and the monitor exits.

It builds the walls that every policy shares, starts the guest, and waits; a snapshot is taken there. On the
control line the host then sends the rest of the policy and, last, the time and fresh entropy.
"""

import os
import resource
import select
import socket
from collections.abc import Callable
from typing import Any, NoReturn

from stockade.backends.microvm.init import filesystems, renewal
from stockade.backends.microvm.init.cgroup import Cgroup
from stockade.backends.microvm.init.connect import CONTROL
from stockade.jail import standalone
from stockade.jail.orders import Standalone
from stockade.linux import syscalls_unsafe
from stockade.linux.descriptors import write_file
from stockade.linux.processes import fork
from stockade.protocol import wire

Message = dict[str, Any]

_KERNEL_SETTINGS = {
    "kernel/modules_disabled": b"1",
    "kernel/dmesg_restrict": b"1",
    "kernel/kptr_restrict": b"2",
    "user/max_user_namespaces": b"0",
    "vm/overcommit_memory": b"1",  # the cgroup decides, as on other backends, and not the size of the VM
}


def main(settings: Message) -> NoReturn:
    user = settings["user"]
    filesystems.mount_proc()
    _set_up_kernel()
    cgroup = Cgroup(filesystems.open_cgroups(), settings["memory"])
    filesystems.mount_devices()
    filesystems.mount_scratch(user)

    syscalls_unsafe.unshare(syscalls_unsafe.CLONE_NEWPID)
    guest = os.pidfd_open(fork(lambda: _become_guest(settings, cgroup), keep=[cgroup.folder]))
    os.close(0)
    os.close(1)

    for step in (lambda order: _apply_policy(order, cgroup, user), _renew):
        if guest in select.select([guest, CONTROL], [], [])[0]:
            break
        _obey(step)
    # The host has nothing more to say, so a readable control line means that it is gone.
    select.select([guest, CONTROL], [], [])
    os.write(CONTROL, wire.dumps({"memory_kill": cgroup.has_killed()}) + b"\n")
    os._exit(0)


def _set_up_kernel() -> None:
    for name, value in _KERNEL_SETTINGS.items():
        if os.path.exists(f"/proc/sys/{name}"):  # a kernel built without the feature has no switch for it
            write_file(f"/proc/sys/{name}", value)
    socket.sethostname("stockade")
    syscalls_unsafe.bring_up_loopback()


def _become_guest(settings: Message, cgroup: Cgroup) -> NoReturn:
    user = settings["user"]
    order = wire.from_plain(Standalone, settings["order"])
    cgroup.join()
    os.close(cgroup.folder)
    filesystems.mount_proc()
    # The kernel's defaults are below what a policy may ask for, and only root can raise them.
    resource.setrlimit(resource.RLIMIT_NOFILE, (order.rlimits["RLIMIT_NOFILE"],) * 2)
    resource.setrlimit(resource.RLIMIT_NPROC, (order.rlimits["RLIMIT_NPROC"],) * 2)
    os.setsid()
    syscalls_unsafe.empty_bounding_set()
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)
    syscalls_unsafe.limit_capabilities()
    syscalls_unsafe.set_dumpable(True)  # as after an exec
    standalone.run(order)


def _obey(step: Callable[[Message], None]) -> None:
    line = b""
    while not line.endswith(b"\n"):
        line += os.read(CONTROL, 65536) or os._exit(0)
    try:
        step(wire.loads(line))
    except OSError as error:
        os.write(CONTROL, wire.dumps({"problem": str(error)}) + b"\n")
        os._exit(1)
    os.write(CONTROL, wire.dumps({"done": True}) + b"\n")


def _apply_policy(order: Message, cgroup: Cgroup, user: int) -> None:
    if order["paths"] is not None:
        filesystems.restrict_workspace(order["paths"], user)
    filesystems.resize_scratch(*order["disk"])
    cgroup.limit(order["cpus"], order["processes"], order["max_file_size"])


def _renew(order: Message) -> None:
    renewal.renew(bytes.fromhex(order["entropy"]), order["now"])
