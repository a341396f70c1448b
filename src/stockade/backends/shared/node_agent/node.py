"""The node's end. It arrives over the stream, and needs only the standard library and IPython there."""

import asyncio
import dataclasses
import os
import socket
import subprocess
from typing import Any, Literal, NoReturn

from stockade import home
from stockade.backends.base import Backend, Copy, Instance, Spec
from stockade.backends.shared import packages
from stockade.backends.shared.node_agent.protocol import (
    LONGEST_PROBLEM,
    AgentOrder,
    Killed,
    Multiplexer,
    NotStarted,
    SharedMount,
    Start,
    Started,
    Tunnel,
)
from stockade.errors import BackendUnavailable, CannotIsolate, PolicyError, StockadeError
from stockade.linux import cgroups
from stockade.policy.mounts import Mount, check_safe_to_mount
from stockade.protocol import wire

# A scheduler ends a job one process at a time. If we are next, the caller should hear that and not of a crash.
_HANG_UP_DELAY = 0.25
_KINDS: dict[type[Exception], Literal["policy", "isolation", "other"]] = {
    PolicyError: "policy",
    CannotIsolate: "isolation",
}


def run(backend: Backend, settings: dict[str, Any]) -> NoReturn:
    # Taken off the usual numbers, so that nothing which prints or inherits them can reach the stream.
    source, sink = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    order = wire.from_plain(AgentOrder, settings)
    home.state_folder, home.cache_folder = lambda: order.state_folder, lambda: order.cache_folder
    # A systemd scope would take the sandboxes out of the job's own cgroup.
    if cgroups.launcher():
        os.environ["STOCKADE_CGROUP"] = "none"
    was_dismissed = asyncio.run(_serve(backend, source, sink, order.silence))
    if order.if_abandoned and not was_dismissed:
        subprocess.run(order.if_abandoned, timeout=60, check=False)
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
    return await Node(backend, Multiplexer(reader, writer)).serve(silence)


class Node:
    def __init__(self, backend: Backend, mux: Multiplexer) -> None:
        self._mux = mux
        self._backend = backend
        self._sandboxes: dict[int, _NodeSandbox] = {}
        self._dismissed = asyncio.Event()

    async def serve(self, silence: float) -> bool:
        """Whether the caller dismissed us. Either way, no sandbox is left."""
        self._mux.send(wire.END, 0)
        endings = [self._mux.listen(self._deliver), self._mux.wait_for_silence(silence), self._dismissed.wait()]
        await asyncio.wait(map(asyncio.ensure_future, endings), return_when=asyncio.FIRST_COMPLETED)
        tasks = [sandbox.task for sandbox in self._sandboxes.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._backend.shut_down()
        return self._dismissed.is_set()

    def _deliver(self, kind: int, number: int, payload: bytes) -> None:
        if (kind, number) == (wire.END, 0):
            self._dismissed.set()
        elif number == 0:
            self._mux.send(wire.CONTROL, 0)
        elif kind == wire.OPEN:
            sandbox = self._sandboxes[number] = _NodeSandbox(self._mux, number, self._backend, payload)
            sandbox.task.add_done_callback(lambda _: self._sandboxes.pop(number))
        elif number in self._sandboxes:  # else it failed to start while this frame was on its way
            self._sandboxes[number].deliver(kind, payload)


class _NodeSandbox:
    """One sandbox, from the request for it until it is destroyed."""

    def __init__(self, mux: Multiplexer, number: int, backend: Backend, request: bytes) -> None:
        self._mux = mux
        self._number = number
        self._tunnel = Tunnel(mux, number)
        self._instance: Instance | None = None
        self._killed = Killed(0)
        self._unwanted = asyncio.Event()
        self.task = asyncio.create_task(self._run(backend, request))

    def deliver(self, kind: int, payload: bytes) -> None:
        if kind == wire.CONTROL:
            self._unwanted.set()
        elif self._instance:
            self._instance.expect_work()
            self._tunnel.deliver(kind, payload)

    async def _run(self, backend: Backend, request: bytes) -> None:
        try:
            self._instance = instance = await backend.start(await asyncio.to_thread(_rebuild_spec, request))
        except Exception as error:
            problem = (str(error) if isinstance(error, StockadeError) else repr(error))[:LONGEST_PROBLEM]
            self._mux.send(wire.FAIL, self._number, wire.encode(NotStarted(_KINDS.get(type(error), "other"), problem)))
            return
        try:
            started = Started(dict(instance.limits), instance.root, instance.weaknesses)
            self._mux.send(wire.EVENT, self._number, wire.encode(started))
            self._tunnel.before_sending = self._report_kills
            self._tunnel.on_hang_up = self._hung_up
            await self._tunnel.attach(instance.stream)
            await self._unwanted.wait()
        finally:
            self._unwanted.set()
            self._tunnel.abort()
            await instance.destroy()
            self._mux.send(wire.END, self._number)

    def _report_kills(self) -> None:
        """Sent before the guest's next bytes, so that the caller can check a memory kill that they claim."""
        if (
            self._instance
            and (now := Killed(self._instance.memory_kills(), self._instance.is_over_disk())) != self._killed
        ):
            self._killed = now
            self._mux.send(wire.EVENT, self._number, wire.encode(now))

    def _hung_up(self) -> None:
        def report() -> None:
            if not self._unwanted.is_set():
                self._report_kills()
                self._mux.send(wire.EOF, self._number)

        asyncio.get_running_loop().call_later(_HANG_UP_DELAY, report)


def _rebuild_spec(payload: bytes) -> Spec:
    """Checks, on this machine, whatever in it names a file."""
    start = wire.Reader[Start](Start).decode(payload)
    fields: dict[str, Any] = {key: tuple(each) if isinstance(each, list) else each for key, each in start.spec.items()}
    fields["copies"] = tuple(Copy("", guest, "", (), (), True) for guest in fields["copies"])
    spec = Spec(**fields)
    if spec.packages is not None and not packages.is_built(spec.packages):
        raise BackendUnavailable(
            f"packages: the node does not see the set in {home.cache_folder()}, or its Python differs from the "
            "caller's. Put STOCKADE_HOME on a shared file system, and use the same Python on both."
        )
    private = (*spec.private_folders, os.path.expanduser("~"))
    return dataclasses.replace(spec, mounts=tuple(map(_same_mount, start.mounts)), private_folders=private)


def _same_mount(shared: SharedMount) -> Mount:
    """The same path may name another folder here, as /tmp does. A shared one keeps its inode number."""
    mount = Mount(shared.host, shared.guest, shared.writable)
    try:
        is_same = mount.host == shared.host and os.stat(shared.host).st_ino == shared.inode
    except OSError:
        is_same = False
    if not is_same:
        raise BackendUnavailable(
            f"mounts: the node does not see {shared.host} as the caller does. Mount a folder on a shared file system, "
            "or copy the files in with files.upload()."
        )
    check_safe_to_mount(mount)  # a socket answers only on the machine that listens on it, so look again here
    return mount
