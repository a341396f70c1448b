"""The template that native sandboxes share. Each fork of it joins one sandbox's walls."""

import marshal
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from stockade import wire
from stockade.backends.native.jail import lockdown
from stockade.guest import descriptors, linux_unsafe
from stockade.guest.forker import Forker, Tenant
from stockade.guest.forking import read_whole


def main() -> NoReturn:
    registry = socket.socket(fileno=int(sys.argv[3]))
    registry.set_inheritable(False)
    settings = marshal.loads(read_whole(int(sys.argv[4])))
    forker = Forker.load(settings["preload"], registry, shared=True)

    def register() -> None:
        try:
            payload, given = descriptors.receive(registry)
        except OSError:  # out of descriptors: that sandbox fails to start, and the others live
            return
        if not payload:
            os._exit(0)
        forker.add(_Sandbox(wire.loads(payload), given, settings["filters"]))

    forker.reactor.on_readable(registry.fileno(), register)
    forker.run()


class _Sandbox(Tenant):
    """What a supervisor registered before it ran any of the agent's code."""

    namespaces = len(lockdown.NAMESPACES)

    def __init__(self, terms: dict[str, Any], given: list[int], filters: dict[str, bytes]) -> None:
        super().__init__(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fileno=given[0]), held=given[1:])
        self._limits = terms["limits"]
        self._filters = filters
        self._cgroups = given[1 : 1 + terms["cgroups"]]
        self._rulesets = given[1 + terms["cgroups"] :]

    def before_fork(self, namespaces: Sequence[int]) -> None:
        # Our forks are counted against the sandbox only once they have joined it.
        if self.running + 1 >= self._limits["processes"]:
            raise BlockingIOError
        linux_unsafe.setns(namespaces[0], linux_unsafe.CLONE_NEWPID)

    def confine(self, namespaces: Sequence[int]) -> None:
        lockdown.join_cgroups(self._cgroups)
        descriptors.close_all(self._cgroups)
        for namespace, kind in list(zip(namespaces, lockdown.NAMESPACES.values(), strict=True))[1:]:
            linux_unsafe.setns(namespace, kind)
        lockdown.give_up_privileges(self._limits, self._filters)

    def seal(self) -> None:
        lockdown.enforce_landlock(self._rulesets)
