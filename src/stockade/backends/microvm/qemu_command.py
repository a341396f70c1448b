"""QEMU's command line, which is security code: it lists all that the VM can reach."""

import contextlib
import functools
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from stockade.backends.microvm import cache
from stockade.backends.microvm.init.connect import CHANNEL_PORT, CONTROL_PORT
from stockade.backends.microvm.machine import Machine
from stockade.backends.microvm.monitor import Monitor
from stockade.backends.microvm.plan import Plan

_FIXED = (
    *("-M", "microvm,rtc=on", "-nodefaults", "-no-user-config", "-nic", "none", "-display", "none", "-no-reboot"),
    *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
    *("-serial", "stdio"),
    # A snapshot then does not record that its VM was paused, so a restored one runs with no monitor socket.
    *("-global", "migration.store-global-state=off"),
    *("-device", "virtio-blk-device,drive=root"),
    *("-device", "virtio-serial-device,max_ports=3"),
    *("-device", f"virtserialport,chardev=channel,nr={CHANNEL_PORT}"),
    *("-device", f"virtserialport,chardev=control,nr={CONTROL_PORT}"),
)
_KVM = ("-accel", "kvm", "-cpu", "host")
# The x86-64-v2 level, which numpy's wheels need. Wider vectors are slower than none when emulated.
_EMULATED = ("-accel", "tcg,tb-size=128", "-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand")


@dataclass(frozen=True)
class Qemu:
    binary: str
    plan: Plan
    kvm: bool

    def identity(self) -> object:
        """All that a snapshot depends on. The file's identity tells builds of one QEMU version apart too."""
        return cache.identity(self.binary), self.plan.identity(), self._hardware(), _processor() if self.kvm else None

    def launch(self, snapshot: Path | None = None, qmp: socket.socket | None = None) -> Machine:
        """QEMU is given descriptors and no paths, so it makes no file and needs no way into the cache."""
        given: list[int] = []
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

            def opened(path: Path) -> int:
                given.append(os.open(path, os.O_RDONLY))
                theirs.callback(os.close, given[-1])
                return given[-1]

            kernel, lines = self.plan.kernel, []
            command = [self.binary, *self._hardware(), "-kernel", f"/proc/self/fd/{opened(kernel.image)}"]
            if kernel.initrd:
                command += ["-initrd", f"/proc/self/fd/{opened(kernel.initrd)}"]
            drive = "id=root,if=none,format=raw,readonly=on,file.locking=off"
            command += ["-drive", f"{drive},file=/proc/self/fd/{opened(self.plan.disk)}"]
            for name in ("channel", "control"):
                near, far = socket.socketpair()
                lines.append(ours.enter_context(near))
                given.append(theirs.enter_context(far).fileno())
                near.setblocking(False)
                command += ["-chardev", f"socket,id={name},fd={far.fileno()}"]
            if snapshot:
                command += ["-incoming", f"fd:{opened(snapshot)}"]
            if qmp:
                given.append(qmp.fileno())
                command += ["-chardev", f"socket,id=qmp,fd={qmp.fileno()}", "-mon", "chardev=qmp,mode=control"]
            machine = Machine("qemu", Monitor(command, given), lines[0], lines[1], emulated=not self.kvm)
            ours.pop_all()
        return machine

    def _hardware(self) -> list[str]:
        plan = self.plan
        return [
            *_FIXED,
            *(_KVM if self.kvm else _EMULATED),
            *("-m", str(plan.memory_mib), "-smp", str(plan.vcpus)),
            *("-append", plan.command_line("serial", "reboot=t" if self.kvm else f"reboot=t {emulation_options()}")),
        ]


def emulation_options() -> str:
    """An emulated kernel often hangs as it measures its clock, which is the host's, so it is told the rate.

    The emulator does not speculate, so the kernel's defences against that would only cost time.
    """
    khz = round(float(_processor().get("bogomips", 4000)) / 2) * 1000
    return f"tsc_early_khz={khz} tsc=reliable no_timer_check mitigations=off"


@functools.cache
def _processor() -> dict[str, str]:
    with open("/proc/cpuinfo") as file:
        first = file.read(16384).partition("\n\n")[0]
    return dict(re.findall(r"^(model name|flags|bogomips)\s*: (.*)$", first, re.MULTILINE))
