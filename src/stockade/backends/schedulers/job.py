"""One job, from its submission to its end. A scheduler says how to submit it and how to read its state."""

import asyncio
import logging
import math
import os
import shutil
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from stockade import runtime
from stockade.backends.base import Spec
from stockade.backends.schedulers import doorway
from stockade.backends.schedulers.keeper import Keeper
from stockade.backends.schedulers.options import Options
from stockade.backends.shared.arguments import one_line
from stockade.backends.shared.node_agent.caller import NodeAgent
from stockade.backends.shared.node_agent.fleet import Allocation
from stockade.errors import BackendUnavailable, SandboxClosed
from stockade.protocol import bundle

_DIAL = "stockade.backends.schedulers.dial"
# The node agent and the template, with what a policy usually preloads, live in the job beside the sandbox.
_OVERHEAD = 384 << 20
_FIRST_LOOK, _LONGEST_PAUSE = 2.0, 30.0
_REPORT_AFTER = 5.0
_CONNECT_TIMEOUT = 60
_USUAL_SETTINGS = ("PATH", "HOME", "USER", "LOGNAME", "LD_LIBRARY_PATH", "KRB5CCNAME", "TZ")

_logger = logging.getLogger("stockade")


class Status(NamedTuple):
    has_ended: bool = False
    waits_for: str | None = None  # the scheduler's reason, while it is queued


class Job(ABC):
    scheduler: ClassVar[str]
    programs: ClassVar[tuple[str, ...]]
    settings: ClassVar[tuple[str, ...]]  # the variables by which its programs find the cluster
    keeper: Keeper

    def __init__(self, options: Options, spec: Spec, count: int) -> None:
        """It has room for `count` sandboxes like `spec`."""
        self.options = options
        self.count = count
        self.cores = math.ceil(spec.cpus)
        self.megabytes = math.ceil((spec.memory + _OVERHEAD) / (1 << 20))
        self.name = f"stockade-{os.urandom(6).hex()}"
        self.label = f"{self.scheduler} job {self.name}"
        self.env = {name: os.environ[name] for name in (*_USUAL_SETTINGS, *self.settings) if name in os.environ}
        self.if_abandoned: tuple[str, ...] = ()
        self.connected_at = 0.0
        self._agents: dict[NodeAgent, int] = {}
        self._explaining: asyncio.Task[SandboxClosed | None] | None = None

    @abstractmethod
    def submit(self, python: Sequence[str], port: int, fingerprint: str) -> Keeper:
        """Has each node run `python` with the arguments that `dial` takes."""

    @abstractmethod
    def output(self) -> str:
        """What the job and the program that submitted it have printed so far."""

    @abstractmethod
    async def status(self) -> Status: ...

    @abstractmethod
    async def explain(self) -> SandboxClosed | None:
        """Why a running job was lost, if the scheduler says."""

    async def wait_for_exit(self) -> bool:
        """After its node agents have been dismissed: whether it ends without being cancelled."""
        return True

    async def open(self) -> Allocation:
        for program in self.programs:
            if not shutil.which(program):
                raise BackendUnavailable(
                    f"`{program}` is not on PATH. Run Stockade on a machine that can submit {self.scheduler} jobs, "
                    "such as the cluster's login node."
                )
        context, fingerprint = await runtime.in_thread(doorway.identity)
        door = doorway.Doorway(context, self.options.address, self.options.ports, self.output)
        try:
            try:
                python = (self.options.python or sys.executable, "-E", "-Xutf8", "-c", bundle.sources([_DIAL])[_DIAL])
                self.keeper = self.submit(python, door.port, fingerprint)
                self.keeper.silent.add_done_callback(lambda _: door.changed.set())
                await self._wait_in_queue(door)
                self.connected_at = time.monotonic()
            except OSError as error:
                raise BackendUnavailable(f"Cannot submit a {self.scheduler} job: {error}.") from error
            finally:
                await door.close()
            for result in await asyncio.gather(*map(self._greet, door.arrivals.values()), return_exceptions=True):
                if result:
                    raise BackendUnavailable(f"{result} {self.last_words()}".strip()) from result
        except BaseException:
            for arrival in door.arrivals.values():
                arrival.writer.transport.abort()
            if hasattr(self, "keeper"):
                await self.keeper.release(has_ended=False)
            raise
        return Allocation(self._agents, self.close)

    async def close(self) -> None:
        is_whole = False
        try:
            await asyncio.gather(*(agent.close() for agent in self._agents))
            is_whole = all(agent.left_when_asked for agent in self._agents) and await self.wait_for_exit()
        finally:
            await self.keeper.release(has_ended=is_whole)

    def last_words(self) -> str:
        return one_line(doorway.VOUCHER.sub("", self.output())[-1500:])

    def failure_to_start(self) -> BackendUnavailable:
        return BackendUnavailable(f"{self.label} did not start: {self.last_words() or 'it ended without a word.'}")

    async def _greet(self, arrival: doorway.Arrival) -> None:
        agent = await NodeAgent.over(
            arrival.reader,
            arrival.writer,
            backend=self.options.name,
            explain=self._explain_once,
            shares_files=True,
            silence=self.options.silence,
            if_abandoned=self.if_abandoned,
        )
        self._agents[agent] = arrival.share

    async def _explain_once(self) -> SandboxClosed | None:
        """All its nodes are usually lost together."""
        if self._explaining is None or self._explaining.done():
            self._explaining = runtime.current().spawn(self.explain())
        return await asyncio.shield(self._explaining)

    async def _wait_in_queue(self, door: doorway.Doorway) -> None:
        clock = asyncio.get_running_loop().time
        began, pause = clock(), _FIRST_LOOK
        deadline, is_running, reported = began + self.options.queue_timeout, False, None
        while True:
            await _wait(door.changed, min(pause, deadline - clock()))
            if sum(arrival.share for arrival in door.arrivals.values()) >= self.count:
                return
            if door.arrivals and not self.keeper.silent.done() and clock() < deadline:
                continue
            status, waited = await self.status(), clock() - began
            if status.has_ended:
                raise self.failure_to_start()
            if not is_running and doorway.VOUCHER.search(self.output()):
                is_running, deadline = True, clock() + _CONNECT_TIMEOUT
            if clock() >= deadline:
                if is_running:
                    raise BackendUnavailable(f"{self.label} runs, but did not connect back. {self.last_words()}")
                raise BackendUnavailable(
                    f"{self.label} did not start in {self.options.queue_timeout:g} s, so it was cancelled "
                    f"({status.waits_for or self.last_words() or 'no reason was given'}). Raise `queue_timeout`, ask "
                    "for less, or choose another `partition`."
                )
            if waited >= _REPORT_AFTER and status.waits_for not in (None, reported):
                reported, left = status.waits_for, deadline - clock()
                _logger.warning("%s is queued (%s). It gets %.0f s more to start.", self.label, reported, left)
            pause = min(pause * 1.5, _LONGEST_PAUSE)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
        event.clear()
