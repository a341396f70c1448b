"""The command that runs in the hosted sandbox. This is guest code, so it takes nothing from the host side.

It forks the supervisor, which keeps stdin, and stays behind as the courier, which encodes what that writes.
"""

import binascii
import contextlib
import errno
import os
import signal
import struct
from typing import Any, NoReturn

from stockade.jail import standalone
from stockade.jail.orders import Standalone
from stockade.linux import syscalls_unsafe
from stockade.protocol import wire

_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _REFUSE = 0x7FFF_0000, 0x0005_0000 | errno.EPERM
_NUMBER, _FIRST_ARGUMENT = 0, 16  # offsets in struct seccomp_data


def main(settings: dict[str, Any]) -> NoReturn:
    syscalls_unsafe.set_dumpable(False)  # or the agent could open the channel through /proc
    os.write(1, settings["greeting"].encode() + b"\n")
    kills_before = _memory_kills(settings)
    reader, writer = os.pipe()
    if not (supervisor := os.fork()):
        os.dup2(writer, 1)
        os.close(reader)
        os.close(writer)
        _become_supervisor(settings)
    os.close(writer)
    os.close(0)
    with open(1, "wb") as output:
        while data := os.read(reader, 65536):
            output.write(binascii.b2a_base64(data))
            output.flush()
    was_killed = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1]) == -signal.SIGKILL
    os._exit(settings["died_for_memory"] if was_killed and _memory_kills(settings) > kills_before else 0)


def _become_supervisor(settings: dict[str, Any]) -> NoReturn:
    machine, courier, couriers_group = os.uname().machine, os.getppid(), os.getpgrp()
    os.setsid()
    report: dict[str, Any] = {"machine": machine, "disk": None}
    with contextlib.suppress(OSError):
        if os.access("/workspace", os.W_OK | os.X_OK):
            disk = os.statvfs("/workspace")
            report["disk"] = disk.f_blocks * disk.f_frsize
    os.write(1, wire.dumps(report) + b"\n")
    if not os.read(0, 1):
        os._exit(1)
    shield = _shield(settings["aimed_calls"][machine], [os.getpid(), -os.getpid(), courier, -couriers_group, -1])
    syscalls_unsafe.set_dumpable(True)  # to open our oom_score_adj; nothing of the agent's runs yet
    standalone.run(
        wire.from_plain(Standalone, settings["order"])._replace(
            is_nested=True, filters=[shield, settings["programs"][machine]]
        )
    )


def _shield(calls: list[int], targets: list[int]) -> bytes:
    """A filter that refuses these calls where the first argument is one of the targets.

    Only process 1 is spared signals by Linux. This spares us a careless `pkill python`, though not a determined agent.
    """
    code = [(_LOAD, 0, 0, _NUMBER)]
    code += [(_IF_EQUAL, len(calls) - place, 0, call) for place, call in enumerate(calls)]
    code += [(_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    code += [(_IF_EQUAL, len(targets) - place, 0, pid & 0xFFFF_FFFF) for place, pid in enumerate(targets)]
    code += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _REFUSE)]
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in code)


def _memory_kills(settings: dict[str, Any]) -> int:
    for path in wire.from_plain(Standalone, settings["order"]).settings.kill_counters:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return sum(int(line.split()[1]) for line in file if line.startswith(b"oom_kill "))
    return 0
