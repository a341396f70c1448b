"""The caller's handle on one template and the jail processes around it."""

import asyncio
import contextlib
import functools
import marshal
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

from stockade import wire
from stockade.backends.native import anchoring, cgroups, host, seccomp, view, waiting
from stockade.backends.native.jail.porter import remove_cgroup_tree
from stockade.backends.native.jail.zygote import LONGEST_REQUEST
from stockade.errors import BackendUnavailable, PolicyError
from stockade.guest import bundle, descriptors, linux_unsafe
from stockade.guest.forking import in_memory
from stockade.policy import Mount

_JAIL = "stockade.backends.native.jail"
_LOAD_PATIENCE = 120


class Template:
    """Must be made on a thread that lasts: the kernel kills the anchor when the thread that started it ends."""

    def __init__(
        self, preload: tuple[str, ...], hidden: tuple[str, ...], package_set: str | None, desktop: bool
    ) -> None:
        host.require_support()
        self.guest_id = host.guest_id()
        self.cgroups = cgroups.Tree()
        self.package_set = package_set
        self.view = view.describe(hidden, package_set, desktop)
        config = {
            "guest_id": self.guest_id,
            "view": self.view,
            "filters": seccomp.filters(),
            "inotify": host.inotify_limits(),
            "preload": preload,
            "env": view.environment(1, package_set),
            "template_bundle": _bundle(),
        }
        self._launcher = cgroups.launcher()
        self._control_lock, self._porter_lock = asyncio.Lock(), asyncio.Lock()
        self._log = linux_unsafe.memfd_create("stockade-log")
        self._launch(config)

    def _launch(self, config: dict[str, Any]) -> None:
        self._control, their_control = descriptors.message_pair()
        self._porter, their_porter = descriptors.message_pair()
        self._control.setblocking(False)
        self._porter.setblocking(False)
        given = [their_control.detach(), their_porter.detach(), in_memory(marshal.dumps(config))]
        try:
            self._anchor = anchoring.start(self._launcher, _bundle(), f"{_JAIL}.anchor", given, self._log)
        finally:
            descriptors.close_all(given)

    async def load(self) -> None:
        try:
            async with asyncio.timeout(_LOAD_PATIENCE):
                porter = (await self._hear())["porter"]
                host.map_ids(self._anchor.pid, as_root=self.guest_id is not None)
                self.cgroups = cgroups.plan(self._anchor.pid, bool(self._launcher))
                if not self._launcher:  # systemd removes a scope itself, once the porter has left it
                    await waiting.send(self._porter, wire.dumps({"cgroups": list(self.cgroups.folders.values())}))
                cgroups.establish(self.cgroups, self._anchor.pid, porter, bool(self._launcher))
                await waiting.send(self._control, b"!")
                await self._hear()
        except TimeoutError:
            raise BackendUnavailable(f"The template did not load in {_LOAD_PATIENCE} s. Check `preload`.") from None
        except OSError as error:
            raise host.refusal(error.errno, str(error)) from error

    @property
    def is_alive(self) -> bool:
        return not any(map(_has_hung_up, (self._control, self._porter)))

    async def fetch(self, mount: Mount) -> int:
        return await anchoring.fetch(self._porter, mount.host, mount.writable, self.guest_id, self._porter_lock)

    async def request_sandbox(self, request: dict[str, Any], given: Sequence[int]) -> None:
        payload = wire.dumps(request)
        if len(payload) > LONGEST_REQUEST:
            raise PolicyError("paths: together with `mounts`, the names come to over 50 KB. List fewer folders.")
        async with self._control_lock:
            await waiting.send(self._control, payload, given)

    async def stop(self) -> None:
        """Ends the template and every sandbox that came from it."""
        for line in (self._control, self._porter):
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
        self._porter.close()
        os.close(self._log)

    async def _hear(self) -> dict[str, Any]:
        """Preloaded code can write the last of these messages, so its text is all that we take from it."""
        payload, given = await waiting.receive(self._control)
        descriptors.close_all(given)
        message: dict[str, Any] = {"problem": "it ended at once"}
        with contextlib.suppress(TypeError, ValueError):
            message = dict(wire.loads(payload))
        if "refused" in message:
            raise host.refusal(message["refused"], str(message.get("problem")))
        if "preload" in message:
            raise PolicyError(f"preload: {message['preload']}")
        if "problem" in message:
            log = os.pread(self._log, 2000, max(0, os.fstat(self._log).st_size - 2000)).decode(errors="replace")
            raise BackendUnavailable(
                f"The sandbox's Python did not start: {message['problem']}. It needs IPython in the site-packages "
                f"of {sys.executable}, and when Stockade runs as root, both must be readable by all users "
                f"(`chmod -R a+rX {sys.prefix}`).\n{log}".rstrip()
            )
        return message


def _has_hung_up(line: socket.socket) -> bool:
    try:
        return line.recv(1, socket.MSG_PEEK) == b""
    except BlockingIOError:
        return False
    except OSError:
        return True


@functools.cache
def _bundle() -> bytes:
    return bundle.pack(["stockade.wire", "stockade.guest", _JAIL])
