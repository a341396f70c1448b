"""Runs one job in a new sandbox, and decides whose doing its ending is. In doubt, it is ours."""

import asyncio
import errno
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from stockade.backends.base import Backend
from stockade.batch.jobs import Job, JobResult, NoAnswer
from stockade.errors import (
    ApprovalDenied,
    CloseReason,
    FileError,
    InvalidArgument,
    PolicyError,
    PolicyViolation,
    SandboxClosed,
)
from stockade.gate.approval import Approver
from stockade.policy import Policy
from stockade.results import Outcome
from stockade.sandbox.facades import AsyncFiles, AsyncSandbox
from stockade.sandbox.run import KILLED

# What a job's own files can run into: the policy's limits, or each other.
_OWN_FILE_ERRORS = {
    *(errno.EACCES, errno.EFBIG, errno.ENOSPC, errno.EPERM, errno.EROFS),
    *(errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG, errno.ENOENT, errno.ENOTDIR),
}


@dataclass(frozen=True)
class Terms:
    """What all the sandboxes of a batch have in common. It has been checked."""

    policy: Policy
    backend: Backend
    env: dict[str, str]
    metadata: dict[str, Any]
    approver: Approver | None
    image: str | None
    prepare: Callable[[AsyncFiles], Awaitable[None]] | None = None  # puts in what every job gets


async def run_job(job: Job, terms: Terms) -> JobResult:
    """Raises only PolicyError, which every other job would meet too."""
    result = await _attempt(job, terms)
    if _may_have_been_killed_from_outside(result, terms.policy) and _leaves_no_trace(terms.policy):
        return await _attempt(job, terms)
    return result


async def _attempt(job: Job, terms: Terms) -> JobResult:
    box = AsyncSandbox(
        terms.policy,
        backend=terms.backend,
        env=terms.env,
        metadata=terms.metadata,
        approver=terms.approver,
        image=terms.image,
    )
    box.metadata["job"] = job.id  # if this takes it over its limit, the start fails, and that is the job's result
    try:
        return await _run_in(box, job, terms)
    finally:
        try:
            await box.close()
        except asyncio.CancelledError:  # the batch was stopped just now, and promises to leave nothing
            await box.close()
            raise


async def _run_in(box: AsyncSandbox, job: Job, terms: Terms) -> JobResult:
    has_begun = False
    try:
        if terms.prepare:
            await terms.prepare(box.files)
        for path, content in job.files.items():
            await box.files.write(path, content)
        has_begun = True
        execution = await box.run_script(job.code, args=job.args, stdin=job.stdin, timeout=job.timeout)
    except PolicyError:
        raise
    except Exception as error:
        outcome = _outcome_of(error, has_begun)
        name = "MemoryError" if outcome == Outcome.MEMORY else type(error).__name__
        return JobResult.of_error(job.id, outcome, name, str(error))
    if failure := execution.error:
        never_started = execution.outcome == Outcome.CRASHED and failure.name == "StartError"
        # A timeout that the guest did not report itself may be a stalled host or a lost connection.
        fell_silent = execution.outcome == Outcome.TIMEOUT and box.info().close_reason == CloseReason.UNRESPONSIVE
        if never_started or fell_silent:
            name = failure.name if never_started else SandboxClosed.__name__
            return JobResult.of_error(job.id, NoAnswer.UNAVAILABLE, name, failure.value)
    return JobResult.of(job.id, execution)


def _outcome_of(error: Exception, has_begun: bool) -> Outcome | NoAnswer:
    if isinstance(error, PolicyViolation | ApprovalDenied | InvalidArgument):
        return NoAnswer.REFUSED
    if isinstance(error, FileError) and error.errno in _OWN_FILE_ERRORS:
        return NoAnswer.REFUSED
    if isinstance(error, SandboxClosed) and error.reason == CloseReason.LIFETIME:
        return NoAnswer.REFUSED
    if isinstance(error, SandboxClosed) and error.reason == CloseReason.MEMORY:
        # On some backends, the code's memory kill takes the whole sandbox.
        return Outcome.MEMORY if has_begun else NoAnswer.REFUSED
    return NoAnswer.UNAVAILABLE


def _may_have_been_killed_from_outside(result: JobResult, policy: Policy) -> bool:
    """A host that is short of memory kills our processes first, and that looks like the job's own limit.

    A scheduler that ends an allocation signals each process in turn, and the script may come first.
    """
    if result.exit_code == 128 + signal.SIGTERM and result.outcome == Outcome.CRASHED:
        return True
    if result.exit_code not in KILLED:
        return False
    is_far_from_its_limit = result.peak_memory < policy.memory // 2
    return result.outcome == Outcome.CRASHED or (result.outcome == Outcome.MEMORY and is_far_from_its_limit)


def _leaves_no_trace(policy: Policy) -> bool:
    return not policy.allowed_domains and not any(mount.writable for mount in policy.mounts)
