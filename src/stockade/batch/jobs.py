"""One job: its shape, its result, and its run in a new sandbox.

A failure that cannot be pinned on the job's code counts as Stockade's, so that it is never graded as a wrong answer.
"""

import asyncio
import base64
import contextlib
import dataclasses
import enum
import errno
import functools
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, TypeGuard

from stockade import runtime
from stockade.backends.base import Backend
from stockade.batch.cells import run_as_cell
from stockade.errors import (
    ApprovalDenied,
    CloseReason,
    FileError,
    InvalidArgument,
    PolicyError,
    PolicyViolation,
    SandboxClosed,
    StockadeError,
)
from stockade.policy import Policy, values
from stockade.results import Execution, ExecutionError, Outcome, Restored
from stockade.sandbox import arguments
from stockade.sandbox.facades import AsyncFiles, AsyncSandbox
from stockade.sandbox.run import KILLED

JobId = str | int

_LONGEST_ID = 1000
_MOST_COLLECTED = 100
_KEYS = ("id", "code", "stdin", "args", "files", "timeout", "command", "env", "collect")
# Errors that a job's own files cause, by breaking the policy's limits or by clashing with each other.
_OWN_FILE_ERRORS = {
    *(errno.EACCES, errno.EFBIG, errno.ENOSPC, errno.EPERM, errno.EROFS),
    *(errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG, errno.ENOENT, errno.ENOTDIR),
}


class NoAnswer(enum.StrEnum):
    """The outcomes that say nothing about the code."""

    REFUSED = "refused"  # a retry would be refused too
    UNAVAILABLE = "unavailable"  # our failure, so it is worth another try


@dataclass(frozen=True)
class Job:
    """A script or a command for `run_many`. `files` maps paths in the sandbox to their content."""

    id: JobId
    code: str | bytes | None = None
    _: KW_ONLY
    stdin: str | bytes | None = None
    args: Sequence[str] = ()
    files: Mapping[str, str | bytes] = dataclasses.field(default_factory=dict)
    timeout: float | None = None
    command: str | Sequence[str] | None = None  # in place of `code`: a string for bash, or a list with no shell
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    collect: Sequence[str] = ()  # the files to bring back

    def __post_init__(self) -> None:
        """Checks the shape only. Sizes are the sandbox's to refuse, so that such a job still gets its result."""
        if not is_id(self.id):
            arguments.refuse("id", f"a whole number, or a string of 1 to {_LONGEST_ID:,} characters", self.id)
        if self.command is None and not isinstance(self.code, str | bytes):
            arguments.refuse("code", "a string", self.code)
        if self.command is not None and (self.code is not None or self.args):
            raise InvalidArgument("A job with a `command` takes neither `code` nor `args`.")
        if self.command is not None and not (
            self.command and (isinstance(self.command, str) or _is_list(self.command))
        ):
            arguments.refuse("command", "a shell string, or a list that starts with a program", self.command)
        if not _is_list(self.collect) or len(self.collect) > _MOST_COLLECTED:
            arguments.refuse("collect", f"a list of up to {_MOST_COLLECTED} paths", self.collect)
        if not isinstance(self.stdin, str | bytes | None):
            arguments.refuse("stdin", "a string", self.stdin)
        if not _is_list(self.args):
            arguments.refuse("args", "a list of strings", self.args)
        if not isinstance(self.files, Mapping) or not all(
            isinstance(path, str) and isinstance(content, str | bytes) for path, content in self.files.items()
        ):
            arguments.refuse("files", 'paths with their content, such as {"in.txt": "1 2"}', self.files)
        if self.timeout is not None:
            arguments.seconds("timeout", self.timeout)
        # Copies, since a generator may reuse its list or dict while this job waits.
        object.__setattr__(self, "args", tuple(self.args))
        object.__setattr__(self, "files", dict(self.files))
        object.__setattr__(self, "env", arguments.env(self.env))
        object.__setattr__(self, "collect", tuple(arguments.path("a path in collect", each) for each in self.collect))
        if self.command and not isinstance(self.command, str):
            object.__setattr__(self, "command", tuple(self.command))

    @classmethod
    def from_dict(cls, given: object) -> Self:
        """None stands for a key that is left out, as it does in a table's export."""
        if not isinstance(given, Mapping):
            arguments.refuse("a job", "an object with `id` and `code`", given)
        for key in given:
            if key not in _KEYS:
                raise InvalidArgument(f"{values.shown(key)} is not one of a job's keys: {', '.join(_KEYS)}.")
        present = {key: value for key, value in given.items() if value is not None}
        if "id" not in present:
            raise InvalidArgument("The job has no `id`.")
        if "code" not in present and "command" not in present:
            raise InvalidArgument("The job has no `code` or `command`.")
        return cls(**present)


@dataclass(frozen=True, kw_only=True)
class JobResult(Execution):
    """An `Execution` under its job's id. If it was "refused" or "unavailable", only `error` says anything."""

    id: JobId | None  # type: ignore[assignment]  # None for a malformed job that has no id
    outcome: Outcome | NoAnswer  # type: ignore[assignment]
    execution_id: str | None  # its record in the audit log
    files: Mapping[str, bytes | None] = dataclasses.field(default_factory=dict)  # by `collect`; None if not to be had
    kept_changes: str | None = None  # the id that `stockade changes` has for what it did to the project
    restored: Restored | None = None  # how the snapshot came through

    def to_dict(self) -> dict[str, Any]:
        """Fit for JSON. A file that is not UTF-8 is {"base64": "..."}."""
        return {**super().to_dict(), "files": {path: _for_json(content) for path, content in self.files.items()}}

    @classmethod
    def of(cls, job_id: JobId, execution: Execution) -> Self:
        fields: dict[str, Any] = {**vars(execution), "id": job_id, "execution_id": execution.id}
        return cls(**fields)

    @classmethod
    def of_error(cls, job_id: JobId | None, outcome: Outcome | NoAnswer, name: str, message: str) -> Self:
        return cls(
            id=job_id,
            execution_id=None,
            outcome=outcome,
            error=ExecutionError(name, message),
            exit_code=None,
            stdout="",
            stderr="",
            results=[],
            state_kept=True,
            truncated=False,
            duration=0.0,
            cpu_time=0.0,
            peak_memory=0,
            changed_files=[],
            changed_files_truncated=False,
        )

    @property
    def answered(self) -> bool:
        """Whether the outcome is the code's own doing, and so fit to be graded."""
        return not isinstance(self.outcome, NoAnswer)


def _for_json(content: bytes | None) -> object:
    try:
        return None if content is None else content.decode()
    except UnicodeDecodeError as error:
        return {"base64": base64.b64encode(error.object).decode()}


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)


def is_id(value: object) -> TypeGuard[JobId]:
    if isinstance(value, str):
        return 0 < len(value) <= _LONGEST_ID
    return isinstance(value, int) and not isinstance(value, bool) and value.bit_length() <= 3 * _LONGEST_ID


def job_or_refusal(given: object) -> Job | JobResult:
    """One malformed job must not end the others."""
    try:
        return given if isinstance(given, Job) else Job.from_dict(given)
    except InvalidArgument as error:
        named = given.get("id") if isinstance(given, Mapping) else None
        return JobResult.of_error(named if is_id(named) else None, NoAnswer.REFUSED, type(error).__name__, str(error))


@dataclass(frozen=True)
class BatchSettings:
    """The checked arguments that all the sandboxes of a batch share."""

    policy: Policy
    backend: Backend
    new_sandbox: functools.partial[AsyncSandbox]  # holds the arguments other than those two
    prepare: Callable[[AsyncFiles], Awaitable[None]] | None = None  # uploads the files that every job gets
    calls_out: bool = False  # its code can call the host's functions or tools


async def run_job(job: Job, settings: BatchSettings) -> JobResult:
    """Raises only PolicyError, which every other job would meet too."""
    result = await _attempt(job, settings)
    if _may_have_been_killed_from_outside(result, settings.policy) and _is_safe_to_repeat(settings):
        if kept_id := result.kept_changes:  # no result would lead to them
            from stockade.sandbox import kept

            with contextlib.suppress(StockadeError):
                await runtime.in_thread(lambda: kept.discard(kept_id))
        return await _attempt(job, settings)
    return result


async def _attempt(job: Job, settings: BatchSettings) -> JobResult:
    box = settings.new_sandbox(settings.policy, backend=settings.backend)
    box.metadata["job"] = job.id  # if that makes the metadata too large, the start fails and the job is refused
    try:
        result = await _run_in(box, job, settings)
    finally:
        try:
            await box.close()
        except asyncio.CancelledError:  # the batch was stopped during the close, and must leave no sandbox open
            await box.close()
            raise
    return dataclasses.replace(result, restored=box.info().restored, kept_changes=_kept_changes(box))


def _kept_changes(box: AsyncSandbox) -> str | None:
    """A project's changes take their sandbox's id, so no search through all that are kept is needed."""
    if not box.policy.project:
        return None
    from stockade.sandbox.project.store import Store  # most batches never need it

    return box.sandbox_id if Store.named(box.sandbox_id).has("record.json") else None


async def _run_in(box: AsyncSandbox, job: Job, settings: BatchSettings) -> JobResult:
    has_begun = False
    try:
        if settings.prepare:
            await settings.prepare(box.files)
        for path, content in job.files.items():
            await box.files.write(path, content)
        await box.start()
        has_begun = True
        execution = await _execute(box, job)
        files = await _collect(box, job.collect, execution)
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
    return dataclasses.replace(JobResult.of(job.id, execution), files=files)


async def _execute(box: AsyncSandbox, job: Job) -> Execution:
    shared: dict[str, Any] = {"stdin": job.stdin, "timeout": job.timeout, "env": job.env}
    if job.code is None:
        assert job.command
        return await box.commands.run(job.command, **shared)
    if box.info().restored:
        return await run_as_cell(box, job.code, args=job.args, **shared)
    return await box.run_script(job.code, args=job.args, **shared)


async def _collect(box: AsyncSandbox, paths: Sequence[str], execution: Execution) -> dict[str, bytes | None]:
    """Together they may take `max_output`. The code decides what is there, so a miss is no failure of ours."""
    files: dict[str, bytes | None] = dict.fromkeys(paths)
    room = box.policy.max_output
    for path in files:
        try:
            files[path] = content = await box.files.read(path, max_size=max(room, 1))
            room -= len(content)
        except FileError:
            continue
        except SandboxClosed:
            if execution.outcome in (Outcome.OK, Outcome.ERROR):  # otherwise its own end took the sandbox along
                raise
    return files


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


def _is_safe_to_repeat(settings: BatchSettings) -> bool:
    policy = settings.policy
    return not (settings.calls_out or policy.allowed_domains or any(mount.writable for mount in policy.mounts))
