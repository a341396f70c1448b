"""Runs first in the container: reports what the engine really built, and waits for the host's word to go on.

This is guest code, so it takes nothing from the host side.
"""

import contextlib
import os
from typing import Any, NoReturn

from stockade.backends.shared import surroundings
from stockade.jail import standalone
from stockade.jail.orders import Standalone
from stockade.protocol import wire

_GO_ON = b"+"


def main(settings: dict[str, Any]) -> NoReturn:
    order = wire.from_plain(Standalone, settings["order"])
    probes = [f"{path}/{settings['probe']}" for path, writable in settings["mounts"] if writable]
    report: dict[str, Any] = {
        "machine": os.uname().machine,
        "boot": surroundings.read("/proc/sys/kernel/random/boot_id").strip(),
        "routes": surroundings.read("/proc/net/route").splitlines()[1:],
        "capabilities": surroundings.capabilities(),
        "mounts": [_look_at(path) for path, _ in settings["mounts"]],
        "is_old_gvisor": bool(settings["shim"]) and _ls_fails(),
        "writable_mount_points": surroundings.writable_mount_points(),
    }
    for probe in probes:
        with contextlib.suppress(OSError):
            os.close(os.open(probe, os.O_CREAT | os.O_EXCL, 0o600))
    try:
        os.write(1, wire.dumps(report) + b"\n")
        word = os.read(0, 1)
    finally:
        for probe in probes:
            with contextlib.suppress(OSError):
                os.unlink(probe)
    if word != _GO_ON:
        os._exit(1)
    if report["is_old_gvisor"] and report["machine"] == "x86_64":
        _mend_statx(order.settings.env, *settings["shim"])
    if settings["shim"]:
        os.chmod(settings["shim"][0], 0o555)
    standalone.run(order._replace(filters=[settings["programs"][report["machine"]]]))


def _ls_fails() -> bool:
    """The engine does not tell gVisor's release, so we look for the symptom of an old one."""
    quiet = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in range(3)]
    try:
        return os.waitpid(os.posix_spawnp("ls", ["ls", "-ld", "/"], {}, file_actions=quiet), 0)[1] != 0
    except FileNotFoundError:
        return False


def _mend_statx(env: dict[str, str], folder: str, library: bytes) -> None:
    env["LD_PRELOAD"] = f"{folder}/statx.so"
    with open(env["LD_PRELOAD"], "wb") as file:
        file.write(library)


def _look_at(path: str) -> dict[str, Any]:
    try:
        info = os.stat(path)
    except OSError:
        return {"file": None, "times": None, "readable": False, "writable": False}
    return {
        "file": [info.st_dev, info.st_ino],
        "times": [info.st_mtime_ns, info.st_ctime_ns],
        "readable": os.access(path, os.R_OK | (os.X_OK if os.path.isdir(path) else 0)),
        "writable": os.access(path, os.W_OK),
    }
