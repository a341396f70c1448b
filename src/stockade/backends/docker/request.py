"""The request that creates a container. This is security code: every wall is a line of it.

It is written out in full because docker-py's builder would add the proxy settings of the caller's configuration.
"""

from collections.abc import Mapping
from typing import Any

from stockade.backends.base import Spec
from stockade.backends.docker import mounts
from stockade.backends.docker.facts import Engine
from stockade.backends.shared import filters, handshake, layout, owners

CPU_PERIOD = 100_000
# Podman hands its own to every container, and they may hold a password.
_PROXY_SETTINGS = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
# Under gVisor the pids cgroup counts its own threads, and it dies when one is refused.
_GVISOR_THREADS, _GVISOR_THREADS_PER_PROCESS = 256, 4


def for_container(engine: Engine, spec: Spec, runtime: str | None, image: Mapping[str, Any]) -> dict[str, Any]:
    user = mounts.guest_user(engine, spec)
    volumes = (image.get("Config") or {}).get("Volumes") or ()
    pids = spec.processes
    if engine.is_gvisor(runtime):
        pids = _GVISOR_THREADS + _GVISOR_THREADS_PER_PROCESS * spec.processes
    host_config = {
        "Memory": spec.memory,
        "MemorySwap": spec.memory,
        "CpuPeriod": CPU_PERIOD,
        "CpuQuota": round(spec.cpus * CPU_PERIOD),
        "PidsLimit": pids,
        "NetworkMode": "none",
        "IpcMode": "private",
        "CgroupnsMode": "private",
        "ReadonlyRootfs": True,
        "Tmpfs": layout.tmpfs(spec, engine.kind, user, volumes, engine.is_gvisor(runtime)),
        "Mounts": [
            {"Type": "bind", "Source": each.host, "Target": each.guest, "ReadOnly": not each.writable}
            for each in spec.mounts
        ],
        "CapDrop": ["ALL"],
        "SecurityOpt": ["no-new-privileges"],
        "LogConfig": {"Type": "none"},
        "Init": False,
        "AutoRemove": True,
    }
    if runtime:
        host_config["Runtime"] = runtime
    if engine.kind == "docker" and engine.has_option("seccomp"):
        host_config["SecurityOpt"] = ["no-new-privileges", f"seccomp={filters.profile()}"]
    if engine.kind == "podman" and engine.is_rootless and spec.mounts:
        host_config["UsernsMode"] = f"keep-id:uid={user[0]},gid={user[1]}"
    return {
        "Image": image["Id"],
        "Entrypoint": handshake.COMMAND[:1],
        "Cmd": handshake.COMMAND[1:],
        "User": f"{user[0]}:{user[1]}",
        "WorkingDir": "/",
        "Hostname": "stockade",
        "Env": [f"{name}=" for setting in _PROXY_SETTINGS for name in (setting, setting.upper())],
        "Labels": owners.labels(),
        "Healthcheck": {"Test": ["NONE"]},
        "StopSignal": "SIGKILL",
        "Tty": False,
        **dict.fromkeys(("AttachStdin", "AttachStdout", "AttachStderr", "OpenStdin"), True),
        # With AutoRemove, this is what clears up after a killed owner: the guest exits when its stdin closes.
        "StdinOnce": True,
        "HostConfig": host_config,
    }
