"""Starts a sandbox under Firecracker. It is written against the published API; see docs/microvm.md.

Firecracker takes paths, so each start has a folder with links to the VM's files, where the sockets appear too.
The folder is removed before the guest runs: from then on the VM can reach no socket on the host.
"""

import asyncio
import contextlib
import json
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import h11

from stockade import runtime
from stockade.backends.base import Spec
from stockade.backends.microvm import cache
from stockade.backends.microvm.boot import Plan, as_elf, find_program, obtain_kernel
from stockade.backends.microvm.lines import CHANNEL_PORT, CONTROL_PORT, VSOCK_BASE
from stockade.backends.microvm.machine import TIMEOUT, Machine, Monitor, own_namespaces, read_line
from stockade.backends.shared.arguments import one_line
from stockade.errors import BackendUnavailable
from stockade.linux import host

_API, _VSOCK = "api.sock", "vsock.sock"
_JAIL_ID = "stockade"  # each jail has a base folder of its own
_ABANDONED_SECONDS = 5 * TIMEOUT
_CURE = "Install Firecracker from its releases and put it on PATH, or use the qemu backend."
_NEEDS = "It needs version 1.8 or later, /dev/kvm, and a kernel with CONFIG_ACPI, CONFIG_PCI and CONFIG_KVM_GUEST."
_RETRY_SECONDS = 0.01
_LONGEST_FAULT = 2000


async def start(
    spec: Spec, binary: str | None, jailer: str | None, kernel: str | None, initrd: str | None, require_namespaces: bool
) -> Machine:
    binary = os.path.realpath(find_program(binary or "firecracker", _CURE))
    user = host.guest_id()
    if jailer and user is None:
        raise BackendUnavailable("Firecracker's jailer needs root. Run as root, or leave `jailer` out.")
    jailer = jailer and find_program(jailer, "The jailer comes with Firecracker.")
    plan = await Plan.for_spec(spec, await as_elf(await obtain_kernel(kernel, initrd)))
    async with _start_folder() as base:
        root = base / os.path.basename(binary) / _JAIL_ID / "root"  # where the jailer expects it
        _link_files(root, plan, user)
        if jailer:
            monitor = Monitor(*_jailed(jailer, binary, base, user), keep_root=True)
        else:
            monitor = Monitor(await own_namespaces(require_namespaces), [binary, "--api-sock", _API], folder=root)
        async with monitor.starting():
            machine = await _boot(monitor, root, plan)
    async with machine.starting():
        await machine.load(plan)
        await machine.release(spec)
    return machine


def _jailed(jailer: str, binary: str, base: Path, user: int | None) -> tuple[list[str], list[str]]:
    """The jailer's change of user clears the death signal, so a shell keeps it, as first in a PID namespace."""
    unshare = find_program("unshare", "Install util-linux.")
    return [unshare, "--pid", "--net", "--ipc", "--uts", "--kill-child"], [
        *("/bin/sh", "-c", '"$@"; exit', "sh"),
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
    with await _connect(root / _API, monitor) as api:
        for target, content in requests.items():
            await _put(api, target, content)
    with contextlib.ExitStack() as stack:
        channel = stack.enter_context(await _dial(root / _VSOCK, VSOCK_BASE + CHANNEL_PORT, monitor))
        control = await _dial(root / _VSOCK, VSOCK_BASE + CONTROL_PORT, monitor)
        stack.pop_all()
    return Machine("firecracker", monitor, channel, control)


def _link_files(root: Path, plan: Plan, user: int | None) -> None:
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


async def _connect(path: Path, monitor: Monitor) -> socket.socket:
    """Waits for the monitor to listen."""
    while not monitor.has_ended:
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError, BlockingIOError):
            return _connected(path)
        await asyncio.sleep(_RETRY_SECONDS)
    raise BackendUnavailable(f"Firecracker ended as it started. {_NEEDS}")


def _connected(path: Path) -> socket.socket:
    """Going through the folder's descriptor lifts the limit on the length of a socket's path."""
    line = socket.socket(socket.AF_UNIX)
    try:
        line.setblocking(False)
        folder = os.open(path.parent, os.O_PATH)
        try:
            line.connect(f"/proc/self/fd/{folder}/{path.name}")
        finally:
            os.close(folder)
    except OSError:
        line.close()
        raise
    return line


async def _put(api: socket.socket, target: str, content: Mapping[str, object]) -> None:
    loop, http = asyncio.get_running_loop(), h11.Connection(h11.CLIENT)
    body = json.dumps(content).encode()
    headers = [("Host", "localhost"), ("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
    request = http.send(h11.Request(method="PUT", target=target, headers=headers))
    await loop.sock_sendall(api, request + body)
    status, fault = 0, b""
    try:
        while len(fault) < _LONGEST_FAULT:
            event = http.next_event()
            if event is h11.NEED_DATA:
                http.receive_data(await loop.sock_recv(api, 4096))
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                fault += event.data
            else:
                break
    except h11.ProtocolError as error:
        raise BackendUnavailable(f"Firecracker gave no proper answer to PUT {target}: {error}.") from error
    if status != 204:
        raise BackendUnavailable(f"Firecracker refused PUT {target} with {status}: {one_line(fault)}. {_NEEDS}")


async def _dial(path: Path, port: int, monitor: Monitor) -> socket.socket:
    """Firecracker hangs up for as long as nothing in the VM listens on the port."""
    while True:
        with contextlib.ExitStack() as stack, contextlib.suppress(ConnectionError):
            line = stack.enter_context(await _connect(path, monitor))
            await asyncio.get_running_loop().sock_sendall(line, b"CONNECT %d\n" % port)
            if re.fullmatch(rb"OK \d+\n", await read_line(line)):
                stack.pop_all()
                return line
        await asyncio.sleep(_RETRY_SECONDS)
