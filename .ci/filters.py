"""Has libseccomp compile linux/seccomp.py, and prints the module that carries the programs. See `make filters`."""

import base64
import functools
import struct
import tempfile
import textwrap
import zlib

import pyseccomp

from stockade.linux import seccomp

INSTRUCTION = struct.Struct("<HBBI")
JUMP, RETURN_ALLOW = 0x05, (0x06, 0, 0, 0x7FFF_0000)
NOTIFY = 0x7FC0_0000  # the binding has no name for it


def number_of(name, machine):
    """Negative for a call that this processor lacks."""
    return pyseccomp.resolve_syscall(getattr(pyseccomp.Arch, machine.upper()), name)


def action(answer):
    return NOTIFY if answer == seccomp.BROKER else pyseccomp.ALLOW if answer is None else pyseccomp.ERRNO(answer)


def compiled(machine, default, rules):
    """Classic BPF, which kills a process that makes a call of another architecture or of the x32 ABI."""
    program = pyseccomp.SyscallFilter(action(default))
    if not program.exist_arch(architecture := getattr(pyseccomp.Arch, machine.upper())):
        program.add_arch(architecture)
        program.remove_arch(pyseccomp.Arch.NATIVE)
    program.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    for answer, name, conditions in rules:
        assert number_of(name, "x86_64") >= 0, f"this libseccomp does not know {name}"
        if number_of(name, machine) >= 0:
            arguments = [pyseccomp.Arg(index, getattr(pyseccomp, op), *data) for index, op, *data in conditions]
            program.add_rule(action(answer), name, *arguments)
    with tempfile.TemporaryFile(buffering=0) as file:
        program.export_bpf(file)
        file.seek(0)
        return file.readall()


def chained(first, second):
    """Where `first` would allow a call, it goes on to `second`.

    Within one filter, libseccomp drops the conditional refusals of a call that is also allowed outright.
    """
    code = list(INSTRUCTION.iter_unpack(first))
    code = [(JUMP, 0, 0, len(code) - at - 1) if each == RETURN_ALLOW else each for at, each in enumerate(code)]
    return b"".join(INSTRUCTION.pack(*each) for each in code) + second


print('"""Made from seccomp.py by `make filters`, so that no host needs libseccomp. Do not edit."""\n')
print(f"RULES_DIGEST = {seccomp.digest()!r}\n# Compressed, and in base64.\nPROGRAMS = {{")
for machine in seccomp.MACHINES:
    for name, stack in seccomp.programs(machine).items():
        program = functools.reduce(chained, [compiled(machine, *each) for each in stack])
        lines = textwrap.wrap(base64.b64encode(zlib.compress(program, 9)).decode(), 108)
        print(f"{machine, name}: (", *map(repr, lines), "),", sep="\n")
print("}\n# Of the calls that go to the broker.\nNUMBERS = {")
for machine in seccomp.MACHINES:
    rules = (rule for stack in seccomp.programs(machine).values() for _, rules in stack for rule in rules)
    names = sorted({name for answer, name, _ in rules if answer == seccomp.BROKER})
    print(f"{machine!r}: { ({name: number for name in names if (number := number_of(name, machine)) >= 0}) },")
print("}")
