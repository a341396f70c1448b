"""The node's end. It arrives in a parcel, and needs only the standard library, IPython and libseccomp there."""

import asyncio
import os
import socket
import subprocess
from typing import Any, NoReturn

from stockade import home
from stockade.backends.base import Backend, Instance
from stockade.backends.shared.node_agent import specs
from stockade.backends.shared.node_agent.link import Lane, Link
from stockade.errors import CannotIsolate, PolicyError, StockadeError
from stockade.linux import cgroups
from stockade.protocol import wire

# A scheduler ends a job one process at a time. If we are next, the caller should hear that and not of a crash.
_HANG_UP_DELAY = 0.25
_KINDS: dict[type[Exception], str] = {PolicyError: "policy", CannotIsolate: "isolation"}


def run(backend: Backend, settings: dict[str, Any]) -> NoReturn:
    # Taken off the usual numbers, so that nothing which prints or inherits them can reach the stream.
    source, sink = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    state, cache = settings["folders"]
    home.state_folder, home.cache_folder = lambda: state, lambda: cache
    # A systemd scope would take the sandboxes out of the job's own cgroup.
    if cgroups.launcher():
        os.environ["STOCKADE_CGROUP"] = "none"
    was_dismissed = asyncio.run(_serve(backend, source, sink, settings["silence"]))
    if settings["if_abandoned"] and not was_dismissed:
        subprocess.run(settings["if_abandoned"], timeout=60, check=False)
    os._exit(0)


async def _serve(backend: Backend, source: int, sink: int, silence: float) -> bool:
    if os.path.sameopenfile(source, sink):  # asyncio would take data on such a "pipe" as a sign that it has closed
        reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=source), limit=wire.WINDOW)
    else:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(wire.WINDOW)
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(source, "rb", 0))
        transport, protocol = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), os.fdopen(sink, "wb", 0)
        )
        writer = asyncio.StreamWriter(transport, protocol, None, loop)
    return await Host(backend, Link(reader, writer)).serve(silence)


class Host:
    def __init__(self, backend: Backend, link: Link) -> None:
        self._link = link
        self._backend = backend
        self._tenants: dict[int, _Tenant] = {}
        self._dismissed = asyncio.Event()

    async def serve(self, silence: float) -> bool:
        """Whether the caller said goodbye. Either way, no sandbox is left."""
        self._link.send(wire.END, 0)
        endings = [self._link.listen(self._deliver), self._link.wait_for_silence(silence), self._dismissed.wait()]
        await asyncio.wait(map(asyncio.ensure_future, endings), return_when=asyncio.FIRST_COMPLETED)
        lives = [tenant.life for tenant in self._tenants.values()]
        for life in lives:
            life.cancel()
        await asyncio.gather(*lives, return_exceptions=True)
        await self._backend.shut_down()
        return self._dismissed.is_set()

    def _deliver(self, kind: int, number: int, payload: bytes) -> None:
        if (kind, number) == (wire.END, 0):
            self._dismissed.set()
        elif number == 0:
            self._link.send(wire.CONTROL, 0)
        elif kind == wire.OPEN:
            tenant = self._tenants[number] = _Tenant(self._link, number, self._backend, payload)
            tenant.life.add_done_callback(lambda _: self._tenants.pop(number))
        elif number in self._tenants:  # else it failed to start while this frame was on its way
            self._tenants[number].deliver(kind, payload)


class _Tenant:
    """One sandbox, from the request for it until it is destroyed."""

    def __init__(self, link: Link, number: int, backend: Backend, request: bytes) -> None:
        self._link = link
        self._number = number
        self._lane = Lane(link, number)
        self._instance: Instance | None = None
        self._kills = 0
        self._unwanted = asyncio.Event()
        self.life = asyncio.create_task(self._live(backend, request))

    def deliver(self, kind: int, payload: bytes) -> None:
        if kind == wire.CONTROL:
            self._unwanted.set()
        elif self._instance:
            self._instance.expect_work()
            self._lane.deliver(kind, payload)

    async def _live(self, backend: Backend, request: bytes) -> None:
        try:
            self._instance = instance = await backend.start(await asyncio.to_thread(specs.rebuild, request))
        except Exception as error:
            kind = _KINDS.get(type(error), "other")
            message = str(error) if isinstance(error, StockadeError) else repr(error)
            self._link.send(wire.FAIL, self._number, wire.dumps({"kind": kind, "message": message[:5000]}))
            return
        try:
            self._link.send(wire.EVENT, self._number, wire.dumps({"event": "started", "limits": dict(instance.limits)}))
            self._lane.before_sending = self._report_kills
            self._lane.on_hang_up = self._hung_up
            await self._lane.attach(instance.stream)
            await self._unwanted.wait()
        finally:
            self._unwanted.set()
            self._lane.abort()
            await instance.destroy()
            self._link.send(wire.END, self._number)

    def _report_kills(self) -> None:
        """Ahead of the guest's own words, so that the caller can judge them."""
        if self._instance and (kills := self._instance.memory_kills()) != self._kills:
            self._kills = kills
            self._link.send(wire.EVENT, self._number, wire.dumps({"event": "killed", "count": kills}))

    def _hung_up(self) -> None:
        def report() -> None:
            if not self._unwanted.is_set():
                self._report_kills()
                self._link.send(wire.EOF, self._number)

        asyncio.get_running_loop().call_later(_HANG_UP_DELAY, report)
