"""Compiles the system call policy with libseccomp.

Filters stack and the strictest answer wins. The zygote loads the two large ones once, for all its descendants,
and each later stage adds a small one that takes away what it no longer needs.
"""

import errno
import functools
import os
from collections.abc import Iterable

from stockade.backends.syscalls import (
    ALLOWED,
    CONSTRUCTION,
    REFUSED,
    Rule,
    first_process_rules,
    refusals_by_argument,
    refuse,
    sandbox_rules,
)
from stockade.errors import CannotIsolate

_ARCHITECTURES = ("x86_64", "aarch64")


@functools.cache
def filters() -> dict[str, bytes]:
    if os.uname().machine not in _ARCHITECTURES:
        raise CannotIsolate(f"Stockade's system call filter is for {' and '.join(_ARCHITECTURES)} only.")
    allowed = " ".join([*ALLOWED.values(), CONSTRUCTION, "setns"]).split()
    return {
        "allowlist": _compile(errno.ENOSYS, [*((None, name, ()) for name in allowed), *refuse(REFUSED)]),
        "refusals": _compile(None, refusals_by_argument()),
        "template": _compile(None, refuse(CONSTRUCTION)),
        "sandbox": _compile(None, sandbox_rules()),
        # Where affinity holds the `cpus` limit, changing it would lift the limit.
        "pinned": _compile(None, [*sandbox_rules(), *refuse("sched_setaffinity")]),
        # The watchdog cannot see memory that no process has mapped. Programs fall back on /dev/shm, which it can.
        "watched": _compile(None, [(errno.ENOSYS, name, ()) for name in ("memfd_create", "shmget")]),
        "first_process": _compile(None, first_process_rules()),
    }


def _compile(default: int | None, rules: Iterable[Rule]) -> bytes:
    """An answer is an errno, or None to allow."""
    try:
        import pyseccomp
    except (ImportError, OSError, RuntimeError) as error:
        raise CannotIsolate(
            f"Stockade's system call filter needs libseccomp ({error}). Install it: `apt install libseccomp2` "
            "or `dnf install libseccomp`."
        ) from error

    def action(answer: int | None) -> int:
        return int(pyseccomp.ALLOW if answer is None else pyseccomp.ERRNO(answer))

    program = pyseccomp.SyscallFilter(action(default))
    program.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    for answer, name, conditions in rules:
        # A call that this architecture lacks needs no rule, and one that libseccomp lacks is not allowlisted.
        if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) >= 0:
            arguments = [pyseccomp.Arg(index, getattr(pyseccomp, op), *data) for index, op, *data in conditions]
            program.add_rule(action(answer), name, *arguments)
    from stockade.guest import linux_unsafe  # this module also loads on other systems

    with open(linux_unsafe.memfd_create("seccomp"), "w+b", buffering=0) as file:
        program.export_bpf(file)
        file.seek(0)
        return file.readall()
