"""Starts a sandbox under Firecracker.

Firecracker takes paths, so each start has a folder with links to the VM's files, where the sockets appear too.
The folder is removed before the guest runs: from then on the VM can reach no socket on the host.
"""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

from stockade import runtime
from stockade.backends.base import Spec
from stockade.backends.microvm import cache, firecracker_api, kernels, tools
from stockade.backends.microvm.init.connect import CHANNEL_PORT, CONTROL_PORT, VSOCK_BASE
from stockade.backends.microvm.machine import TIMEOUT, Machine, guarded
from stockade.backends.microvm.monitor import Monitor
from stockade.backends.microvm.plan import Plan
from stockade.errors import BackendUnavailable
from stockade.linux import host

_API, _VSOCK = "api.sock", "vsock.sock"
_JAIL_ID = "stockade"  # each jail has a base folder of its own
_ABANDONED_SECONDS = 5 * TIMEOUT
_CURE = "Install Firecracker from its releases and put it on PATH, or use the qemu backend."


async def start(spec: Spec, binary: str | None, jailer: str | None, kernel: str | None, initrd: str | None) -> Machine:
    binary = os.path.realpath(tools.find(binary or "firecracker", _CURE))
    user = host.guest_id()
    if jailer and user is None:
        raise BackendUnavailable("Firecracker's jailer needs root. Run as root, or leave `jailer` out.")
    jailer = jailer and tools.find(jailer, "The jailer comes with Firecracker.")
    plan = await Plan.for_spec(spec, await kernels.as_elf(await kernels.obtain(kernel, initrd)))
    async with _start_folder() as base:
        root = base / os.path.basename(binary) / _JAIL_ID / "root"  # where the jailer expects it
        _furnish(root, plan, user)
        if jailer:
            monitor = Monitor(_jailed(jailer, binary, base, user), keep_root=True)
        else:
            monitor = Monitor([binary, "--api-sock", _API], folder=root)
        async with guarded(monitor):
            machine = await _boot(monitor, root, plan)
    async with machine.starting():
        await machine.load(plan)
        await machine.release(spec)
    return machine


def _jailed(jailer: str, binary: str, base: Path, user: int | None) -> list[str]:
    """The jailer's change of user clears the death signal, so a shell keeps it, as first in a PID namespace."""
    unshare = tools.find("unshare", "Install util-linux.")
    return [
        *(unshare, "--pid", "--net", "--kill-child", "/bin/sh", "-c", '"$@"; exit', "sh"),
        *(jailer, "--id", _JAIL_ID, "--exec-file", binary, "--uid", str(user), "--gid", str(user)),
        *("--chroot-base-dir", str(base), "--", "--api-sock", _API),
    ]


async def _boot(monitor: Monitor, root: Path, plan: Plan) -> Machine:
    source = {"kernel_image_path": "kernel", "boot_args": plan.command_line("vsock", "reboot=k")}
    requests: dict[str, dict[str, object]] = {
        "/machine-config": {"vcpu_count": plan.vcpus, "mem_size_mib": plan.memory_mib, "smt": False},
        "/boot-source": {**source, **({"initrd_path": "initrd"} if plan.kernel.initrd else {})},
        "/drives/root": {"drive_id": "root", "path_on_host": "disk", "is_root_device": True, "is_read_only": True},
        "/vsock": {"guest_cid": 3, "uds_path": _VSOCK},
        "/actions": {"action_type": "InstanceStart"},
    }
    with await firecracker_api.connect(root / _API, monitor) as api:
        for target, content in requests.items():
            await firecracker_api.put(api, target, content)
    with contextlib.ExitStack() as stack:
        channel = stack.enter_context(await firecracker_api.dial(root / _VSOCK, VSOCK_BASE + CHANNEL_PORT, monitor))
        control = await firecracker_api.dial(root / _VSOCK, VSOCK_BASE + CONTROL_PORT, monitor)
        stack.pop_all()
    return Machine("firecracker", monitor, channel, control)


def _furnish(root: Path, plan: Plan, user: int | None) -> None:
    root.mkdir(parents=True)
    for name, path in (("kernel", plan.kernel.image), ("initrd", plan.kernel.initrd), ("disk", plan.disk)):
        if path:
            os.link(path, root / name)
    if user is not None:
        os.chown(root, user, user)


@contextlib.asynccontextmanager
async def _start_folder() -> AsyncIterator[Path]:
    parent = cache.folder()
    await runtime.in_thread(lambda: _sweep(parent))
    base = Path(tempfile.mkdtemp(prefix="starting-", dir=parent))
    try:
        yield base
    finally:
        # A handful of names, and no await, at which a cancellation could lose the VM that has just booted.
        shutil.rmtree(base, ignore_errors=True)


def _sweep(parent: Path) -> None:
    """Removes what an owner left that was killed in the middle of a start."""
    for each in parent.glob("starting-*"):
        with contextlib.suppress(FileNotFoundError):
            if each.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(each, ignore_errors=True)
