"""One job, from its submission to its end. A scheduler says how to submit it and how to read its state."""

import asyncio
import contextlib
import logging
import math
import os
import shutil
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from stockade import runtime
from stockade.backends.base import Spec
from stockade.backends.schedulers.backend import SchedulerBackend
from stockade.backends.schedulers.listener import VOUCHER, JobListener, NodeConnection, identity
from stockade.backends.shared import interpreter
from stockade.backends.shared.arguments import one_line
from stockade.backends.shared.node_agent.caller import NodeAgent
from stockade.backends.shared.node_agent.fleet import Allocation
from stockade.backends.shared.streams import keep_from_forks
from stockade.errors import BackendUnavailable, SandboxClosed
from stockade.protocol import bundle

MOST_OUTPUT = 1 << 20
_DIAL = "stockade.backends.schedulers.dial"
# The node agent and the fork server, with what a policy usually preloads, live in the job beside the sandbox.
_OVERHEAD = 384 << 20
_FIRST_LOOK, _LONGEST_PAUSE = 2.0, 30.0
_REPORT_AFTER = 5.0
_CONNECT_TIMEOUT = 60
_PROGRAM_TIMEOUT = 10
_USUAL_SETTINGS = ("PATH", "HOME", "USER", "LOGNAME", "LD_LIBRARY_PATH", "KRB5CCNAME", "TZ")

_logger = logging.getLogger("stockade")


class Status(NamedTuple):
    has_ended: bool = False
    waits_for: str | None = None  # the scheduler's reason, while it is queued


class Submitter:
    """A shell that submits a job and outlives us just long enough to end it, however we die."""

    def __init__(self, script: str, arguments: Sequence[str], env: Mapping[str, str], cwd: str = "/") -> None:
        """The script reads a line: "ended" if the job has ended by itself, and else it must end the job."""
        self.output = ""
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._stdin, stdin = socket.socketpair()
            keep_from_forks(ours.enter_context(self._stdin))
            theirs.enter_context(stdin)
            self._stdout, stdout = socket.socketpair()
            ours.enter_context(self._stdout).setblocking(False)
            theirs.enter_context(stdout)
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", script, "stockade-submitter", *arguments],
                stdin=stdin.fileno(),
                stdout=stdout.fileno(),
                stderr=subprocess.STDOUT,
                env=env,
                cwd=cwd,
                start_new_session=True,  # Ctrl-C in the caller's terminal is for a cell, not for the job
            )
            ours.pop_all()
        self.exited = runtime.current().spawn(self._collect())  # done once the submitting program has exited

    async def release(self, has_ended: bool) -> None:
        with contextlib.suppress(OSError), self._stdin:
            self._stdin.send(b"ended\n" if has_ended else b"\n")
        # It carries on without us if the scheduler is slow to answer.
        await asyncio.wait([runtime.in_thread(self._process.wait)], timeout=_PROGRAM_TIMEOUT)

    async def _collect(self) -> None:
        with self._stdout, contextlib.suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(self._stdout, 65536):
                self.output = (self.output + data.decode(errors="replace"))[-MOST_OUTPUT:]


class Job(ABC):
    scheduler: ClassVar[str]
    programs: ClassVar[tuple[str, ...]]
    settings: ClassVar[tuple[str, ...]]  # the variables by which its programs find the cluster
    submitter: Submitter

    def __init__(self, options: SchedulerBackend, spec: Spec, count: int) -> None:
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
    def submit(self, python: Sequence[str], port: int, fingerprint: str) -> Submitter:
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
        context, fingerprint = await runtime.in_thread(identity)
        listener = JobListener(context, self.options.address, self.options.ports, self.output)
        try:
            try:
                python = (self.options.python or sys.executable, "-E", "-Xutf8", "-c", bundle.sources([_DIAL])[_DIAL])
                self.submitter = self.submit((*self._with_libraries(), *python), listener.port, fingerprint)
                self.submitter.exited.add_done_callback(lambda _: listener.changed.set())
                await self._wait_in_queue(listener)
                self.connected_at = time.monotonic()
            except OSError as error:
                raise BackendUnavailable(f"Cannot submit a {self.scheduler} job: {error}.") from error
            finally:
                await listener.close()
            for result in await asyncio.gather(*map(self._greet, listener.nodes.values()), return_exceptions=True):
                if result:
                    raise BackendUnavailable(f"{result} {self.last_output()}".strip()) from result
        except BaseException:
            for node in listener.nodes.values():
                node.writer.transport.abort()
            if hasattr(self, "submitter"):
                await self.submitter.release(has_ended=False)
            raise
        return Allocation(self._agents, self.close)

    async def close(self) -> None:
        is_whole = False
        try:
            await asyncio.gather(*(agent.close() for agent in self._agents))
            is_whole = all(agent.left_when_asked for agent in self._agents) and await self.wait_for_exit()
        finally:
            await self.submitter.release(has_ended=is_whole)

    def last_output(self) -> str:
        return one_line(VOUCHER.sub("", self.output())[-1500:])

    def failure_to_start(self) -> BackendUnavailable:
        return BackendUnavailable(f"{self.label} did not start: {self.last_output() or 'it ended without a word.'}")

    async def ask(self, *command: str) -> str | None:
        """What one of the scheduler's programs prints, or None if it fails."""
        try:
            done = await runtime.in_thread(
                lambda: subprocess.run(
                    command, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROGRAM_TIMEOUT
                )
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        return None if done.returncode else done.stdout.decode(errors="replace")

    def _with_libraries(self) -> tuple[str, ...]:
        """A job inherits no variable, and the caller's Python may not start without this one."""
        needed = {} if self.options.python else interpreter.environment()
        return ("/usr/bin/env", *(f"{name}={value}" for name, value in needed.items())) if needed else ()

    async def _greet(self, node: NodeConnection) -> None:
        agent = await NodeAgent.over(
            node.reader,
            node.writer,
            backend=self.options.name,
            explain=self._explain_once,
            shares_files=True,
            silence=self.options.silence,
            if_abandoned=self.if_abandoned,
        )
        self._agents[agent] = node.share

    async def _explain_once(self) -> SandboxClosed | None:
        """All its nodes are usually lost together."""
        if self._explaining is None or self._explaining.done():
            self._explaining = runtime.current().spawn(self.explain())
        return await asyncio.shield(self._explaining)

    async def _wait_in_queue(self, listener: JobListener) -> None:
        clock = asyncio.get_running_loop().time
        began, pause = clock(), _FIRST_LOOK
        deadline, is_running, reported = began + self.options.queue_timeout, False, None
        while True:
            await _wait(listener.changed, min(pause, deadline - clock()))
            if sum(node.share for node in listener.nodes.values()) >= self.count:
                return
            if listener.nodes and not self.submitter.exited.done() and clock() < deadline:
                continue
            status, waited = await self.status(), clock() - began
            if status.has_ended:
                raise self.failure_to_start()
            if not is_running and VOUCHER.search(self.output()):
                is_running, deadline = True, clock() + _CONNECT_TIMEOUT
            if clock() >= deadline:
                if is_running:
                    raise BackendUnavailable(f"{self.label} runs, but did not connect back. {self.last_output()}")
                raise BackendUnavailable(
                    f"{self.label} did not start in {self.options.queue_timeout:g} s, so it was cancelled "
                    f"({status.waits_for or self.last_output() or 'no reason was given'}). Raise `queue_timeout`, ask "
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
