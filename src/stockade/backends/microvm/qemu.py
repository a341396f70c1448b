"""Starts a sandbox under QEMU: chooses KVM or emulation, then restores a snapshot or boots."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stockade import runtime
from stockade.backends.base import Spec
from stockade.backends.microvm import cache
from stockade.backends.microvm.boot import Plan, find_program, obtain_kernel
from stockade.backends.microvm.lines import CHANNEL_PORT, CONTROL_PORT
from stockade.backends.microvm.machine import KVM, Machine, Monitor, own_namespaces, read_line, warn_once
from stockade.backends.shared import anchor, owners
from stockade.errors import BackendUnavailable

# The command line is security code: it lists all that the VM can reach.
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
_PROBE_TIMEOUT = 10.0
_PROBE_MEMORY_MIB = 256


@dataclass(frozen=True)
class Qemu:
    binary: str
    plan: Plan
    kvm: bool
    apart: tuple[str, ...]  # see own_namespaces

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
            machine = Machine("qemu", Monitor(self.apart, command, given), lines[0], lines[1], emulated=not self.kvm)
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


async def start(
    spec: Spec, kernel: str | None, initrd: str | None, snapshots: bool, require_kvm: bool, require_namespaces: bool
) -> Machine:
    binary = find_program("qemu-system-x86_64", "Install it: `apt install qemu-system-x86` or `dnf install qemu-kvm`.")
    plan = await Plan.for_spec(spec, await obtain_kernel(kernel, initrd))
    qemu = Qemu(binary, plan, True, await own_namespaces(require_namespaces))
    if problem := await _why_no_kvm(qemu):
        if require_kvm:
            raise BackendUnavailable(
                f"`require_kvm` is set, and KVM does not work here: {problem} Use a host with KVM, and give {KVM} to "
                "a group that may read and write it."
            )
        warn_once("KVM does not work here, so QEMU emulates: slow, and a weaker wall. `require_kvm` refuses that.")
        qemu = dataclasses.replace(qemu, kvm=False)
    if not snapshots:
        return await _boot(qemu, spec)
    folder = await _snapshot(qemu)
    try:
        return await _restore(qemu, folder, spec)
    except BackendUnavailable:
        # A damaged snapshot must not fail every later start. Any other cause shows again.
        await runtime.in_thread(lambda: cache.discard(folder))
        return await _restore(qemu, await _snapshot(qemu), spec)


async def _boot(qemu: Qemu, spec: Spec) -> Machine:
    machine = qemu.launch()
    async with machine.starting():
        await machine.load(qemu.plan)
        await machine.release(spec)
    return machine


async def _restore(qemu: Qemu, folder: Path, spec: Spec) -> Machine:
    machine = qemu.launch(snapshot=folder / "state")
    async with machine.starting():
        await machine.release(spec)
    return machine


async def _snapshot(qemu: Qemu) -> Path:
    async def take(folder: Path) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            ours.setblocking(False)
            with theirs:
                machine = qemu.launch(qmp=theirs)
            with machine.stream:
                async with machine.starting():
                    await machine.load(qemu.plan)
                    await _save(ours, folder / "state")
                await machine.destroy()

    return await cache.entry("snapshot", qemu.identity(), take)


async def _save(qmp: socket.socket, path: Path) -> None:
    """Through QEMU's machine protocol."""
    await _command(qmp, "qmp_capabilities")
    await _command(qmp, "stop")
    await _command(qmp, "migrate-set-parameters", {"max-bandwidth": 1 << 40})
    with path.open("wb") as file:
        await _command(qmp, "getfd", {"fdname": "snapshot"}, file.fileno())
    await _command(qmp, "migrate", {"uri": "fd:snapshot"})
    while (progress := await _command(qmp, "query-migrate")).get("status") != "completed":
        if progress.get("status") in ("failed", "cancelled"):
            raise _not_saved(progress.get("error-desc"))
        await asyncio.sleep(0.02)


async def _command(qmp: socket.socket, name: str, arguments: dict[str, object] | None = None, *given: int) -> Any:
    await anchor.send(qmp, json.dumps({"execute": name, "arguments": arguments or {}}).encode(), given)
    while (line := await read_line(qmp)).endswith(b"\n"):
        answer = json.loads(line)  # or the greeting, or an event
        if "error" in answer:
            raise _not_saved(answer["error"].get("desc"))
        if "return" in answer:
            return answer["return"]
    raise _not_saved("QEMU ended")


def _not_saved(cause: object) -> BackendUnavailable:
    return BackendUnavailable(
        f"The VM's snapshot could not be saved: {cause}. Make room in the cache, or use QemuBackend(snapshots=False)."
    )


async def _why_no_kvm(qemu: Qemu) -> str | None:
    """The device proves nothing: under some hypervisors it opens, and then no kernel boots on it."""
    if not os.access(KVM, os.R_OK | os.W_OK):
        return f"{KVM} is missing, or may not be opened."
    binary, plan = qemu.binary, dataclasses.replace(qemu.plan, memory_mib=_PROBE_MEMORY_MIB, vcpus=1)

    async def probe(folder: Path) -> None:
        machine = dataclasses.replace(qemu, plan=plan).launch()
        try:
            async with machine.starting(_PROBE_TIMEOUT):
                await machine.await_boot()
        except BackendUnavailable as error:
            (folder / "why-not").write_text(f"{error}\n")
            return
        with machine.stream:
            await machine.destroy()

    device = os.stat(KVM)
    access = device.st_mode, device.st_gid, os.getgroups()
    # A kernel or an image that cannot boot at all must not condemn KVM for the others.
    key = owners.boot_id(), access, [cache.identity(path) for path in (binary, plan.kernel.image, plan.disk)]
    why_not = await cache.entry("probe", key, probe) / "why-not"
    return why_not.read_text().strip() if why_not.exists() else None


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
