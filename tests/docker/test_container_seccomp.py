"""Our assembler against libseccomp: both programs are run on the same calls, here in Python."""

import itertools
import json
import os
import struct

import pytest
from engine_stand_ins import record_of
from support import backends

from stockade import Sandbox
from stockade.backends.shared import engine, filters
from stockade.linux import seccomp
from stockade.linux import seccomp as native

ALLOW, ENOSYS = 0x7FFF_0000, 0x5_0026
MACHINE = os.uname().machine


def answer(program, number, arguments=(), architecture=filters.AUDIT_ARCHITECTURES[MACHINE]):
    data = struct.pack("<IIQ6Q", number, architecture, 0, *[*arguments, *[0] * 6][:6])
    at = value = 0
    while True:
        operation, yes, no, operand = struct.unpack_from("<HBBI", program, 8 * at)
        at += 1
        if operation == 0x06:
            return operand
        if operation == 0x20:
            (value,) = struct.unpack_from("<I", data, operand)
        elif operation == 0x54:
            value &= operand
        elif operation == 0x05:
            at += operand
        else:
            holds = {0x15: value == operand, 0x25: value > operand, 0x35: value >= operand, 0x45: value & operand}
            at += yes if holds[operation] else no


def calls():
    yield from ((number, ()) for number in range(500))
    numbers, interesting = filters.numbers(MACHINE), {}
    for _, name, conditions in [
        *seccomp.refusals_by_argument(),
        *seccomp.sandbox_rules(),
        *seccomp.first_process_rules(),
    ]:
        for index, _, *_, value in conditions:
            interesting.setdefault(name, [{0} for _ in range(4)])[index] |= {value, value + 1, value | 1 << 32}
    for name in interesting.keys() & numbers.keys():
        yield from ((numbers[name], arguments) for arguments in itertools.product(*interesting[name]))


@pytest.mark.parametrize("is_gvisor", [False, True])
def test_the_program_answers_as_the_native_filters_do(is_gvisor):
    stack = [native.filters()[name] for name in ["first_process"] * is_gvisor + ["sandbox", "refusals", "allowlist"]]
    ours = filters.program(MACHINE, is_gvisor)
    for call in calls():
        expected = next((each for each in (answer(program, *call) for program in stack) if each != ALLOW), ALLOW)
        assert answer(ours, *call) == expected, call


def test_another_abi_is_refused():
    program = filters.program("x86_64")
    assert answer(program, 0, architecture=0xC000_003E) == ALLOW
    assert answer(program, 0x4000_0000, architecture=0xC000_003E) == ENOSYS
    assert answer(program, 0, architecture=0x4000_0003) == 0x8000_0000


@pytest.mark.parametrize("machine", filters.AUDIT_ARCHITECTURES)
def test_the_numbers_are_libseccomps(machine):
    import pyseccomp

    names = " ".join([*seccomp.ALLOWED.values(), seccomp.REFUSED, seccomp.CONSTRUCTION, "setns"]).split()
    numbers = {name: pyseccomp.resolve_syscall(getattr(pyseccomp.Arch, machine.upper()), name) for name in names}
    assert filters.numbers(machine) == {name: number for name, number in numbers.items() if number >= 0}


def test_dockers_profile_holds_for_a_process_that_is_not_the_guests():
    backend = backends.require("docker")
    code = "import ctypes; libc = ctypes.CDLL(None); print(libc.personality(0xFFFFFFFF), libc.unshare(0x10000000))"
    with Sandbox(backend=backend) as box, engine.connect("docker", backend.host) as client:
        record = record_of(client, box)
        assert client.exec_start(client.exec_create(record["Id"], ["python", "-c", code])) == b"-1 -1\n"
    assert json.loads(record["HostConfig"]["SecurityOpt"][1].removeprefix("seccomp=")) == json.loads(filters.profile())
