"""The command that runs in the hosted sandbox. It uses the standard library alone.

It forks the supervisor, which keeps stdin, and stays behind to encode what that writes: the SDK decodes a command's
output as text, so it goes in base64, a line at a time. Any host imports this module for its messages, so what needs
Linux is imported late.
"""

import binascii
import contextlib
import errno
import os
import signal
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from stockade.backends.shared import first_process
from stockade.jail.orders import Scratch
from stockade.protocol import wire
from stockade.protocol.messages import Amount

GREETING = "stockade channel"  # whatever a login shell prints comes before this line
DIED_FOR_MEMORY = 99  # our exit code

_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _REFUSE = 0x7FFF_0000, 0x0005_0000 | errno.EPERM
_NUMBER, _FIRST_ARGUMENT = 0, 16  # offsets in struct seccomp_data
_SET_AFFINITY = {"x86_64": 203, "aarch64": 122}


class HostedOrder(NamedTuple):
    kill_counters: Sequence[str]
    aimed_calls: dict[str, list[int]]  # by machine: the system calls whose first argument is a pid
    scratch: Scratch
    cores: int | None  # where affinity holds `cpus`


class HostedReport(NamedTuple):
    machine: str
    disk: Amount | None  # None without a /workspace to write to
    has_namespaces: bool
    foreign_ports: list[int]  # on which another user listens, within the guest's reach


def main(plain: dict[str, Any]) -> NoReturn:
    from stockade.linux import syscalls_unsafe

    order = wire.from_plain(HostedOrder, plain)
    syscalls_unsafe.set_dumpable(False)  # or the agent could open the channel through /proc
    os.write(1, GREETING.encode() + b"\n")
    kills_before = _memory_kills(order)
    reader, writer = os.pipe()
    if not (supervisor := os.fork()):
        os.dup2(writer, 1)
        os.close(reader)
        os.close(writer)
        _become_supervisor(order)
    os.close(writer)
    os.close(0)
    has_ended = os.WEXITED | os.WNOHANG | os.WNOWAIT
    with open(1, "wb") as output:
        while data := os.read(reader, 65536):
            if (kills := _memory_kills(order)) > kills_before and not os.waitid(os.P_PID, supervisor, has_ended):
                kills_before = kills  # it survived those
            output.write(binascii.b2a_base64(data))
            output.flush()
    was_killed = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1]) == -signal.SIGKILL
    os._exit(DIED_FOR_MEMORY if was_killed and _memory_kills(order) > kills_before else 0)


def _become_supervisor(order: HostedOrder) -> NoReturn:
    from stockade.jail import standalone
    from stockade.linux import syscalls_unsafe

    machine, parent, parents_group, disk = os.uname().machine, os.getppid(), os.getpgrp(), None
    os.setsid()
    syscalls_unsafe.set_dumpable(True)  # to open our own files in /proc; nothing of the agent's runs yet
    has_namespaces = first_process.take_namespaces(order.scratch, seal=True)
    if order.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: order.cores])
    with contextlib.suppress(OSError):
        if os.access("/workspace", os.W_OK | os.X_OK):
            room = os.statvfs("/workspace")
            disk = room.f_blocks * room.f_frsize
    guest = first_process.send_report(HostedReport(machine, disk, has_namespaces, _foreign_ports()))
    banned = _SET_AFFINITY[machine] if order.cores else None
    shield = _shield(order.aimed_calls[machine], [os.getpid(), -os.getpid(), parent, -parents_group, -1], banned)
    standalone.run(guest._replace(is_nested=True, filters=[shield, *guest.filters]))


def _foreign_ports() -> list[int]:
    rows = [row.split() for name in ("tcp", "tcp6") for row in first_process.read(f"/proc/net/{name}").splitlines()]
    return [int(row[1][-4:], 16) for row in rows if row[3] == "0A" and int(row[7]) != os.getuid()]  # 0A is LISTEN


def _shield(calls: list[int], targets: list[int], banned: int | None) -> bytes:
    """A filter that refuses these calls where the first argument is one of the targets, and `banned` always.

    Linux protects only process 1 from signals. This stops a careless `pkill python`, though not a determined agent.
    """
    code = [(_LOAD, 0, 0, _NUMBER), *([(_IF_EQUAL, 0, 1, banned), (_RETURN, 0, 0, _REFUSE)] if banned else [])]
    code += [(_IF_EQUAL, len(calls) - place, 0, call) for place, call in enumerate(calls)]
    code += [(_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    code += [(_IF_EQUAL, len(targets) - place, 0, pid & 0xFFFF_FFFF) for place, pid in enumerate(targets)]
    code += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _REFUSE)]
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in code)


def _memory_kills(order: HostedOrder) -> int:
    for path in order.kill_counters:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return sum(int(line.split()[1]) for line in file if line.startswith(b"oom_kill "))
    return 0
