"""The system call policy in the two forms that a container needs, neither of which takes libseccomp on the host.

The engine's profile holds from the first instruction, but it is a single allowlist and cannot make an exception to an
allowed call. It has the names, the namespace flags of `clone` and the socket families. Podman takes a profile only as
a file on its own machine, and gVisor ignores it. So the guest, before it runs anyone else's code, also loads the whole
policy as a program that we assemble here.
"""

import functools
import json
import struct
from collections import defaultdict
from collections.abc import Sequence

from stockade.backends import syscalls
from stockade.backends.docker.syscall_numbers import numbers
from stockade.backends.syscalls import ENOSYS, EPERM, Condition

AUDIT_ARCHITECTURES = {"x86_64": 0xC000_003E, "aarch64": 0xC000_00B7}

_LOAD, _AND, _IF_EQUAL, _IF_GREATER, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x06
_ALLOW, _ERRNO, _KILL_PROCESS = 0x7FFF_0000, 0x0005_0000, 0x8000_0000
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_NEXT_RULE = -1
_IP_FAMILIES = (2, 10)  # Linux's AF_INET and AF_INET6

Instruction = tuple[int, int, int, int]  # operation, jump if true, jump if false, operand


@functools.cache
def profile() -> str:
    def allow_if(name: str, comparison: str, value: int) -> dict[str, object]:
        condition = {"index": 0, "op": f"SCMP_CMP_{comparison}", "value": value, "valueTwo": 0}
        return {"names": [name], "action": "SCMP_ACT_ALLOW", "args": [condition]}

    rules = [
        {"names": sorted(set(_allowed()) - {"clone", "socket"}), "action": "SCMP_ACT_ALLOW"},
        allow_if("clone", "MASKED_EQ", sum(syscalls.NAMESPACE_FLAGS)),
        *(allow_if("socket", "EQ", family) for family in syscalls.FAMILIES),
        # libc falls back from these only on ENOSYS, and an older engine cannot make that the default answer.
        {"names": ["clone3", "openat2", "fchmodat2"], "action": "SCMP_ACT_ERRNO", "errnoRet": ENOSYS},
    ]
    return json.dumps({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": EPERM, "syscalls": rules})


def programs(is_gvisor: bool = False, has_ip: bool = True) -> dict[str, bytes]:
    """One for each processor, since only the guest knows which it has."""
    return {machine: program(machine, is_gvisor, has_ip) for machine in AUDIT_ARCHITECTURES}


@functools.cache
def program(machine: str, is_gvisor: bool = False, has_ip: bool = True) -> bytes:
    """Classic BPF. A call that is not listed gets ENOSYS, as do all those of the x32 ABI, by their high numbers."""
    cases: defaultdict[str, list[Instruction]] = defaultdict(list)
    refusals = [*syscalls.refuse(syscalls.REFUSED), *syscalls.sandbox_rules(), *syscalls.refusals_by_argument()]
    if is_gvisor:
        refusals += syscalls.first_process_rules()
    if not has_ip:
        refusals += [(syscalls.EAFNOSUPPORT, "socket", [(0, "EQ", family)]) for family in _IP_FAMILIES]
    for answer, name, conditions in refusals:
        cases[name] += _rule(conditions, _ALLOW if answer is None else _ERRNO | answer)
    for name in _allowed():
        cases[name].append((_RETURN, 0, 0, _ALLOW))

    code = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 1, 0, AUDIT_ARCHITECTURES[machine]),
        (_RETURN, 0, 0, _KILL_PROCESS),
        (_LOAD, 0, 0, _NUMBER),
    ]
    for name, number in numbers(machine).items():
        case = cases[name]
        assert case[-1][0] == _RETURN
        code += [(_IF_EQUAL, 0, len(case), number), *case]
    code.append((_RETURN, 0, 0, _ERRNO | ENOSYS))
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in code)


def _allowed() -> list[str]:
    return " ".join(syscalls.ALLOWED.values()).split()


def _rule(conditions: Sequence[Condition], answer: int) -> list[Instruction]:
    code = [*(step for condition in conditions for step in _test(condition)), (_RETURN, 0, 0, answer)]

    def resolve(jump: int, place: int) -> int:
        return len(code) - place - 1 if jump == _NEXT_RULE else jump

    return [(op, resolve(yes, at), resolve(no, at), operand) for at, (op, yes, no, operand) in enumerate(code)]


def _test(condition: Condition) -> list[Instruction]:
    """Falls through if the condition holds. Arguments have 64 bits, and the policy's values fit in 32."""
    argument, comparison, value = condition[0], condition[1], condition[-1]
    low, high = ((_LOAD, 0, 0, _ARGUMENTS + 8 * argument + half) for half in (0, 4))
    return {
        "MASKED_EQ": [low, (_AND, 0, 0, condition[2]), (_IF_EQUAL, 0, _NEXT_RULE, value)],
        "EQ": [high, (_IF_EQUAL, 0, _NEXT_RULE, 0), low, (_IF_EQUAL, 0, _NEXT_RULE, value)],
        "NE": [high, (_IF_EQUAL, 0, 2, 0), low, (_IF_EQUAL, _NEXT_RULE, 0, value)],
        "GT": [high, (_IF_EQUAL, 0, 2, 0), low, (_IF_GREATER, 0, _NEXT_RULE, value)],
    }[comparison]
