"""The container's first process, until the host has accepted its report. It uses the standard library alone."""

import contextlib
import os
from typing import Any, NamedTuple, NoReturn

from stockade.backends.shared import first_process
from stockade.protocol import wire

# Under gVisor only: room for the library that an old release needs, and for nothing else.
SHIM_FOLDER = "/opt/stockade/shim"


class ContainerOrder(NamedTuple):
    mounts: list[str]
    probes: list[str]  # a file to make in each writable mount, for the host to find
    shim: bytes | None  # that library, under gVisor


class SeenMount(NamedTuple):
    file: tuple[int, int] | None = None  # its device and inode
    times: tuple[int, int] | None = None  # of its last modification and its last change
    readable: bool = False
    writable: bool = False


class ContainerReport(NamedTuple):
    machine: str
    boot_id: str
    has_routes: bool
    has_capabilities: bool
    mounts: list[SeenMount]
    writable_mount_points: list[str]
    is_old_gvisor: bool


def main(plain: dict[str, Any]) -> NoReturn:
    from stockade.jail import standalone  # needs Linux, and any host imports this module for its messages

    mounts, probes, shim = wire.from_plain(ContainerOrder, plain)
    report = ContainerReport(
        machine=os.uname().machine,
        boot_id=first_process.read("/proc/sys/kernel/random/boot_id").strip(),
        has_routes=len(first_process.read("/proc/net/route").splitlines()) > 1,
        has_capabilities=first_process.has_capabilities(),
        mounts=[_look_at(path) for path in mounts],
        writable_mount_points=first_process.writable_mount_points(),
        is_old_gvisor=bool(shim) and _ls_fails(),
    )
    for probe in probes:
        with contextlib.suppress(OSError):
            os.close(os.open(probe, os.O_CREAT | os.O_EXCL, 0o600))
    try:
        order = first_process.send_report(report)
    finally:
        for probe in probes:
            with contextlib.suppress(OSError):
                os.unlink(probe)
    if shim:
        if report.is_old_gvisor and report.machine == "x86_64":
            order.settings.env["LD_PRELOAD"] = path = f"{SHIM_FOLDER}/statx.so"
            with open(path, "wb") as file:
                file.write(shim)
        os.chmod(SHIM_FOLDER, 0o555)
    standalone.run(order)


def _ls_fails() -> bool:
    """The engine does not tell gVisor's release, so we look for the symptom of an old one."""
    quiet = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in range(3)]
    try:
        return os.waitpid(os.posix_spawnp("ls", ["ls", "-ld", "/"], {}, file_actions=quiet), 0)[1] != 0
    except FileNotFoundError:
        return False


def _look_at(path: str) -> SeenMount:
    try:
        info = os.stat(path)
    except OSError:
        return SeenMount()
    readable = os.access(path, os.R_OK | (os.X_OK if os.path.isdir(path) else 0))
    return SeenMount(
        (info.st_dev, info.st_ino), (info.st_mtime_ns, info.st_ctime_ns), readable, os.access(path, os.W_OK)
    )
