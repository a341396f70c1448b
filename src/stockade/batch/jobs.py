"""What a batch takes and what it gives."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, TypeGuard

from stockade.errors import InvalidArgument
from stockade.policy import values
from stockade.results import Execution, ExecutionError, Outcome
from stockade.sandbox import arguments

JobId = str | int

_LONGEST_ID = 1000
_KEYS = ("id", "code", "stdin", "args", "files", "timeout")


class NoAnswer(enum.StrEnum):
    """The outcomes that say nothing about the code."""

    REFUSED = "refused"  # it would be again
    UNAVAILABLE = "unavailable"  # our failure, so it is worth another try


@dataclass(frozen=True)
class Job:
    """A script for `run_many`. `files` maps paths in the sandbox to their content."""

    id: JobId
    code: str | bytes
    _: KW_ONLY
    stdin: str | bytes | None = None
    args: Sequence[str] = ()
    files: Mapping[str, str | bytes] = dataclasses.field(default_factory=dict)
    timeout: float | None = None

    def __post_init__(self) -> None:
        """Checks the shape only. Sizes are the sandbox's to refuse, so that such a job still gets its result."""
        if not is_id(self.id):
            arguments.refuse("id", f"a whole number, or a string of 1 to {_LONGEST_ID:,} characters", self.id)
        if not isinstance(self.code, str | bytes):
            arguments.refuse("code", "a string", self.code)
        if not isinstance(self.stdin, str | bytes | None):
            arguments.refuse("stdin", "a string", self.stdin)
        if not isinstance(self.args, list | tuple) or not all(isinstance(each, str) for each in self.args):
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

    @classmethod
    def from_dict(cls, given: object) -> Self:
        """None stands for a key that is left out, as it does in a table's export."""
        if not isinstance(given, Mapping):
            arguments.refuse("a job", "an object with `id` and `code`", given)
        for key in given:
            if key not in _KEYS:
                raise InvalidArgument(f"{values.shown(key)} is not one of a job's keys: {', '.join(_KEYS)}.")
        present = {key: value for key, value in given.items() if value is not None}
        for key in ("id", "code"):
            if key not in present:
                raise InvalidArgument(f"The job has no `{key}`.")
        return cls(**present)


@dataclass(frozen=True, kw_only=True)
class JobResult(Execution):
    """An `Execution` under its job's id. If it was "refused" or "unavailable", only `error` says anything."""

    id: JobId | None  # type: ignore[assignment]  # None for a malformed job that has no id
    outcome: Outcome | NoAnswer  # type: ignore[assignment]
    execution_id: str | None  # its record in the audit log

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
