"""The programs in filters.json, run here in Python, against the policy's table and the native backend's filters."""

import itertools
import json
import operator
import os
import struct

import pytest
from engine_stand_ins import record_of
from support import backends
from support.host import run_client

from stockade import Sandbox
from stockade.backends.shared import engine, filters
from stockade.linux import seccomp

ALLOW, ERRNO, KILL = 0x7FFF_0000, 0x5_0000, 0x8000_0000
ARCHITECTURES = {"x86_64": 0xC000_003E, "aarch64": 0xC000_00B7}
I386, ARM, X32_BIT = 0x4000_0003, 0x4000_0028, 0x4000_0000
COMPARISONS = {"EQ": operator.eq, "NE": operator.ne, "GT": operator.gt, "MASKED_EQ": lambda x, mask, y: x & mask == y}
MACHINE = os.uname().machine
STALE = "filters.json is stale. Run `make filters`."

each_variant = pytest.mark.parametrize("variant", list(itertools.product([False, True], repeat=2)), ids=str)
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


def rules_of(stack):
    return [rule for _, rules in stack for rule in rules]


def calls(machine):
    """Every number, and each call that has conditions with the arguments on both sides of every one."""
    rules = rules_of(seccomp.container_filters(is_gvisor=True, has_ip=False))
    names = {seccomp.number_of(name, machine): name for _, name, _ in rules}
    yield from ((names.get(number), number, (0, 0, 0, 0)) for number in [*range(1024), X32_BIT - 1])
    interesting = {}
    for _, name, conditions in rules:
        for index, _, *_, value in conditions:
            interesting.setdefault(name, [{0} for _ in range(4)])[index] |= {value, value + 1, value | 1 << 32}
    for name, choices in interesting.items():
        if (number := seccomp.number_of(name, machine)) is not None:
            yield from ((name, number, arguments) for arguments in itertools.product(*choices))


def answer_of_the_table(stack, name, arguments):
    for default, rules in stack:
        matching = (
            errno
            for errno, call, conditions in rules
            if call == name and all(COMPARISONS[op](arguments[index], *data) for index, op, *data in conditions)
        )
        if (errno := next(matching, default)) is not None:
            return ERRNO | errno
    return ALLOW


def test_the_file_was_generated_from_these_rules():
    assert filters._load()["rules_digest"] == filters._rules_digest(), STALE


def test_libseccomp_knows_every_call_that_the_policy_names():
    """Otherwise the generator would leave a call out, and the test below would not notice."""
    rules = rules_of(seccomp.container_filters(is_gvisor=True, has_ip=False))
    assert not [name for _, name, _ in rules if seccomp.number_of(name, "x86_64") is None]


@each_machine
@each_variant
def test_the_program_answers_as_the_table_says(machine, variant):
    program, stack = filters.programs(*variant)[machine], seccomp.container_filters(*variant)
    for name, number, arguments in calls(machine):
        expected = answer_of_the_table(stack, name, arguments)
        assert answer(program, number, arguments, ARCHITECTURES[machine]) == expected, (STALE, name, number, arguments)


@pytest.mark.parametrize("is_gvisor", [False, True])
def test_the_program_answers_as_the_native_filters_do(is_gvisor):
    stack = [seccomp.filters()[name] for name in ["first_process"] * is_gvisor + ["sandbox", "refusals", "allowlist"]]
    ours = filters.programs(is_gvisor)[MACHINE]
    for _, *call in calls(MACHINE):
        expected = next((each for each in (answer(program, *call) for program in stack) if each != ALLOW), ALLOW)
        assert answer(ours, *call) == expected, call


@each_variant
def test_a_call_of_another_abi_kills_the_process(variant):
    programs = filters.programs(*variant)
    for machine, program in programs.items():
        assert answer(program, seccomp.number_of("read", machine), architecture=ARCHITECTURES[machine]) == ALLOW
        others = {I386, ARM, *ARCHITECTURES.values()} - {ARCHITECTURES[machine]}
        assert {answer(program, number, architecture=other) for other in others for number in range(500)} == {KILL}
    x32_calls = range(X32_BIT, X32_BIT + 600)
    assert {answer(programs["x86_64"], number, architecture=ARCHITECTURES["x86_64"]) for number in x32_calls} == {KILL}


@each_machine
def test_the_numbers_are_libseccomps(machine):
    names = [*seccomp.SIGNALLING.split(), "prlimit64"]
    assert filters.numbers(machine) == {name: seccomp.number_of(name, machine) for name in names}, STALE


def test_the_host_needs_no_libseccomp():
    code = """
        sys.modules["pyseccomp"] = None
        from stockade.backends.shared import filters
        print(*filters.programs(), filters.numbers("x86_64")["kill"], bool(filters.profile()))
    """
    assert run_client(code).split() == ["x86_64", "aarch64", "62", "True"]


def test_dockers_profile_holds_for_a_process_that_is_not_the_guests():
    backend = backends.require("docker")
    code = "import ctypes; libc = ctypes.CDLL(None); print(libc.personality(0xFFFFFFFF), libc.unshare(0x10000000))"
    with Sandbox(backend=backend) as box, engine.connect("docker", backend.host) as client:
        record = record_of(client, box)
        assert client.exec_start(client.exec_create(record["Id"], ["python", "-c", code])) == b"-1 -1\n"
    assert json.loads(record["HostConfig"]["SecurityOpt"][1].removeprefix("seccomp=")) == json.loads(filters.profile())
