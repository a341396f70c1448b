"""PBS, through the `qsub`, `qstat` and `qdel` that OpenPBS documents."""

import asyncio
import contextlib
import os
import re
import shlex
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from stockade import home
from stockade.backends.base import Spec
from stockade.backends.schedulers.backend import SchedulerBackend
from stockade.backends.schedulers.job import MOST_OUTPUT, Job, Status, Submitter
from stockade.backends.shared.arguments import one_line
from stockade.errors import BackendUnavailable, CloseReason, SandboxClosed
from stockade.protocol import bundle

# A site may have qsub print a notice ahead of the job's id.
_SUBMITTER = """
trap '' PIPE
if id=$("$@" </dev/null); then id=${id##*[[:space:]]}; echo "stockade-submitted $id"; else echo "$id"; id=; fi
exec >/dev/null 2>&1
read -r word
[ -z "$id" ] || [ "$word" = ended ] || qdel "$id"
rm -f job.sh output
rmdir "$PWD"
"""
_SUBMITTED = re.compile(r"^stockade-submitted (\d[\w.@-]*)\n", re.MULTILINE)
_ATTRIBUTE = re.compile(r"^\s+([\w.]+) = (.*(?:\n\t(?![\w.]+ = ).*)*)", re.MULTILINE)
_FIRST_CHUNK = re.compile(r"""(?:^(?:-l)?|,)\s*select=(?:"[^"]*"|'[^']*'|[^,+])+""")
_WAITING, _OVER = ("Q", "H", "W", "T"), ("E", "F", "C", "X")
# A job's clock starts a little before it connects to us.
_CLOCK_SLACK = 10
_BY_EXIT_STATUS = {
    "-29": (CloseReason.TIME_LIMIT, "ran out of time (raise `time`)"),
    **dict.fromkeys(("-26", "-27"), (CloseReason.MEMORY, "went over its memory")),
    **dict.fromkeys(("-11", "-12"), (CloseReason.PREEMPTED, "was put back in the queue")),
    "271": (CloseReason.EVICTED, "was deleted"),  # 256 and SIGTERM
}


@dataclass(frozen=True)
class PbsBackend(SchedulerBackend):
    """Native sandboxes in PBS jobs. `partition` names the queue."""

    name: ClassVar[str] = "pbs"

    def job(self, spec: Spec, count: int) -> Job:
        return PbsJob(self, spec, count)


class PbsJob(Job):
    scheduler = "PBS"
    programs = ("qsub", "qstat", "qdel")
    settings = ("PBS_CONF_FILE", "PBS_DEFAULT", "PBS_SERVER", "PBS_EXEC", "SLURM_CONF")

    def __init__(self, backend: PbsBackend, spec: Spec, count: int) -> None:
        super().__init__(backend, spec, count)
        # PBS hands over a job's own output only once it has ended.
        self._folder = os.path.join(home.state_folder(), "jobs", self.name)

    def submit(self, python: Sequence[str], port: int, fingerprint: str) -> Submitter:
        options = self.options
        arguments = with_room(options.arguments, self.cores * self.count, self.megabytes * self.count)
        seconds = options.seconds
        walltime = seconds and f"walltime={seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        # Rerunnable, since PBS cannot otherwise pre-empt it by requeueing. We delete it when that happens.
        chosen = {"-N": self.name, "-q": options.partition, "-A": options.account, "-l": walltime, "-r": "y"}
        # With no host named, qsub puts in its own, and the node would try to copy the output there.
        chosen |= {"-j": "oe", "-o": "localhost:/dev/null", "-m": "n"}
        qsub = ["qsub", *arguments, *(word for pair in chosen.items() if pair[1] for word in pair), "job.sh"]
        where = [options.address or socket.gethostname(), str(port), fingerprint]
        command = shlex.join([*python, *where, str(self.count), bundle.REMOTE_BOOTSTRAP])
        script = f"#!/bin/sh\ncd /\nexec {command} >>{shlex.quote(f'{self._folder}/output')} 2>&1\n"
        os.makedirs(home.state_folder(), mode=0o700, exist_ok=True)
        os.makedirs(os.path.dirname(self._folder), mode=0o700, exist_ok=True)
        os.mkdir(self._folder, 0o700)
        try:
            for name, content in (("job.sh", script), ("output", "")):
                with open(f"{self._folder}/{name}", "xb") as file:
                    file.write(os.fsencode(content))
            return Submitter(_SUBMITTER, [str(word) for word in qsub], self.env, self._folder)
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise

    def output(self) -> str:
        printed = _SUBMITTED.sub("", self.submitter.output)
        with contextlib.suppress(OSError), open(f"{self._folder}/output", "rb") as file:
            printed += file.read(MOST_OUTPUT).decode(errors="replace")
        return printed

    async def status(self) -> Status:
        if not self.submitter.exited.done():
            return Status()
        if not _SUBMITTED.search(self.submitter.output):
            return Status(has_ended=True)
        listed = await self._attributes()
        if (state := listed.get("job_state")) in _WAITING:
            return Status(waits_for=listed.get("comment", "PBS gives no reason"))
        return Status(has_ended=state in _OVER)

    def failure_to_start(self) -> BackendUnavailable:
        if self.last_output():
            return super().failure_to_start()
        return BackendUnavailable(
            f"{self.label} ended without a word. Unless it was deleted, its node cannot write to {self._folder}: "
            "put STOCKADE_HOME on a file system that the nodes share."
        )

    async def explain(self) -> SandboxClosed | None:
        ran = time.monotonic() - self.connected_at
        for pause in (0.2, 0.5, 1, 2, 4, 0):  # the server hears of the end later than we do
            listed = await self._attributes()
            if listed.get("job_state") not in ("R", "E"):
                break
            await asyncio.sleep(pause)
        ending = judge(listed, ran, self.options.seconds, self.output())
        return ending and SandboxClosed(ending[0], f"{self.label} {ending[1]}")

    async def _attributes(self) -> dict[str, str]:
        submitted = _SUBMITTED.search(self.submitter.output)
        if not submitted:
            return {}
        self.label = f"PBS job {submitted[1]}"
        # A finished job is shown only with -x, and only where the server keeps a history.
        for flags in (["-f"], ["-x", "-f"]):
            if answer := await self.ask("qstat", *flags, submitted[1]):
                return attributes(answer)
        is_server_up = await self.ask("qstat", "-Q") is not None
        return {"job_state": "F"} if is_server_up else {}


def with_room(arguments: Sequence[str], cores: int, megabytes: int) -> list[str]:
    """PBS keeps only the last `select`, so the user's own gets what it leaves out, in the chunk that runs the job."""

    def completed(chunk: re.Match[str]) -> str:
        needed = {"ncpus": cores, "mem": f"{megabytes}mb"}
        return chunk[0] + "".join(
            f":{key}={size}" for key, size in needed.items() if not re.search(f"[:=]{key}=", chunk[0])
        )

    if not any(map(_FIRST_CHUNK.search, arguments)):
        arguments = [*arguments, "-l", "select=1"]
    return [_FIRST_CHUNK.sub(completed, word) for word in arguments]


def attributes(listing: str) -> dict[str, str]:
    """Reads `qstat -f`, which folds a long value onto lines that start with a tab."""
    return {name: one_line(value.replace("\n\t", ""), 500) for name, value in _ATTRIBUTE.findall(listing)}


def judge(listed: Mapping[str, str], ran: float, limit: int | None, output: str) -> tuple[CloseReason, str] | None:
    """Why a job that had run for `ran` seconds was lost. PBS tells only managers that it pre-empted one."""
    state, status = listed.get("job_state"), listed.get("Exit_status", "")
    if state in ("S", "U") or "stockade-suspended" in output:
        return CloseReason.PREEMPTED, "was suspended"
    if state in _WAITING:
        return _BY_EXIT_STATUS["-11"]
    if granted := re.fullmatch(r"(\d{1,6}):(\d\d):(\d\d)", listed.get("Resource_List.walltime", "")):
        limit = int(granted[1]) * 3600 + int(granted[2]) * 60 + int(granted[3])
    if limit is not None and ran + _CLOCK_SLACK >= limit and not status.startswith("-"):
        return _BY_EXIT_STATUS["-29"]
    return _BY_EXIT_STATUS.get(status) or ((CloseReason.CRASHED, "has ended") if state in _OVER else None)
