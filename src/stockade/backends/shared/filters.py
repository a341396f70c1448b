"""The system call policy in the two forms that a container needs, neither of which takes libseccomp on the host.

The engine's profile holds from the first instruction, but it is a single allowlist and cannot make an exception to an
allowed call. It has the names, the namespace flags of `clone` and the socket families. Podman takes a profile only as
a file on its own machine, and gVisor ignores it. So the guest, before it runs anyone else's code, also loads the whole
policy as a program. libseccomp generates those programs ahead of time, into filters.json: see `make filters`.
"""

import base64
import functools
import hashlib
import itertools
import json
import struct
import zlib
from pathlib import Path
from typing import TypedDict

from stockade.linux import seccomp
from stockade.linux.seccomp import ENOSYS, EPERM, MACHINES

_FILE = Path(__file__).with_name("filters.json")
_VARIANTS = tuple(itertools.product((False, True), repeat=2))  # is_gvisor and has_ip
_INSTRUCTION = struct.Struct("<HBBI")
_JUMP, _RETURN_ALLOW = 0x05, (0x06, 0, 0, 0x7FFF_0000)


class _Generated(TypedDict):
    rules_digest: str
    programs: dict[str, str]  # compressed and in base64, by machine and variant
    numbers: dict[str, dict[str, int]]  # by machine


@functools.cache
def profile() -> str:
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


def programs(is_gvisor: bool = False, has_ip: bool = True) -> dict[str, bytes]:
    """One for each processor, since only the guest knows which it has."""
    stored = {machine: _load()["programs"][_key(machine, is_gvisor, has_ip)] for machine in MACHINES}
    return {machine: zlib.decompress(base64.b64decode(text)) for machine, text in stored.items()}


def numbers(machine: str) -> dict[str, int]:
    """The numbers of the calls that act on another process by its id."""
    return _load()["numbers"][machine]


def generate() -> None:
    """Rewrites filters.json. Only this needs Linux and libseccomp."""
    generated = _Generated(rules_digest=_rules_digest(), programs={}, numbers={})
    for machine in MACHINES:
        for variant in _VARIANTS:
            parts = [seccomp.compile_for(machine, *each) for each in seccomp.container_filters(*variant)]
            program = zlib.compress(functools.reduce(_chain, parts))
            generated["programs"][_key(machine, *variant)] = base64.b64encode(program).decode()
        found = {name: seccomp.number_of(name, machine) for name in [*seccomp.SIGNALLING.split(), "prlimit64"]}
        generated["numbers"][machine] = {name: number for name, number in found.items() if number is not None}
    _FILE.write_text(json.dumps(generated, indent=2) + "\n")


def _chain(first: bytes, second: bytes) -> bytes:
    """Where `first` would allow a call, it goes on to `second`.

    Within one filter, libseccomp drops the conditional refusals of a call that is also allowed outright.
    """
    code = list(_INSTRUCTION.iter_unpack(first))
    code = [(_JUMP, 0, 0, len(code) - at - 1) if each == _RETURN_ALLOW else each for at, each in enumerate(code)]
    return b"".join(_INSTRUCTION.pack(*each) for each in code) + second


def _rules_digest() -> str:
    """Of the rules, since each release of libseccomp may lay the programs out differently."""
    rules = [seccomp.container_filters(*variant) for variant in _VARIANTS]
    return hashlib.sha256(json.dumps([MACHINES, rules]).encode()).hexdigest()


def _key(machine: str, is_gvisor: bool, has_ip: bool) -> str:
    return f"{machine}, {'gVisor' if is_gvisor else 'Linux'}, {'with' if has_ip else 'without'} IP"


@functools.cache
def _load() -> _Generated:
    generated: _Generated = json.loads(_FILE.read_bytes())
    return generated
