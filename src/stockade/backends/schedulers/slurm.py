"""Slurm, through `srun`: a job of its own, or a step in an allocation that exists."""

import asyncio
import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from stockade.backends.base import Spec
from stockade.backends.schedulers.backend import SchedulerBackend
from stockade.backends.schedulers.job import Job, Status, Submitter
from stockade.backends.shared.arguments import one_line
from stockade.errors import CloseReason, SandboxClosed
from stockade.protocol import bundle

# srun answers SIGTERM by giving up its job or step. scancel is for a job that it has not yet heard back about.
_SUBMITTER = """
name=$1; shift
"$@" </dev/null &
exec >/dev/null 2>&1
read -r word
[ "$word" = ended ] || { trap '' TERM; kill -TERM 0; scancel --user="$(id -u)" --name="$name"; }
wait
"""
# There is a task for each sandbox, so that Slurm places them. The first on each node serves for all that are there.
_TASK = """
[ "$SLURM_LOCALID" = 0 ] || exit 0
address=${1:-$SLURM_LAUNCH_NODE_IPADDR} port=$2 fingerprint=$3 bootstrap=$4; shift 4
exec "$@" "$address" "$port" "$fingerprint" "$(IFS=,; set -- $SLURM_GTIDS; echo $#)" "$bootstrap"
"""
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # such as salloc's own shell, which holds no resources
_EXIT_TIMEOUT = 5
# The first that is found in what srun printed, or is the job's state, gives the reason.
_ENDINGS = (
    ("DUE TO TIME LIMIT", "TIMEOUT", CloseReason.TIME_LIMIT, "ran out of time (raise `time`)"),
    ("DUE TO PREEMPTION", "PREEMPTED", CloseReason.PREEMPTED, "was pre-empted"),
    ("stockade-suspended", "SUSPENDED", CloseReason.PREEMPTED, "was suspended"),
    ("DUE TO JOB REQUEUE", "REQUEUED", CloseReason.PREEMPTED, "was put back in the queue"),
    ("Out Of Memory", "OUT_OF_MEMORY", CloseReason.MEMORY, "went over its memory"),
    ("DUE TO NODE FAILURE", "NODE_FAIL", CloseReason.CRASHED, "lost its node"),
    ("CANCELLED AT", "CANCELLED", CloseReason.EVICTED, "was cancelled"),
)


@dataclass(frozen=True)
class SlurmBackend(SchedulerBackend):
    """Native sandboxes in Slurm jobs, or in steps of the allocation `job_id`.

    Inside an allocation, that one is used unless `partition` or `account` is given.
    """

    name: ClassVar[str] = "slurm"
    job_id: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.job_id is not None:
            self._require("job_id", type(self.job_id) is int and 0 < self.job_id < 1 << 32, "a job's number")
            self._require("job_id", not (self.partition or self.account), "left out beside `partition` or `account`")
        super().__post_init__()

    def _defaults(self) -> tuple[str, ...]:
        return ("time",) if self.job_id else super()._defaults()

    def job(self, spec: Spec, count: int) -> Job:
        around = None if self.partition or self.account else _number("SLURM_JOB_ID")
        return SlurmJob(self, spec, count, self.job_id or around)


class _QueueEntry(NamedTuple):
    number: str = ""
    state: str = ""
    preempt_time: str = ""
    reason: str = ""


class SlurmJob(Job):
    scheduler = "Slurm"
    programs = ("srun", "squeue", "scancel")
    settings = ("SLURM_CONF", "SLURM_CONF_SERVER")

    def __init__(self, backend: SlurmBackend, spec: Spec, count: int, allocation: int | None) -> None:
        super().__init__(backend, spec, count)
        self._allocation = allocation
        if allocation:
            self.label = f"Slurm job {allocation}'s step {self.name}"
        else:  # an allocation outlasts its tasks if srun's whole machine is lost
            self.if_abandoned = ("/bin/sh", "-c", 'exec "$0" "$SLURM_JOB_ID"', shutil.which("scancel") or "scancel")

    def submit(self, python: Sequence[str], port: int, fingerprint: str) -> Submitter:
        options = self.options
        chosen = {
            "job-name": self.name,
            "jobid": self._allocation,
            "partition": options.partition,
            "account": options.account,
            "time": options.seconds and math.ceil(options.seconds / 60),
            "ntasks": self.count,
            "cpus-per-task": self.cores,
        }
        srun = [
            "srun",
            *options.arguments,
            *(f"--{name}={value}" for name, value in chosen.items() if value),
            *self._placement(),
            *("--export=NONE", "--propagate=NONE", "--chdir=/", "--input=none", "--mpi=none"),
            *("--cpu-bind=none", "--wait=0", "--kill-on-bad-exit=1"),
        ]
        task = ["/bin/sh", "-c", _TASK, "stockade", options.address or "", str(port), fingerprint]
        return Submitter(_SUBMITTER, [self.name, *srun, *task, bundle.REMOTE_BOOTSTRAP, *python], self.env)

    def output(self) -> str:
        return self.submitter.output.replace("srun: cluster configuration lacks support for cpu binding\n", "")

    async def status(self) -> Status:
        if self.submitter.exited.done():
            return Status(has_ended=True)
        entry = await self._queue_entry()
        if entry.state in ("PENDING", "CONFIGURING"):
            return Status(waits_for=entry.reason)
        return Status(waits_for="the allocation has no room for it" if self._allocation else None)

    async def wait_for_exit(self) -> bool:
        return bool((await asyncio.wait([self.submitter.exited], timeout=_EXIT_TIMEOUT))[0])

    async def explain(self) -> SandboxClosed | None:
        await self.wait_for_exit()
        entry = await self._queue_entry()
        # With a grace time, the job is only signalled, and its state says nothing of why it ended.
        was_chosen = entry.preempt_time[:1].isdigit()
        for message, state, reason, what in _ENDINGS:
            if message in self.output() or state == entry.state or (state == "PREEMPTED" and was_chosen):
                return SandboxClosed(reason, f"{self.label} {what}")
        return SandboxClosed(CloseReason.CRASHED, self.last_output()) if self.submitter.exited.done() else None

    def _placement(self) -> list[str]:
        step = _number("SLURM_STEP_ID") if self._allocation == _number("SLURM_JOB_ID") else None
        # A caller that is itself a step may hold all of the allocation, and would wait for itself.
        overlaps = self._allocation and step is not None and step < _FIRST_SPECIAL_STEP
        if self.count == 1:
            room = ["--nodes=1", f"--mem={self.megabytes}M"]
        else:  # Slurm 22.05 refuses an overlapping step that asks by the core. 0 is all that the job has.
            room = ["--mem=0" if overlaps else f"--mem-per-cpu={math.ceil(self.megabytes / self.cores)}M"]
        return [*room, *(["--exact"] if self._allocation else []), *(["--overlap"] if overlaps else [])]

    async def _queue_entry(self) -> _QueueEntry:
        which = [f"--jobs={self._allocation}"] if self._allocation else [f"--user={os.getuid()}", f"--name={self.name}"]
        columns = "--Format=JobID:30,State:30,PreemptTime:30,Reason:200"
        answer = await self.ask("squeue", "--noheader", "--all", "--states=all", columns, *which)
        entry = _QueueEntry(*one_line((answer or "").partition("\n")[0]).split(None, 3))
        if entry.number and not self._allocation:
            self.label = f"Slurm job {entry.number}"
        return entry


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None
