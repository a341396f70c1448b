"""Starts a sandbox under QEMU: chooses KVM or emulation, then restores a snapshot or boots."""

import dataclasses
import functools
import logging
import os
import socket
from pathlib import Path

from stockade import runtime
from stockade.backends.base import Spec
from stockade.backends.microvm import cache, kernels, qmp, tools
from stockade.backends.microvm.machine import Machine
from stockade.backends.microvm.monitor import KVM
from stockade.backends.microvm.plan import Plan
from stockade.backends.microvm.qemu_command import Qemu
from stockade.errors import BackendUnavailable

_PROBE_TIMEOUT = 10.0
_PROBE_MEMORY_MIB = 256


async def start(spec: Spec, kernel: str | None, initrd: str | None, snapshots: bool) -> Machine:
    binary = tools.find("qemu-system-x86_64", "Install it: `apt install qemu-system-x86` or `dnf install qemu-kvm`.")
    plan = await Plan.for_spec(spec, await kernels.obtain(kernel, initrd))
    if not (has_kvm := await _kvm_works(binary, plan)):
        _warn_of_emulation()
    qemu = Qemu(binary, plan, has_kvm)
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
                    await qmp.save(ours, folder / "state")
                await machine.destroy()

    return await cache.entry("snapshot", qemu.identity(), take)


async def _kvm_works(binary: str, plan: Plan) -> bool:
    """The device proves nothing: under some hypervisors it opens, and then no kernel boots on it."""
    if not os.access(KVM, os.R_OK | os.W_OK):
        return False

    async def probe(folder: Path) -> None:
        machine = Qemu(binary, dataclasses.replace(plan, memory_mib=_PROBE_MEMORY_MIB, vcpus=1), kvm=True).launch()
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
    this_boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    # A kernel or an image that cannot boot at all must not condemn KVM for the others.
    key = this_boot, access, [cache.identity(path) for path in (binary, plan.kernel.image, plan.disk)]
    return not (await cache.entry("probe", key, probe) / "why-not").exists()


@functools.cache
def _warn_of_emulation() -> None:
    logging.getLogger("stockade").warning("KVM does not work here, so QEMU emulates: slow, and a weaker wall.")
