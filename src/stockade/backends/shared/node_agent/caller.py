"""The caller's end: sends the code ahead, then starts and destroys sandboxes on the node."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable

from stockade import home, runtime
from stockade.backends.base import Spec
from stockade.backends.shared import handshake
from stockade.backends.shared.node_agent import messages, specs
from stockade.backends.shared.node_agent.instance import END_TIMEOUT, START_TIMEOUT, RemoteInstance
from stockade.backends.shared.node_agent.link import Link
from stockade.errors import BackendUnavailable, CloseReason, SandboxClosed
from stockade.protocol import bundle, wire

# What runs on the node, with the stream on stdin and stdout.
COMMAND = ("python", "-I", "-Xutf8", "-c", bundle.REMOTE_BOOTSTRAP)
SILENCE = 120.0

_MODULES = (
    "pyseccomp",
    *bundle.JAIL,
    *(
        f"stockade.{name}"
        for name in ("errors", "home", "linux", "policy", "runtime", "backends.base", "backends.native")
    ),
    *(
        f"stockade.backends.shared.{name}"
        for name in ("anchor", "arguments", "desktops", "handshake", "limits", "packages")
    ),
    *(f"stockade.backends.shared.node_agent.{name}" for name in ("host", "link", "specs")),
)
_NO_FOLDERS = ("/nonexistent", "/nonexistent")

Explainer = Callable[[], Awaitable[SandboxClosed | None]]


class NodeAgent:
    """Made by `over`. `ended` is done, with the reason, once all its sandboxes are closed."""

    def __init__(self, link: Link, backend: str, shares_files: bool, explain: Explainer | None) -> None:
        self._link = link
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
    ) -> "NodeAgent":
        """Takes over a stream to a process that runs COMMAND.

        `explain` is asked why, if the stream ends unasked or falls silent for `silence` seconds. With
        `shares_files`, mounts and package sets are looked for at the same paths on the node. The node runs
        `if_abandoned` if it loses us.
        """
        folders = (home.state_folder(), home.cache_folder()) if shares_files else _NO_FOLDERS
        writer.write(_parcel(folders, silence, if_abandoned))
        self = cls(Link(reader, writer), backend, shares_files, explain)
        self.ended = runtime.current().spawn(self._run(silence))
        greeting = asyncio.ensure_future(self._greeted.wait())
        try:
            await asyncio.wait([greeting, self.ended], timeout=START_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
        finally:
            greeting.cancel()
            if not self._greeted.is_set():
                self._link.abort()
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
        instance = self._instances[number] = RemoteInstance(self._link, number, self._backend)
        try:
            await instance.launch(await specs.describe(spec, self._shares_files), self.ended)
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
            self._link.send(wire.END, 0)
        if not (await asyncio.wait([self.ended], timeout=END_TIMEOUT))[0]:
            self._link.abort()
            await asyncio.shield(self.ended)
        elif self._dismissed:
            self.left_when_asked = True

    async def _run(self, silence: float) -> SandboxClosed:
        listening = asyncio.create_task(self._link.listen(self._deliver))
        beating = asyncio.create_task(self._link.wait_for_silence(silence, lambda: self._link.send(wire.CONTROL, 0)))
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
        self._link.abort()
        if self._dismissed:
            ending = SandboxClosed(CloseReason.CLOSED)
        elif self._explain and ending.reason != CloseReason.PROTOCOL:
            with contextlib.suppress(Exception):  # the sandboxes must close, with or without a better reason
                async with asyncio.timeout(END_TIMEOUT):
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
            refusal = messages.refusal(payload) if kind == wire.FAIL else None
            self._instances.pop(number).finish(None, refusal)
        else:
            self._instances[number].deliver(kind, payload)


@functools.lru_cache(maxsize=4)
def _parcel(folders: tuple[str, str], silence: float, if_abandoned: tuple[str, ...]) -> bytes:
    settings = {"folders": folders, "silence": silence, "if_abandoned": if_abandoned}
    return handshake.parcel(settings, "stockade.backends.native.backend", _MODULES)
