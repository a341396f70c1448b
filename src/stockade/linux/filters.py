"""The system call policy in the forms that backends load: compiled programs, and a container engine's profile."""

import base64
import functools
import json
import os
import zlib

from stockade.errors import CannotIsolate
from stockade.linux import seccomp
from stockade.linux.compiled_filters import NUMBERS, PROGRAMS
from stockade.linux.seccomp import ENOSYS, EPERM, MACHINES


def program(name: str, machine: str | None = None) -> bytes:
    """One of `seccomp.programs`, for this host unless `machine` names another processor."""
    return zlib.decompress(base64.b64decode(PROGRAMS[machine or own_machine(), name]))


def for_containers(is_gvisor: bool = False, has_ip: bool = True) -> dict[str, bytes]:
    """One for each processor, since only the guest knows which it has."""
    return {machine: program(seccomp.container_name(is_gvisor, has_ip), machine) for machine in MACHINES}


def aimed_calls(machine: str) -> list[int]:
    """The numbers of the calls that act on another process by its id."""
    return [NUMBERS[machine][name] for name in (*seccomp.SIGNALLING.split(), "prlimit64")]


def brokered_calls() -> dict[str, int]:
    return NUMBERS[own_machine()]


def own_machine() -> str:
    if (machine := os.uname().machine) not in MACHINES:
        raise CannotIsolate(f"Stockade's system call filter is for {' and '.join(MACHINES)} only.")
    return machine


@functools.cache
def profile() -> str:
    """It holds from the first instruction, but it is a single allowlist and cannot make an exception to a call.

    Podman takes one only as a file on its own machine, and gVisor ignores it. So the guest also loads a program.
    """

    def allow_if(name: str, comparison: str, value: int) -> dict[str, object]:
        condition = {"index": 0, "op": f"SCMP_CMP_{comparison}", "value": value, "valueTwo": 0}
        return {"names": [name], "action": "SCMP_ACT_ALLOW", "args": [condition]}

    rules = [
        {
            "names": sorted(set(" ".join(seccomp.ALLOWED.values()).split()) - {"clone", "socket"}),
            "action": "SCMP_ACT_ALLOW",
        },
        allow_if("clone", "MASKED_EQ", sum(seccomp.NAMESPACE_FLAGS)),
        *(allow_if("socket", "EQ", family) for family in seccomp.FAMILIES),
        # libc falls back from these only on ENOSYS, and an older engine cannot make that the default answer.
        {"names": ["clone3", "openat2", "fchmodat2"], "action": "SCMP_ACT_ERRNO", "errnoRet": ENOSYS},
    ]
    return json.dumps({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": EPERM, "syscalls": rules})
