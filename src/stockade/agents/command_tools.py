"""The tools that run commands, in the foreground or as jobs in the background."""

import asyncio
import contextlib
import dataclasses
import itertools
from typing import Annotated

from msgspec import UNSET, Meta, UnsetType

from stockade import runtime
from stockade.agents import replies
from stockade.agents.replies import Reply
from stockade.agents.tool import PAGE, Arguments
from stockade.errors import InstanceReplaced, InvalidArgument
from stockade.results import Outcome, as_shown
from stockade.sandbox.facades import AsyncProcess, AsyncSandbox
from stockade.sandbox.output import Text, render_both

MOST_JOBS = 8  # that run, and as many again that have ended unread
_USUAL_WAIT = 1.0

_Command = Annotated[str, Meta(description="A bash command line.")]
_Folder = Annotated[str | UnsetType, Meta(description="The folder to run it in, if not the working folder.")]
_Number = Annotated[int, Meta(description="The number that start_job gave.")]
_Wait = Annotated[float, Meta(ge=0, description="Seconds to wait for it to end, up to the limit for a call.")]


class RunCommand(Arguments):
    command: _Command
    cwd: _Folder = UNSET
    timeout: Annotated[
        Annotated[float, Meta(gt=0)] | UnsetType, Meta(description="Seconds, to stop it sooner than the limit.")
    ] = UNSET


class StartJob(Arguments):
    command: _Command
    cwd: _Folder = UNSET
    wait: _Wait = _USUAL_WAIT


class ReadJob(Arguments):
    job: _Number
    wait: _Wait = _USUAL_WAIT


class StopJob(Arguments):
    job: _Number


async def run_command(box: AsyncSandbox, given: RunCommand) -> Reply:
    wanted, limit = given.timeout or box.policy.timeout, box.policy.timeout
    ran = await box.commands.run(given.command, cwd=given.cwd or None, timeout=min(wanted, limit))
    reply = await replies.of_execution(box, ran)
    if ran.outcome == Outcome.TIMEOUT and wanted > limit:
        return dataclasses.replace(reply, text=f"{reply.text}\n[No call can have more than {limit:g} s.]")
    return reply


@dataclasses.dataclass(frozen=True)
class _StartedJob:
    command: str
    process: AsyncProcess

    async def new_output(self) -> str:
        streams = [await self.process.read(0, stderr=is_stderr) for is_stderr in (False, True)]

        def shortened() -> tuple[str, str]:
            kept = Text(PAGE), Text(PAGE)
            for text, stream in zip(kept, streams, strict=True):
                text.add(as_shown(stream).rstrip("\n").encode())
            return render_both(*kept, PAGE)

        stdout, stderr = await runtime.in_thread(shortened)
        return "\n".join(filter(None, [stdout, stderr and f"[stderr]\n{stderr}"]))


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[int, _StartedJob] = {}  # until its end has been read
        self._numbers = itertools.count(1)
        self._starting = 0

    async def start(self, box: AsyncSandbox, given: StartJob) -> Reply:
        ended = [number for number, job in self._jobs.items() if not job.process.running]
        if len(self._jobs) - len(ended) + self._starting >= MOST_JOBS:
            raise InvalidArgument(f"{MOST_JOBS} jobs run already, so stop one first. {self._listed()}")
        for number in ended[:-MOST_JOBS]:
            del self._jobs[number]
        self._starting += 1
        try:
            process = await box.commands.start(given.command, cwd=given.cwd or None)
        finally:
            self._starting -= 1
        self._jobs[number := next(self._numbers)] = _StartedJob(given.command, process)
        try:
            return await self.read(box, ReadJob(number, given.wait))
        except asyncio.CancelledError:  # nobody has learnt its number
            self._jobs.pop(number, None)
            await process.kill()
            raise

    async def read(self, box: AsyncSandbox, given: ReadJob) -> Reply:
        job, ran = self._find(given.job), None
        try:
            with contextlib.suppress(TimeoutError):
                ran = await job.process.wait(min(given.wait, box.policy.timeout) if job.process.running else None)
        except InstanceReplaced:
            self._jobs.pop(given.job, None)
            return Reply(f"{await job.new_output()}\n[job {given.job} was ended by a rollback]".lstrip("\n"))
        output = await job.new_output()
        if ran is None:
            return Reply(f"{output or '[no new output]'}\n[job {given.job} is running]")
        self._jobs.pop(given.job, None)
        rest = str(dataclasses.replace(ran, stdout="", stderr="")).removeprefix("[no output]")
        text = "\n".join(filter(None, [output, rest, f"[job {given.job} ended with exit code {ran.exit_code}]"]))
        return Reply(text, is_error=ran.outcome != Outcome.OK, execution=ran)

    async def stop(self, box: AsyncSandbox, given: StopJob) -> Reply:
        job = self._find(given.job)
        if not job.process.running:
            return await self.read(box, ReadJob(given.job))
        ran = await job.process.kill()
        self._jobs.pop(given.job, None)
        output = await job.new_output()
        return Reply(f"{output}\n[job {given.job} was stopped]".lstrip("\n"), execution=ran)

    def _find(self, number: int) -> _StartedJob:
        if number not in self._jobs:
            raise InvalidArgument(f"There is no such job, or its end has been read. {self._listed()}")
        return self._jobs[number]

    def _listed(self) -> str:
        listed = ", ".join(
            f"{number} ({job.command[:60]!r}{'' if job.process.running else ', ended'})"
            for number, job in self._jobs.items()
        )
        return f"Jobs: {listed or 'none'}."
