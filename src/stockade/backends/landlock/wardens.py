"""The caller's handle on a warden, and the folder in which that keeps its sandboxes."""

import asyncio
import contextlib
import fcntl
import functools
import glob
import itertools
import marshal
import os
import signal
import socket
import stat
import sysconfig
import tempfile
import time
from collections.abc import Sequence

from stockade import runtime
from stockade.backends.shared import anchor, layout, view
from stockade.backends.shared.packages import GUEST_PYTHON
from stockade.broker.folders import remove_tree
from stockade.errors import BackendUnavailable, CannotIsolate, PolicyError
from stockade.jail.orders import (
    BARE,
    DEVICES,
    LONGEST_ORDER,
    BrokerFilters,
    KeeperOrder,
    Refused,
    RemoveAtExit,
    WardenOrder,
)
from stockade.jail.rootfs import is_within
from stockade.linux import cgroups, descriptors, filters, host, seccomp, syscalls_unsafe
from stockade.protocol import bundle, wire
from stockade.protocol.messages import NotLoaded

_PREFIX = "stockade-walls-"
_LOAD_TIMEOUT = 120
_STOP_TIMEOUT = 10
# What the warden imports runs as the caller, with the caller's network, and a stranger's snapshot can name any module.
# So it imports only these, from the caller's own packages. With any other, each sandbox loads for itself, confined.
_LOADED_ONCE = frozenset(
    """matplotlib matplotlib.pyplot numpy numpy.random openpyxl pandas PIL.Image polars pyarrow scipy scipy.stats
    seaborn sklearn sympy torch""".split()  # noqa: SIM905
)
# An editable install adds a folder that the guest cannot list, on which pip would give up.
_ADD_PACKAGES = """import os, site, sys
for folder in {!a}:
    site.addsitedir(folder)
for folder in sys.path[:]:
    try:
        os.close(os.open(folder, os.O_DIRECTORY))
    except OSError as error:
        if isinstance(error, PermissionError):
            sys.path.remove(folder)
"""


class Warden:
    def __init__(
        self,
        preload: tuple[str, ...],
        private_folders: tuple[str, ...],
        package_set: str | None,
        programs: view.Programs,
        version: int,
    ) -> None:
        if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
            raise CannotIsolate("The landlock backend needs /proc, and a kernel built with CONFIG_PROC_CHILDREN.")
        view.look_again()
        self.version, self.has_stalled, self.cgroups = version, False, cgroups.Tree()
        self.may_load = not package_set and _LOADED_ONCE.issuperset(preload)
        self._package_set, self._users = package_set, host.guest_ids()
        packages = view.package_folders(package_set)
        trees, settings = view.readable(view.to_hide(private_folders), package_set, programs)
        self._trees, self._identity = trees, view.identity(trees)
        self.folder = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
        try:
            if package_set:  # the guardrails know a library's code by that name
                packages = [f"{self.folder}/site-packages"]
                os.symlink(package_set, packages[0])
            python = _make_python(self.folder, packages, package_set)
            self.capabilities = host.to_reach([*trees, self.folder]) if self._users else []
            readable = [*trees, *settings]
            tops = sorted({*(_top_of(path, self.folder) for path in readable), f"{self.folder}/python"})
            devices = list(filter(os.path.exists, DEVICES))
            env = self.environment(f"{self.folder}/own", 1)
            order = WardenOrder(
                self.folder,
                version,
                readable,
                tops,
                devices,
                self.capabilities,
                _filters(),
                packages,
                preload,
                self.may_load,
            )
            self._launch(python, order, {name: value for name, value in env.items() if name != "PYTHON_CPU_COUNT"})
        except BaseException:
            remove_tree(self.folder)
            raise
        self._names, self._sending = itertools.count(), asyncio.Lock()

    def _launch(self, python: str, order: WardenOrder, env: dict[str, str]) -> None:
        self._launcher = cgroups.launcher()
        self._log = syscalls_unsafe.memfd_create("stockade-log")
        self._control, theirs = descriptors.message_pair()
        self._control.setblocking(False)
        given = [theirs.detach(), descriptors.in_memory(marshal.dumps(wire.to_plain(order)))]
        command = ["/usr/bin/env", *(f"{name}={value}" for name, value in env.items()), f"{BARE}=1", python]
        try:
            self._process = anchor.start(self._launcher, _bundle(), "stockade.jail.warden", given, self._log, command)
        finally:
            descriptors.close_all(given)

    def environment(self, root: str, cpus: float) -> dict[str, str]:
        scripts = [f"{self._package_set}/bin"] if self._package_set else view.guest_python(None).scripts
        own = {"PATH": view.search_path(f"{self.folder}/python/bin", scripts, root), "TMPDIR": f"{root}/tmp"}
        return view.environment(cpus, self._package_set) | layout.base_environment(cpus, root) | own

    def new_place(self) -> tuple[str, int | None]:
        """A sandbox's folder, and its user where we are root."""
        return f"{self.folder}/{next(self._names)}", next(self._users) if self._users else None

    async def load(self) -> None:
        pid = self._process.pid
        try:
            async with asyncio.timeout(_LOAD_TIMEOUT):
                await runtime.in_thread(_sweep)
                await self._hear()
                self.cgroups = cgroups.plan(pid, bool(self._launcher))
                cgroups.establish(self.cgroups, pid, pid, bool(self._launcher))
                trees = [] if self._launcher else list(self.cgroups.folders.values())
                await anchor.send_message(self._control, RemoveAtExit(trees))
                await self._hear()
        except TimeoutError:
            raise BackendUnavailable(f"The fork server did not load in {_LOAD_TIMEOUT} s. Check `preload`.") from None

    @property
    def is_usable(self) -> bool:
        is_alive = not self.has_stalled and not anchor.has_hung_up(self._control)
        return is_alive and view.identity(self._trees) == self._identity and os.path.isdir(self.folder)

    async def request_sandbox(self, order: KeeperOrder) -> None:
        given: list[int] = []
        if len(payload := wire.encode(order, given)) > LONGEST_ORDER:
            raise PolicyError("paths: the names come to over 50 KB. List fewer folders.")
        async with self._sending:
            await anchor.send(self._control, payload, given)

    async def stop(self) -> None:
        """Ends it and every sandbox that came from it."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._process.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + _STOP_TIMEOUT
        while self._process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.002)
        self._process.kill()
        self._process.wait()
        remove_tree(self.folder)
        for tree in set(self.cgroups.folders.values()):
            descriptors.remove_cgroup_tree(tree)
        self._control.close()
        os.close(self._log)

    async def _hear(self) -> None:
        message = await anchor.hear(self._control)
        if isinstance(message, Refused):
            raise CannotIsolate(f"The landlock backend cannot isolate here ({message.problem}).")
        if isinstance(message, NotLoaded):
            raise anchor.not_loaded(message, self._log, as_root=False)


def _make_python(folder: str, packages: Sequence[str], package_set: str | None) -> str:
    """A virtual environment with the guest's packages, in which pip installs to the guest's home."""
    prefix = f"{folder}/python"
    own_packages = sysconfig.get_path("purelib", "venv", {"base": prefix})
    adding = f"{BARE!r} in os.environ or exec({_ADD_PACKAGES.format(list(packages))!a}, {{}})"
    files = {
        **(_scripts_of(package_set, f"{prefix}/bin") if package_set else {}),
        f"{prefix}/pyvenv.cfg": view.venv_settings(),
        f"{own_packages}/stockade.pth": f"import os, site; site.PREFIXES.clear(); {adding}\n".encode(),
        **view.launchers(f"{prefix}/bin/python", {"pip": "-m pip", "pip3": "-m pip"}, f"{prefix}/bin"),
    }
    for path in (own_packages, f"{prefix}/bin", f"{folder}/own/home/user", f"{folder}/own/tmp"):
        os.makedirs(path)
    for path, content in files.items():
        with open(path, "wb") as file:
            file.write(content)
        os.chmod(path, 0o755)
    for name in ("python", "python3"):
        os.symlink(view.base_executable(), f"{prefix}/bin/{name}")
    for path, _, _ in os.walk(folder):  # whatever the caller's umask
        os.chmod(path, 0o755)
    return f"{prefix}/bin/python"


def _scripts_of(package_set: str, folder: str) -> dict[str, bytes]:
    """They name an interpreter that only a guest with a root of its own has."""
    scripts = {}
    for path in glob.glob(f"{glob.escape(package_set)}/bin/*"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if (name := os.path.basename(path)) not in ("python", "python3") and file.read(2) == b"#!":
                text = file.read().replace(GUEST_PYTHON.encode(), os.fsencode(f"{folder}/python"), 1)
                scripts[f"{folder}/{name}"] = b"#!" + text
    return scripts


def _top_of(path: str, folder: str) -> str:
    """The outermost folder around `path` that holds nothing of what only the warden and the keepers may read."""
    kept_apart = (folder, "/proc", "/dev/pts", "/sys/fs")
    if is_within(folder, path):
        raise BackendUnavailable(f"Every sandbox may read {path}, so none can be kept there. Set TMPDIR to elsewhere.")
    while not any(is_within(each, os.path.dirname(path)) for each in kept_apart):
        path = os.path.dirname(path)
    return path


def _sweep() -> None:
    """Removes the folders of wardens that were killed together with their callers."""
    for path in glob.glob(f"{glob.escape(tempfile.gettempdir())}/{_PREFIX}*"):
        with contextlib.suppress(OSError):
            info = os.lstat(path)
            if (
                stat.S_ISDIR(info.st_mode)
                and info.st_uid == os.geteuid()
                and info.st_mtime < time.time() - 2 * _LOAD_TIMEOUT
            ):
                lock = os.open(path, os.O_RDONLY)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_tree(path)
                finally:
                    os.close(lock)


def _filters() -> BrokerFilters:
    shared, both = [seccomp.container_name(is_gvisor=False, has_ip=True), "shared with the host"], (False, True)
    guest = [[filters.program(seccomp.brokered_name(watched, pinned)) for pinned in both] for watched in both]
    return BrokerFilters([*map(filters.program, shared)], guest, filters.brokered_calls())


@functools.cache
def _bundle() -> bytes:
    return bundle.pack((*bundle.JAIL, "stockade.broker", "stockade.linux.watchdog"))
