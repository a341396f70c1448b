"""The fork server that native sandboxes share. Each fork of it joins one sandbox's walls."""

import marshal
import os
import socket
import sys
from collections.abc import Sequence
from typing import NoReturn

from stockade.jail import lockdown
from stockade.jail.fork_server import ForkServer, Tenant
from stockade.jail.orders import Filters, ForkServerOrder, Registration
from stockade.linux import descriptors, syscalls_unsafe
from stockade.linux.descriptors import read_whole
from stockade.protocol import wire

_REGISTRATIONS = wire.Reader[Registration](Registration)


def main() -> NoReturn:
    registry = socket.socket(fileno=int(sys.argv[3]))
    registry.set_inheritable(False)
    order = wire.from_plain(ForkServerOrder, marshal.loads(read_whole(int(sys.argv[4]))))
    if sys.version_info >= (3, 13):
        os.process_cpu_count = os.cpu_count  # which reads the sandbox's /sys; affinity does not show a quota
    server = ForkServer.load(order.loads, registry, shared=True)

    def register() -> None:
        try:
            registration = descriptors.receive_message(registry, _REGISTRATIONS)
        except OSError:  # out of descriptors: that sandbox fails to start, and the others live
            return
        if registration is None:
            os._exit(0)
        server.add(_WalledTenant(registration, order.filters))

    server.reactor.on_readable(registry.fileno(), register)
    server.run()


class _WalledTenant(Tenant):
    """A supervisor with walls of its own, which it registered before it ran any of the agent's code."""

    namespaces = len(lockdown.NAMESPACES)

    def __init__(self, registration: Registration, filters: Filters) -> None:
        line, self._cgroups, self._rulesets, self._limits = registration
        self._filters = filters
        held = [*self._cgroups, *self._rulesets]
        super().__init__(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fileno=line), held)

    def before_fork(self, namespaces: Sequence[int]) -> None:
        # Our forks are counted against the sandbox only once they have joined it.
        if self.running + 1 >= self._limits.processes:
            raise BlockingIOError
        syscalls_unsafe.setns(namespaces[0], syscalls_unsafe.CLONE_NEWPID)

    def confine(self, namespaces: Sequence[int]) -> None:
        descriptors.join_cgroups(self._cgroups)
        descriptors.close_all(self._cgroups)
        for namespace, kind in zip(namespaces, lockdown.NAMESPACES.values(), strict=True):
            if kind != syscalls_unsafe.CLONE_NEWPID:  # joined before the fork
                syscalls_unsafe.setns(namespace, kind)
        lockdown.give_up_privileges(self._limits, self._filters)

    def seal(self) -> None:
        lockdown.enforce_landlock(self._rulesets)
