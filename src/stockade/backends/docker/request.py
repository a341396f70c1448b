"""The request that creates a container, and the checks on its mounts. This is security code.

The request is written out in full because docker-py's builder would add the proxy settings of the caller's
configuration. The engine looks a mount's path up on its own machine, which may not be ours.
"""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from stockade.backends.base import Spec
from stockade.backends.docker.api import Engine
from stockade.backends.docker.inside import SHIM_FOLDER, ContainerReport
from stockade.backends.shared import handshake, layout, owners
from stockade.backends.shared.engine import usual_places
from stockade.errors import BackendUnavailable, PolicyError
from stockade.linux import filters
from stockade.policy import Mount
from stockade.protocol.wire import GUEST_ID

# Podman makes these writable on a read-only root, and both engines leave /dev/mqueue so.
_TO_COVER = {"docker": ("/dev/mqueue",), "podman": ("/dev/mqueue", "/run", "/var/tmp")}
_EMPTY = "ro,size=65536,mode=755"
_CPU_PERIOD = 100_000
# Podman hands its own to every container, and they may hold a password.
_PROXY_SETTINGS = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
# Under gVisor the pids cgroup counts its own threads, and it dies when one is refused.
_GVISOR_THREADS, _GVISOR_THREADS_PER_PROCESS = 256, 4
_COPY_INSTEAD = "Copy the files with files.upload() and files.download() instead."


def for_container(engine: Engine, spec: Spec, runtime: str | None, image: Mapping[str, Any]) -> dict[str, Any]:
    user = _guest_user(engine, spec)
    volumes = (image.get("Config") or {}).get("Volumes") or ()
    is_gvisor = engine.is_gvisor(runtime)
    pids = _GVISOR_THREADS + _GVISOR_THREADS_PER_PROCESS * spec.processes if is_gvisor else spec.processes
    host_config = {
        "Memory": spec.memory,
        "MemorySwap": spec.memory,
        "CpuPeriod": _CPU_PERIOD,
        "CpuQuota": round(spec.cpus * _CPU_PERIOD),
        "PidsLimit": pids,
        "NetworkMode": "none",
        "IpcMode": "private",
        "CgroupnsMode": "private",
        "ReadonlyRootfs": True,
        "Tmpfs": _tmpfs(spec, engine.kind, user, volumes, is_gvisor),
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
    # The supervisor answers DNS, and stands in for allowed hosts. Each engine sees to one half by itself.
    if engine.kind == "docker":
        host_config |= {"Dns": ["127.0.0.1"], "DnsSearch": ["."]}
    elif not is_gvisor:
        host_config["Sysctls"] = {"net.ipv4.ip_unprivileged_port_start": "0"}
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


def _tmpfs(spec: Spec, kind: str, user: tuple[int, int], volumes: Iterable[str], is_gvisor: bool) -> dict[str, str]:
    """One for each folder, since an engine cannot show parts of one at several places.

    `volumes` are the image's, which would otherwise be writable, unlimited and on the engine's disk.
    """
    owned, inodes, empty = f"uid={user[0]},gid={user[1]}", f",nr_inodes={spec.most_files}", _EMPTY
    if kind == "podman":
        owned, inodes, empty = "notmpcopyup,U", "", f"{empty},notmpcopyup"
    writable = f"rw,exec,nosuid,nodev,{owned},size={spec.room_for_files}{inodes}"
    covered = {"/workspace", *_TO_COVER[kind], *(str(PurePosixPath("/", volume)) for volume in volumes)}
    shim = {SHIM_FOLDER: f"rw,exec,nosuid,nodev,{owned},size=4096,mode=755"} if is_gvisor else {}
    return {
        **shim,
        **dict.fromkeys(sorted(covered - {mount.guest for mount in spec.mounts}), empty),
        # Owned, since some runtimes give a tmpfs the mode of the folder that it covers.
        **dict.fromkeys(layout.closed_folders(spec), f"{_EMPTY},{owned}"),
        **{folder: f"{writable},mode={1777 if folder == '/tmp' else 755}" for folder in layout.writable_folders(spec)},
    }


def _guest_user(engine: Engine, spec: Spec) -> tuple[int, int]:
    """An engine run by root passes ids straight through, so to use the caller's files the guest takes their ids."""
    if sys.platform == "linux" and spec.mounts and not engine.is_rootless and os.geteuid():
        return os.geteuid(), os.getegid() or GUEST_ID
    return GUEST_ID, GUEST_ID


def check_mounts(engine: Engine, spec: Spec) -> None:
    places = (engine.endpoint, *usual_places("docker"), *usual_places("podman"))
    sockets = [os.path.realpath(place.socket_path) for place in places if place.socket_path]
    for mount in spec.mounts:
        # Even one that is not there now: an engine that starts later would put it there.
        for path in sockets:
            if Path(path).is_relative_to(mount.host):
                raise PolicyError(
                    f"mounts: {mount.host} would show {path}, a container engine's socket, which gives control of "
                    "the host. Mount a narrower folder."
                )
        if mount.writable and sys.platform != "win32" and os.geteuid() == 0:
            _refuse(
                engine,
                mount,
                "what the guest writes there could not belong to the caller, since the caller is root and the guest "
                "never is. Run as a plain user, or use the native backend.",
            )
        # Podman joins the fields into one string and splits it again.
        if engine.kind == "podman" and set(',"\n') & set(mount.host + mount.guest):
            _refuse(engine, mount, "its paths have a comma, a quote or a line break. Rename them.")
        _check_mount_point(engine, mount, spec.mounts)
    if engine.kind == "podman" and any(":" in path for path in (*(spec.paths or ()), *(m.guest for m in spec.mounts))):
        raise BackendUnavailable("Podman cannot take a colon in `paths` or in the guest path of `mounts`. Rename it.")
    if engine.kind == "podman" and any(":" in folder for folder in layout.writable_folders(spec)):
        raise BackendUnavailable("Podman cannot take a colon in the path of `project`, or of another copy. Rename it.")


def stat_mounts(mounts: Sequence[Mount]) -> list[os.stat_result]:
    return [_stat_without_links(mount.host) for mount in mounts]


def _stat_without_links(path: str) -> os.stat_result:
    """Part by part, so that a link which is swapped in for a moment is never followed."""
    if os.stat not in os.supports_dir_fd:  # Windows
        return os.stat(path)
    *parents, name = PurePosixPath(path).parts
    folder = None
    try:
        for part in parents:
            inner = os.open(part, getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            if folder is not None:
                os.close(folder)
            folder = inner
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    finally:
        if folder is not None:
            os.close(folder)


def check_seen_mounts(
    engine: Engine, mounts: Sequence[Mount], before: Sequence[os.stat_result], report: ContainerReport, probe: str
) -> None:
    """`report` is the container's, made after `before`, and before it has run anything that we did not send."""
    for mount, earlier, now, seen in zip(mounts, before, stat_mounts(mounts), report.mounts, strict=True):
        # The engine follows links, and another sandbox with a writable mount could have put one on the way.
        if os.path.realpath(mount.host) != mount.host:
            _refuse(engine, mount, "it has become a link since it was checked.")
        if report.boot_id and report.boot_id == owners.boot_id():
            is_same = seen.file == (now.st_dev, now.st_ino)
        else:
            # Through a local VM's file sharing, or gVisor, only the times survive. No copy can keep a change time.
            is_local = engine.endpoint.url.startswith(("unix://", "npipe://"))
            is_same = is_local and seen.times in [(each.st_mtime_ns, each.st_ctime_ns) for each in (earlier, now)]
        # On one kernel the inode settles it. The probe is looked up by path, which a link could steer.
        if not is_same and (report.boot_id == owners.boot_id() or not _is_ours(mount, probe)):
            _refuse(engine, mount, f"the engine does not see the same file at that path as we do. {_COPY_INSTEAD}")
        if not seen.readable:
            _refuse(engine, mount, f"the guest's user may not read it. Let others read it. {_COPY_INSTEAD}")
        if mount.writable and not (seen.writable and (os.path.isfile(mount.host) or _is_ours(mount, probe))):
            _refuse(
                engine,
                mount,
                "the guest cannot write there as the caller. Check that you may write there; rootless Docker and "
                f"userns-remap cannot give the guest your id, but rootless Podman can. {_COPY_INSTEAD}",
            )
    for path in report.writable_mount_points:
        outer = [mount for mount in mounts if PurePosixPath(path).is_relative_to(mount.guest)]
        if outer and not outer[-1].writable:
            _refuse(engine, outer[-1], f"the file system at {path!r} would stay writable. Mount a folder without one.")


def _is_ours(mount: Mount, probe: str) -> bool:
    """Whether the file that the guest has just made is here, and the caller's."""
    try:
        owner = os.lstat(os.path.join(mount.host, probe)).st_uid
    except OSError:
        return False
    return sys.platform == "win32" or owner == os.geteuid()


def _check_mount_point(engine: Engine, mount: Mount, mounts: Sequence[Mount]) -> None:
    """The engine would follow a link that an earlier guest left, or make the folder as root."""
    guest = PurePosixPath(mount.guest)
    if outer := [each for each in mounts if each is not mount and guest.is_relative_to(each.guest)]:
        point = str(Path(outer[-1].host, guest.relative_to(outer[-1].guest)))
        if os.path.realpath(point) != point or not os.path.exists(point):
            _refuse(engine, mount, f"{guest} is inside another mount, so it must exist there and not be a link.")


def _refuse(engine: Engine, mount: Mount, why: str) -> NoReturn:
    raise BackendUnavailable(f"mounts: {engine.title} cannot mount {mount.host}: {why}")
