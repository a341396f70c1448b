"""The caller's handle on a jail. There is one for each set of preloaded modules, for as long as it is in use."""

import asyncio
import contextlib
import functools
import marshal
import os
import signal
import socket
import sys
from collections.abc import Callable, Hashable

from stockade.backends.native import view
from stockade.backends.shared import anchor
from stockade.errors import BackendUnavailable, PolicyError
from stockade.jail.orders import (
    LONGEST_ORDER,
    Anchored,
    Filters,
    JailOrder,
    Progress,
    Refused,
    RemoveAtExit,
    SandboxOrder,
)
from stockade.linux import cgroups, descriptors, host, seccomp, syscalls_unsafe
from stockade.linux.descriptors import in_memory, remove_cgroup_tree
from stockade.protocol import bundle, wire
from stockade.protocol.messages import NotLoaded

_LOAD_TIMEOUT = 120
_IDLE_SECONDS = 120
_SECONDS_BETWEEN_WAKES = 1
_PROGRESS = wire.Reader[Progress](Progress)


class Jail:
    """Must be made on a thread that lasts: the kernel kills the anchor when the thread that started it ends."""

    def __init__(
        self,
        preload: tuple[str, ...],
        private_folders: tuple[str, ...],
        package_set: str | None,
        desktop: bool,
        programs: view.Programs,
    ) -> None:
        host.require_support()
        self.guest_id = host.guest_id()
        self.cgroups = cgroups.Tree()
        self.package_set = package_set
        view.look_again()
        self.view = view.describe(view.to_hide(private_folders), package_set, desktop, programs)
        self._identity = view.identity(self.view)
        self.has_stalled = False
        filters, env = Filters(**seccomp.filters()), view.environment(1, package_set)
        order = JailOrder(self.guest_id, self.view, filters, host.inotify_limits(), preload, env)
        self._launcher = cgroups.launcher()
        self._control_lock, self._helper_lock = asyncio.Lock(), asyncio.Lock()
        self._log = syscalls_unsafe.memfd_create("stockade-log")
        self._launch(order)
        self._waking = asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_WAKES, self._wake)

    def _launch(self, order: JailOrder) -> None:
        self._control, their_control = descriptors.message_pair()
        self._helper, their_helper = descriptors.message_pair()
        self._control.setblocking(False)
        self._helper.setblocking(False)
        given = [their_control.detach(), their_helper.detach(), in_memory(marshal.dumps(wire.to_plain(order)))]
        try:
            self._anchor = anchor.start(self._launcher, _bundle(), "stockade.jail.anchor", given, self._log)
        finally:
            descriptors.close_all(given)

    async def load(self) -> None:
        try:
            async with asyncio.timeout(_LOAD_TIMEOUT):
                anchored = await self._hear()
                assert isinstance(anchored, Anchored)
                host.map_ids(self._anchor.pid, as_root=self.guest_id is not None)
                self.cgroups = cgroups.plan(self._anchor.pid, bool(self._launcher))
                if not self._launcher:  # systemd removes a scope itself, once the mount helper has left it
                    await anchor.send_message(self._helper, RemoveAtExit(list(self.cgroups.folders.values())))
                cgroups.establish(self.cgroups, self._anchor.pid, anchored.mount_helper, bool(self._launcher))
                await anchor.send(self._control, b"!")
                await self._hear()
        except TimeoutError:
            raise BackendUnavailable(f"The fork server did not load in {_LOAD_TIMEOUT} s. Check `preload`.") from None
        except OSError as error:
            raise host.refusal(error.errno, str(error)) from error

    @property
    def is_usable(self) -> bool:
        """For new sandboxes."""
        is_alive = not self.has_stalled and not any(map(_has_hung_up, (self._control, self._helper)))
        return is_alive and view.identity(self.view) == self._identity

    def _wake(self) -> None:
        """Open sandboxes need the fork server, so a stop is undone. Their own processes are in other groups."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._anchor.pid, signal.SIGCONT)
        self._waking = asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_WAKES, self._wake)

    async def fetch(
        self, path: str, writable: bool, layers: str | None = None, is_for_guest: bool = True
    ) -> wire.Descriptor:
        guest_id = self.guest_id if is_for_guest else None
        return await anchor.fetch(self._helper, path, writable, guest_id, self._helper_lock, layers)

    async def request_sandbox(self, order: SandboxOrder) -> None:
        given: list[int] = []
        payload = wire.encode(order, given)
        if len(payload) > LONGEST_ORDER:
            raise PolicyError("paths: together with `mounts`, the names come to over 50 KB. List fewer folders.")
        async with self._control_lock:
            await anchor.send(self._control, payload, given)

    async def stop(self) -> None:
        """Ends the jail and every sandbox that came from it."""
        self._waking.cancel()
        for line in (self._control, self._helper):
            # Closing would not do, since a process that the caller forked may hold a copy.
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)
        for _ in range(100):
            if self._anchor.poll() is not None:
                break
            await asyncio.sleep(0.005)
        self._anchor.kill()
        self._anchor.wait()
        for tree in set(self.cgroups.folders.values()):
            remove_cgroup_tree(tree)
        self._control.close()
        self._helper.close()
        os.close(self._log)

    async def _hear(self) -> Progress:
        """Preloaded code can write the last of these messages, so its text is all that we take from it."""
        payload, given = await anchor.receive(self._control)
        descriptors.close_all(given)
        message: Progress = NotLoaded("it ended at once")
        with contextlib.suppress(wire.WireError):
            message = _PROGRESS.decode(payload)
        if isinstance(message, Refused):
            raise host.refusal(message.errno, str(message.problem))
        if isinstance(message, NotLoaded) and message.blames_preload:
            raise PolicyError(f"preload: {message.problem}")
        if isinstance(message, NotLoaded):
            log = os.pread(self._log, 2000, max(0, os.fstat(self._log).st_size - 2000)).decode(errors="replace")
            cure = _cure(f"{message.problem} {log}", as_root=self.guest_id is not None)
            raise BackendUnavailable(f"The sandbox's Python did not start: {message.problem}. {cure}\n{log}".rstrip())
        return message


def _cure(said: str, as_root: bool) -> str:
    if "shared object file" in said:
        cure = "Put the absolute path of that library's folder in LD_LIBRARY_PATH."
    else:
        cure = f"It needs IPython in the site-packages of {sys.executable}."
    return f"{cure} Under root, all users must be able to read those files (`chmod -R a+rX`)." if as_root else cure


def _has_hung_up(line: socket.socket) -> bool:
    try:
        return line.recv(1, socket.MSG_PEEK) == b""
    except BlockingIOError:
        return False
    except OSError:
        return True


@functools.cache
def _bundle() -> bytes:
    return bundle.pack(bundle.JAIL)


class Lease:
    """A jail that is loading or loaded, and a count of those who use it."""

    def __init__(self, cache: "JailCache", key: Hashable, jail: Jail) -> None:
        self._cache = cache
        self.key = key
        self.jail = jail
        self.loading = asyncio.create_task(jail.load())
        self.users = 0
        self.expiry: asyncio.TimerHandle | None = None

    @property
    def is_broken(self) -> bool:
        if not self.loading.done():
            return False
        return self.loading.cancelled() or bool(self.loading.exception()) or not self.jail.is_usable

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            delay = 0 if self.is_broken else _IDLE_SECONDS
            self.expiry = asyncio.get_running_loop().call_later(delay, self._cache.retire, self)


class JailCache:
    def __init__(self) -> None:
        self._current: dict[Hashable, Lease] = {}
        self._all: set[Lease] = set()
        self._stopping: set[asyncio.Task[None]] = set()

    async def lease(self, key: Hashable, create: Callable[[], Jail]) -> Lease:
        lease = self._current.get(key)
        if lease is None or lease.is_broken:
            if lease and not lease.users:
                self.retire(lease)
            lease = self._current[key] = Lease(self, key, create())
            self._all.add(lease)
        lease.users += 1
        if lease.expiry:
            lease.expiry.cancel()
        try:
            await asyncio.shield(lease.loading)
        except BaseException:
            lease.release()
            raise
        return lease

    def retire(self, lease: Lease) -> None:
        if lease not in self._all:
            return
        self._all.remove(lease)
        if self._current.get(lease.key) is lease:
            del self._current[lease.key]
        task = asyncio.create_task(_stop(lease))
        self._stopping.add(task)
        task.add_done_callback(self._stopping.discard)

    async def clear(self) -> None:
        for lease in list(self._all):
            self.retire(lease)
        await asyncio.gather(*self._stopping)


async def _stop(lease: Lease) -> None:
    lease.loading.cancel()
    with contextlib.suppress(asyncio.CancelledError, Exception):
        await lease.loading
    await lease.jail.stop()
