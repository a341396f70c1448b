"""Finds a place for cgroups, without ever moving the caller, and makes one for each sandbox."""

import contextlib
import errno
import functools
import itertools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field

from stockade.errors import BackendUnavailable
from stockade.linux.descriptors import close_all, read_file, remove_cgroup_tree, write_file

_CONTROLLERS = ("memory", "cpu")
_PERIOD = 100_000
_TREE_NAME = re.compile(r"stockade-(\d+)-[0-9a-f]{8}")


@dataclass
class Cgroup:
    """One sandbox's cgroup: a folder per controller on v1, and the same folder for all on v2."""

    version: int
    folders: dict[str, str]
    _kills: int = 0

    def open_entrances(self) -> list[int]:
        """A process joins by writing "0" to each. On v1, `tasks` avoids the system-wide lock of `cgroup.procs`."""
        name = "tasks" if self.version == 1 else "cgroup.procs"
        opened: list[int] = []
        try:
            for folder in set(self.folders.values()):
                opened.append(os.open(f"{folder}/{name}", os.O_WRONLY))
        except OSError:  # the folders go with their jail, even as we open them
            close_all(opened)
            raise
        return opened

    def memory_kills(self) -> int:
        name = "memory.oom_control" if self.version == 1 else "memory.events"
        # It goes with its jail, even as we read, and that must not stop a teardown.
        with contextlib.suppress(OSError):
            words = read_file(f"{self.folders['memory']}/{name}").split()
            self._kills = int(words[words.index(b"oom_kill") + 1])
        return self._kills

    def remove(self) -> bool:
        """False while a process is still in it."""
        is_busy = False
        for folder in set(self.folders.values()):
            try:
                os.rmdir(folder)
            except OSError as error:
                is_busy |= error.errno == errno.EBUSY
        return not is_busy


@dataclass
class Tree:
    """The parent of one jail's cgroups. With no folders, this host gives us none."""

    version: int = 0
    folders: dict[str, str] = field(default_factory=dict)
    _names: "itertools.count[int]" = field(default_factory=itertools.count)

    def create(self, memory: int, cpus: float) -> Cgroup:
        name = str(next(self._names))
        cgroup = Cgroup(self.version, {controller: f"{top}/{name}" for controller, top in self.folders.items()})
        try:
            for folder in set(cgroup.folders.values()):
                os.mkdir(folder)
            if "memory" in cgroup.folders:
                self._limit_memory(cgroup.folders["memory"], memory)
            if "cpu" in cgroup.folders:
                self._limit_cpu(cgroup.folders["cpu"], max(1000, round(cpus * _PERIOD)))
        except OSError:
            cgroup.remove()
            raise
        return cgroup

    def _limit_memory(self, folder: str, memory: int) -> None:
        write_file(f"{folder}/{'memory.limit_in_bytes' if self.version == 1 else 'memory.max'}", b"%d" % memory)
        with contextlib.suppress(FileNotFoundError):  # a kernel that does not count swap
            if self.version == 1:
                write_file(f"{folder}/memory.memsw.limit_in_bytes", b"%d" % memory)
            else:
                write_file(f"{folder}/memory.swap.max", b"0")

    def _limit_cpu(self, folder: str, quota: int) -> None:
        if self.version == 2:
            write_file(f"{folder}/cpu.max", b"%d %d" % (quota, _PERIOD))
            return
        try:
            write_file(f"{folder}/cpu.cfs_quota_us", b"%d" % quota)
        except OSError as error:
            # v1 refuses a quota above an ancestor's, and then that stricter one holds.
            if error.errno != errno.EINVAL:
                raise


def launcher() -> list[str]:
    """A command prefix that starts a jail in a delegated systemd scope, where that is the way to cgroups."""
    if os.environ.get("STOCKADE_CGROUP") or "memory" in _own_folders(os.getpid()):
        return []
    return list(_systemd_scope_command())


def plan(anchor: int, in_scope: bool) -> Tree:
    """Names the folders without making them, so that the mount helper can be told first."""
    name = f"stockade-{os.getpid()}-{os.urandom(4).hex()}"
    own = _own_folders(anchor)
    chosen = os.environ.get("STOCKADE_CGROUP")
    if chosen == "none":
        return Tree()
    if parent := chosen or (own.get("") if in_scope else None):
        try:
            with open(f"{parent}/cgroup.controllers") as file:
                available = file.read().split()
        except OSError as error:
            raise _unusable(parent, error) from error
        return Tree(2, {each: f"{parent}/{name}" for each in _CONTROLLERS if each in available})
    usable = [each for each in _CONTROLLERS if each in own and os.access(own[each], os.W_OK)]
    if "cpu" in usable and not os.path.exists(f"{own['cpu']}/cpu.cfs_quota_us"):
        usable.remove("cpu")
    return Tree(1, {each: f"{own[each]}/{name}" for each in usable})


def establish(tree: Tree, anchor: int, mount_helper: int, in_scope: bool) -> None:
    for top in set(tree.folders.values()):
        try:
            _sweep(os.path.dirname(top))
            os.mkdir(top)
            if tree.version == 2:
                _prepare_v2(tree, top, [anchor, mount_helper] if in_scope else [anchor])
            elif top == tree.folders.get("memory"):
                # Both are inherited, and a paused or swapped-out hog would be worse than a killed one.
                write_file(f"{top}/memory.oom_control", b"0")
                write_file(f"{top}/memory.swappiness", b"0")
        except OSError as error:
            raise _unusable(os.path.dirname(top), error) from error


def _prepare_v2(tree: Tree, top: str, residents: list[int]) -> None:
    """A cgroup with processes cannot have limited children, and a process may move only within its own tree."""
    os.mkdir(f"{top}/jail")
    for pid in residents:
        write_file(f"{top}/jail/cgroup.procs", b"%d" % pid)
    for folder in (os.path.dirname(top), top):
        write_file(f"{folder}/cgroup.subtree_control", " ".join(f"+{each}" for each in tree.folders).encode())


def _unusable(parent: str, error: OSError) -> BackendUnavailable:
    return BackendUnavailable(
        f"Cannot make cgroups under {parent}: {error.strerror}. Set STOCKADE_CGROUP to a cgroup v2 folder that "
        "is delegated to you and holds no process, or to `none` to have the limits watched instead."
    )


def _sweep(parent: str) -> None:
    """Removes the trees of owners that died together with their mount helper."""
    for name in os.listdir(parent):
        if (match := _TREE_NAME.fullmatch(name)) and not os.path.exists(f"/proc/{match[1]}"):
            remove_cgroup_tree(f"{parent}/{name}")


def _own_folders(pid: int) -> dict[str, str]:
    """The process's cgroup folder by v1 controller, and under "" its v2 folder."""
    try:
        with open(f"/proc/{pid}/cgroup") as file:
            lines = [line.rstrip("\n").split(":", 2) for line in file]
    except FileNotFoundError:
        return {}
    paths = {controller: path for _, controllers, path in lines for controller in controllers.split(",")}
    folders = {}
    with open("/proc/self/mountinfo", errors="surrogateescape") as file:
        for line in file:
            mount, _, filesystem = line.partition(" - ")
            root, mount_point = mount.split()[3:5]
            kind, *_, options = filesystem.split()
            for controller in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, []):
                path = paths.get(controller)
                if path and (path + "/").startswith(root.rstrip("/") + "/"):
                    folders[controller] = os.path.normpath(f"{mount_point}/{os.path.relpath(path, root)}")
    return folders


@functools.cache
def _systemd_scope_command() -> tuple[str, ...]:
    program, env = shutil.which("systemd-run"), shutil.which("env")
    if not (program and env and os.path.isdir("/run/systemd/system")):
        return ()
    user = ("--user",) if os.geteuid() else ()
    command = (program, *user, "--scope", "--quiet", "--collect", "--property=Delegate=yes", "--", env, "-i")
    try:
        subprocess.run([*command, env], stdin=subprocess.DEVNULL, capture_output=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    return command
