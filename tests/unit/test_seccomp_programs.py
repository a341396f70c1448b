"""The compiled system call filters, run here in Python, against the policy's table."""

import itertools
import operator
import os
import struct

import pyseccomp
import pytest
from support import backends
from support.host import run_client

from stockade.linux import compiled_filters, filters, seccomp

ALLOW, NOTIFY, ERRNO, KILL = 0x7FFF_0000, 0x7FC0_0000, 0x5_0000, 0x8000_0000
ARCHITECTURES = {"x86_64": 0xC000_003E, "aarch64": 0xC000_00B7}
I386, ARM, X32_BIT = 0x4000_0003, 0x4000_0028, 0x4000_0000
COMPARISONS = {"EQ": operator.eq, "NE": operator.ne, "GT": operator.gt, "MASKED_EQ": lambda x, mask, y: x & mask == y}
MACHINE = os.uname().machine
STALE = "compiled_filters.py is stale. Run `make filters`."

each_program = pytest.mark.parametrize("program_name", seccomp.programs(MACHINE))
each_machine = pytest.mark.parametrize("machine", seccomp.MACHINES)


def answer(program, number, arguments=(), architecture=ARCHITECTURES[MACHINE]):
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


def number_of(name, machine):
    return pyseccomp.resolve_syscall(getattr(pyseccomp.Arch, machine.upper()), name)


def calls(stack, machine):
    """Every number, and each call that has conditions with the arguments on both sides of every one."""
    rules = [rule for _, rules in stack for rule in rules]
    names = {number_of(name, machine): name for _, name, _ in rules}
    yield from ((names.get(number), number, (0, 0, 0, 0)) for number in [*range(1024), X32_BIT - 1])
    interesting = {}
    for _, name, conditions in rules:
        for index, _, *_, value in conditions:
            interesting.setdefault(name, [{0} for _ in range(4)])[index] |= {value, value + 1, value | 1 << 32}
    for name, choices in interesting.items():
        if (number := number_of(name, machine)) >= 0:
            yield from ((name, number, arguments) for arguments in itertools.product(*choices))


def answer_of_the_table(stack, name, arguments):
    for default, rules in stack:
        matching = (
            errno
            for errno, call, conditions in rules
            if call == name and all(COMPARISONS[op](arguments[index], *data) for index, op, *data in conditions)
        )
        if (errno := next(matching, default)) is not None:
            return NOTIFY if errno == seccomp.BROKER else ERRNO | errno
    return ALLOW


def test_the_file_was_generated_from_these_rules():
    assert seccomp.digest() == compiled_filters.RULES_DIGEST, STALE


@each_machine
@each_program
def test_the_program_answers_as_the_table_says(machine, program_name):
    program, stack = filters.program(program_name, machine), seccomp.programs(machine)[program_name]
    for name, number, arguments in calls(stack, machine):
        expected = answer_of_the_table(stack, name, arguments)
        assert answer(program, number, arguments, ARCHITECTURES[machine]) == expected, (STALE, name, number, arguments)


@pytest.mark.parametrize("is_gvisor", [False, True])
def test_a_containers_program_answers_as_the_native_filters_do(is_gvisor):
    stack = [filters.program(name) for name in ["first_process"] * is_gvisor + ["sandbox", "refusals", "allowlist"]]
    ours = filters.for_containers(is_gvisor)[MACHINE]
    for _, *call in calls(seccomp.programs(MACHINE)[seccomp.container_name(True, False)], MACHINE):
        expected = next((each for each in (answer(program, *call) for program in stack) if each != ALLOW), ALLOW)
        assert answer(ours, *call) == expected, call


@each_machine
@each_program
def test_a_call_of_another_abi_kills_the_process(machine, program_name):
    program = filters.program(program_name, machine)
    assert answer(program, number_of("read", machine), architecture=ARCHITECTURES[machine]) == ALLOW
    others = {I386, ARM, *ARCHITECTURES.values()} - {ARCHITECTURES[machine]}
    assert {answer(program, number, architecture=other) for other in others for number in range(500)} == {KILL}
    if machine == "x86_64":
        x32_calls = range(X32_BIT, X32_BIT + 600)
        assert {answer(program, number, architecture=ARCHITECTURES[machine]) for number in x32_calls} == {KILL}


@each_machine
def test_the_numbers_are_libseccomps(machine):
    numbers = compiled_filters.NUMBERS[machine]
    assert numbers == {name: number_of(name, machine) for name in numbers}, STALE
    assert filters.aimed_calls(machine)[0] == number_of("kill", machine)


def test_the_tables_flags_are_this_hosts():
    assert (seccomp._O_DIRECTORY[MACHINE], seccomp._O_PATH, seccomp._W_OK) == (os.O_DIRECTORY, os.O_PATH, os.W_OK)


@pytest.mark.parametrize("backend", ["native", "landlock"])
def test_the_host_needs_no_libseccomp(backend):
    backends.require(backend)
    code = f"""
        sys.modules["pyseccomp"] = None
        print(Sandbox(backend={backend!r}).commands.run("grep Seccomp: /proc/self/status").stdout)
        print("libseccomp" in open("/proc/self/maps").read())
    """
    assert run_client(code).split() == ["Seccomp:", "2", "False"]
