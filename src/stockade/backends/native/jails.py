"""The caller's handle on a jail. There is one for each set of preloaded modules, for as long as it is in use."""

import asyncio
import contextlib
import functools
import marshal
import os
import signal
import socket

from stockade.backends.shared import anchor, view
from stockade.errors import BackendUnavailable, PolicyError
from stockade.jail.orders import (
    LONGEST_ORDER,
    Anchored,
    Filters,
    JailOrder,
    Loads,
    Progress,
    Refused,
    RemoveAtExit,
    SandboxOrder,
)
from stockade.linux import cgroups, descriptors, filters, host, syscalls_unsafe
from stockade.linux.descriptors import remove_cgroup_tree
from stockade.protocol import bundle, wire
from stockade.protocol.messages import NotLoaded

_LOAD_TIMEOUT = 120
_SECONDS_BETWEEN_WAKES = 1


class Jail:
    """Must be made on a thread that lasts: the kernel kills the anchor when the thread that started it ends."""

    def __init__(
        self,
        loads: Loads,
        private_folders: tuple[str, ...],
        package_set: str | None,
        desktop: bool,
        programs: view.Programs,
    ) -> None:
        host.require_support()
        self.guest_id = host.guest_id()
        self.cgroups = cgroups.Tree()
        self.package_set = package_set
        self._loads, self._private_folders, self._desktop, self._programs = loads, private_folders, desktop, programs
        self.has_stalled = self._has_loaded = False
        self._launcher = cgroups.launcher()
        self._control_lock, self._helper_lock = asyncio.Lock(), asyncio.Lock()
        self._log = syscalls_unsafe.memfd_create("stockade-log")
        self._order = os.fdopen(syscalls_unsafe.memfd_create("stockade-order"), "wb")
        try:
            self._launch()
        except BaseException:
            os.close(self._log)
            raise
        self._waking = asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_WAKES, self._wake)

    def _launch(self) -> None:
        self._control, their_control = descriptors.message_pair()
        self._helper, their_helper = descriptors.message_pair()
        self._control.setblocking(False)
        self._helper.setblocking(False)
        with their_control, their_helper:
            given = [their_control.fileno(), their_helper.fileno(), self._order.fileno()]
            code = _bundle(with_python=self._loads.use != "commands")
            self._anchor = anchor.start(self._launcher, code, "stockade.jail.anchor", given, self._log)

    def _write_order(self) -> None:
        """While the anchor's Python starts, on another core."""
        view.look_again()
        self.view = view.describe(view.to_hide(self._private_folders), self.package_set, self._desktop, self._programs)
        self._identity = view.identity(self.view.binds.values())
        programs, env = Filters(*map(filters.program, Filters._fields)), view.environment(1, self.package_set)
        order = JailOrder(self.guest_id, self.view, programs, host.inotify_limits(), self._loads, env)
        with self._order:
            self._order.write(marshal.dumps(wire.to_plain(order)))
            self._order.seek(0)

    async def load(self) -> None:
        self._write_order()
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
                self._has_loaded = True
        except TimeoutError:
            raise BackendUnavailable(f"The fork server did not load in {_LOAD_TIMEOUT} s. Check `preload`.") from None
        except OSError as error:
            raise host.refusal(error.errno, str(error)) from error

    @property
    def is_usable(self) -> bool:
        """For new sandboxes."""
        is_alive = not self.has_stalled and not any(map(anchor.has_hung_up, (self._control, self._helper)))
        return is_alive and view.identity(self.view.binds.values()) == self._identity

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
        for _ in range(500 if self._has_loaded else 0):  # one that still loads is not listening
            if self._anchor.poll() is not None:
                break
            await asyncio.sleep(0.001)
        self._anchor.kill()
        self._anchor.wait()
        for tree in set(self.cgroups.folders.values()):
            remove_cgroup_tree(tree)
        self._control.close()
        self._helper.close()
        self._order.close()
        os.close(self._log)

    async def _hear(self) -> Progress:
        message = await anchor.hear(self._control)
        if isinstance(message, Refused):
            raise host.refusal(message.errno, str(message.problem))
        if isinstance(message, NotLoaded):
            raise anchor.not_loaded(message, self._log, as_root=self.guest_id is not None)
        return message


@functools.cache
def _bundle(with_python: bool) -> bytes:
    return bundle.pack(bundle.JAIL, without=() if with_python else ("stockade.guest.python",))
