"""The caller's end: sends the code ahead, then starts and destroys sandboxes on the node.

What a node says is believed no more than what a guest says.
"""

import asyncio
import contextlib
import functools
import os
import re
from collections.abc import Awaitable, Callable

from stockade import home, runtime
from stockade.backends.base import Instance, Spec
from stockade.backends.shared import handshake, layout, packages, streams
from stockade.backends.shared.arguments import one_line
from stockade.backends.shared.node_agent.protocol import (
    AgentOrder,
    Killed,
    Multiplexer,
    NotStarted,
    SharedMount,
    Start,
    Started,
    Tunnel,
)
from stockade.errors import BackendUnavailable, CannotIsolate, CloseReason, PolicyError, SandboxClosed, StockadeError
from stockade.protocol import bundle, wire
from stockade.protocol.channel import parse

# What runs on the node, with the stream on stdin and stdout.
COMMAND = ("python", "-I", "-Xutf8", "-c", bundle.REMOTE_BOOTSTRAP)
SILENCE = 120.0

_MODULES = (
    *bundle.JAIL,
    *(
        f"stockade.{name}"
        for name in ("errors", "home", "linux", "open_files", "policy", "runtime", "backends.base", "backends.native")
    ),
    *(
        f"stockade.backends.shared.{name}"
        for name in (
            *("anchor", "arguments", "desktops", "first_process", "interpreter", "layout", "leases", "limits"),
            *("fonts", "packages", "size", "view"),
        )
    ),
    *(f"stockade.backends.shared.node_agent.{name}" for name in ("node", "protocol")),
)
_FOR_LANDLOCK = ("stockade.backends.landlock", "stockade.backends.shared.handshake", "stockade.broker")
_START_TIMEOUT = 180
_END_TIMEOUT = 30
_WORD = re.compile("[ -~]{0,60}")
_ROOT = re.compile(r"(/[\w-]+)*", re.ASCII)
_NO_FOLDERS = ("/nonexistent", "/nonexistent")

Explainer = Callable[[], Awaitable[SandboxClosed | None]]


class RemoteInstance(Instance):
    """One sandbox of a node agent."""

    def __init__(self, mux: Multiplexer, number: int, backend: str) -> None:
        self.backend = backend
        self.was_requested = False
        # For a backend that keeps a node agent for this sandbox alone.
        self.after_destroy: Callable[[], Awaitable[None]] | None = None
        self._mux = mux
        self._number = number
        self._tunnel = Tunnel(mux, number)
        self._killed = Killed(0)
        self._rooted: list[str] = []
        self._verdict: asyncio.Future[StockadeError | None] = asyncio.get_running_loop().create_future()
        self._gone = asyncio.Event()

    async def launch(self, spec: Spec, request: bytes, agent_ended: asyncio.Task[SandboxClosed]) -> None:
        self.stream, near = streams.pair()
        await self._tunnel.attach(near)
        if agent_ended.done():
            self.finish(agent_ended.result())
        self.was_requested = not self._gone.is_set()
        self._mux.send(wire.OPEN, self._number, request)
        if not (await asyncio.wait([self._verdict], timeout=_START_TIMEOUT))[0]:
            raise BackendUnavailable(f"The node did not start the sandbox in {_START_TIMEOUT} s.")
        if refusal := self._verdict.result():
            raise refusal
        self._rooted = layout.rooted_folders(spec) if self.root else []

    def deliver(self, kind: int, payload: bytes) -> None:
        if kind == wire.EOF:
            self._tunnel.close()
        elif kind != wire.EVENT:
            self._tunnel.deliver(kind, payload)
        elif isinstance(event := parse(payload, Started | Killed), Killed):
            self._killed = event
        elif not (all(map(_WORD.fullmatch, [*event.limits, *event.limits.values()])) and _ROOT.fullmatch(event.root)):
            raise wire.WireError("a message has the wrong shape")
        elif not self._verdict.done():
            self.limits, self.root, self.weaknesses = event.limits, event.root, list(map(one_line, event.weaknesses))
            self._verdict.set_result(None)

    def finish(self, ending: SandboxClosed | None, refusal: StockadeError | None = None) -> None:
        self.ending = ending
        if not self._verdict.done():
            cause = f" ({ending.detail or ending.reason})" if ending else ""
            self._verdict.set_result(refusal or BackendUnavailable(f"The sandbox was lost as it started{cause}."))
        self._gone.set()
        self._tunnel.close()

    def abandon(self) -> None:
        if hasattr(self, "stream"):
            self.stream.close()
        self._ask_to_destroy()

    def memory_kills(self) -> int:
        return self._killed.kills

    def is_over_disk(self) -> bool:
        return self._killed.is_over_disk

    def placed(self, path: str) -> str:
        return layout.placed(path, self.root, self._rooted)

    async def destroy(self) -> None:
        self._ask_to_destroy()
        try:
            async with asyncio.timeout(_END_TIMEOUT):
                await self._gone.wait()
        except TimeoutError:  # a node that will not end one sandbox is made to end them all
            self._mux.abort()
        if self.after_destroy:
            await self.after_destroy()

    def _ask_to_destroy(self) -> None:
        self._tunnel.abort()
        if self.was_requested and not self._gone.is_set():
            self._mux.send(wire.CONTROL, self._number)


class NodeAgent:
    """Made by `over`. `ended` is done, with the reason, once all its sandboxes are closed."""

    def __init__(self, mux: Multiplexer, backend: str, shares_files: bool, explain: Explainer | None) -> None:
        self._mux = mux
        self._backend = backend
        self._shares_files = shares_files
        self._explain = explain
        self._instances: dict[int, RemoteInstance] = {}
        self._last_number = 0
        self._greeted = asyncio.Event()
        self._dismissed = False
        self._lost = False
        self.left_when_asked = False
        self.is_shared = False  # by sandboxes that must not be blamed for each other
        self.ended: asyncio.Task[SandboxClosed]

    @classmethod
    async def over(
        cls,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        *,
        backend: str,
        explain: Explainer | None = None,
        shares_files: bool = False,
        silence: float = SILENCE,
        if_abandoned: tuple[str, ...] = (),
        runs: str = "native",
    ) -> "NodeAgent":
        """Takes over a stream to a process that runs COMMAND.

        `explain` is asked why, if the stream ends unasked or falls silent for `silence` seconds. With
        `shares_files`, mounts and package sets are looked for at the same paths on the node. The node runs
        `if_abandoned` if it loses us. `runs` is the backend of its sandboxes.
        """
        folders = (home.state_folder(), home.cache_folder()) if shares_files else _NO_FOLDERS
        writer.write(_code(AgentOrder(*folders, silence, if_abandoned), runs))
        self = cls(Multiplexer(reader, writer), backend, shares_files, explain)
        self.ended = runtime.current().spawn(self._run(silence))
        greeting = asyncio.ensure_future(self._greeted.wait())
        try:
            await asyncio.wait([greeting, self.ended], timeout=_START_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
        finally:
            greeting.cancel()
            if not self._greeted.is_set():
                self._mux.abort()
        if not self._greeted.is_set():
            cause = (await asyncio.shield(self.ended)).detail
            raise BackendUnavailable(f"Python did not start on the node ({cause}). It must be 3.11 or later.")
        return self

    @property
    def load(self) -> int:
        return len(self._instances)

    @property
    def is_open(self) -> bool:
        return not (self._lost or self._dismissed)

    async def start(self, spec: Spec) -> RemoteInstance:
        self._last_number += 1
        number = self._last_number
        instance = self._instances[number] = RemoteInstance(self._mux, number, self._backend)
        try:
            await instance.launch(spec, await _describe(spec, self._shares_files), self.ended)
        except BaseException:
            instance.abandon()
            if not instance.was_requested:
                self._instances.pop(number, None)
            raise
        return instance

    async def close(self) -> None:
        """Ends the node's process, and with it every sandbox."""
        if self.is_open:
            self._dismissed = True
            self._mux.send(wire.END, 0)
        if not (await asyncio.wait([self.ended], timeout=_END_TIMEOUT))[0]:
            self._mux.abort()
            await asyncio.shield(self.ended)
        elif self._dismissed:
            self.left_when_asked = True

    async def _run(self, silence: float) -> SandboxClosed:
        listening = asyncio.create_task(self._mux.listen(self._deliver))
        beating = asyncio.create_task(self._mux.wait_for_silence(silence, lambda: self._mux.send(wire.CONTROL, 0)))
        await asyncio.wait([listening, beating], return_when=asyncio.FIRST_COMPLETED)
        self._lost = True
        if not listening.done():
            ending = SandboxClosed(CloseReason.UNRESPONSIVE, f"its node was silent for {silence:g} s")
        elif error := listening.exception():
            ending = SandboxClosed(CloseReason.PROTOCOL, f"on its node, {error}")
        else:
            ending = SandboxClosed(CloseReason.CRASHED, "the connection to its node was lost")
        listening.cancel()
        beating.cancel()
        self._mux.abort()
        if self._dismissed:
            ending = SandboxClosed(CloseReason.CLOSED)
        elif self._explain and ending.reason != CloseReason.PROTOCOL:
            with contextlib.suppress(Exception):  # the sandboxes must close, with or without a better reason
                async with asyncio.timeout(_END_TIMEOUT):
                    ending = await self._explain() or ending
        if self.is_shared and ending.reason == CloseReason.MEMORY:
            ending = SandboxClosed(CloseReason.CRASHED, f"the memory that it shared ran out: {ending.detail}")
        while self._instances:
            self._instances.popitem()[1].finish(ending)
        return ending

    def _deliver(self, kind: int, number: int, payload: bytes) -> None:
        if number == 0 and kind in (wire.END, wire.CONTROL):
            self._greeted.set()
        elif number not in self._instances:
            raise wire.WireError(f"it spoke of sandbox {number}, which is not open")
        elif kind in (wire.END, wire.FAIL):
            refusal = _refusal(parse(payload, NotStarted)) if kind == wire.FAIL else None
            self._instances.pop(number).finish(None, refusal)
        else:
            self._instances[number].deliver(kind, payload)


async def _describe(spec: Spec, shares_files: bool) -> bytes:
    """A package set is built here, since a node often cannot reach an index."""
    if not shares_files and (spec.mounts or spec.packages is not None):
        key = "mounts" if spec.mounts else "packages"
        raise BackendUnavailable(f"This backend cannot give `{key}`, because its nodes do not see this host's files.")
    if spec.packages is not None:
        await packages.ensure(spec.packages)
    try:
        mounts = [SharedMount(each.host, each.guest, each.writable, os.stat(each.host).st_ino) for each in spec.mounts]
    except OSError as error:
        raise PolicyError(f"mounts: cannot use {error.filename}: {error.strerror}.") from error
    private = spec.private_folders if shares_files else ()
    fields = {**vars(spec), "mounts": (), "private_folders": private, "image": None, "cgroup": None}
    fields |= {"copies": [each.guest for each in spec.copies], "shown": (), "unshown": ()}
    described = wire.encode(Start(fields, mounts))
    if len(described) > wire.MAX_FROM_GUEST:
        raise PolicyError("paths: together with `mounts` and `preload`, the names come to over 1 MB. List fewer.")
    return described


def _refusal(said: NotStarted) -> StockadeError:
    if said.kind == "policy":
        return PolicyError(one_line(said.problem))
    kind = CannotIsolate if said.kind == "isolation" else BackendUnavailable
    return kind(f"On the node: {one_line(said.problem)}")


@functools.lru_cache(maxsize=4)
def _code(order: AgentOrder, runs: str) -> bytes:
    also = _FOR_LANDLOCK if runs == "landlock" else ()
    return handshake.parcel(order, f"stockade.backends.{runs}.backend", (*_MODULES, *also))
