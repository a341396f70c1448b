"""Says how an execution ended, in words that tell a model what to change."""

import signal

from stockade.channel.messages import Ending
from stockade.findings import Denial
from stockade.policy import Policy
from stockade.policy.values import format_size, writable_workspace
from stockade.results import ExecutionError, Outcome

KILLED = (-9, 137)  # by SIGKILL, directly or as a shell reports it


def judge(
    ending: Ending, policy: Policy, timeout: float | None, *, is_cell: bool, killed_for_memory: bool
) -> tuple[Outcome, ExecutionError | None]:
    raised = ending.error and ExecutionError(ending.error.name, ending.error.value, ending.error.traceback)
    if ending.stopped_by == "timeout":
        message = f"The execution was stopped at its time limit of {timeout or 0:g} s.{ending.problem}"
        # The interrupt's frames show where the time went.
        frames = raised.traceback.removesuffix("KeyboardInterrupt\n") if raised else ""
        return Outcome.TIMEOUT, ExecutionError("TimeoutError", message, frames and f"{frames}TimeoutError: {message}\n")
    if killed_for_memory:
        message = f"The process was killed at the sandbox's memory limit of {format_size(policy.memory)}."
        return Outcome.MEMORY, ExecutionError("MemoryError", message)
    if raised:
        return Outcome.MEMORY if ending.out_of_memory else Outcome.ERROR, raised
    if ending.status is None or (ending.status == 0 and not is_cell):
        return Outcome.OK, None
    subject = "The kernel" if is_cell else "The process"
    if ending.status < 0:
        return Outcome.CRASHED, ExecutionError("Killed", f"{subject} was killed by {_signal_name(-ending.status)}.")
    if ending.problem:
        return Outcome.CRASHED, ExecutionError("StartError", ending.problem)
    error = ExecutionError("ExitError", f"{subject} exited with code {ending.status}.")
    return Outcome.CRASHED if is_cell else Outcome.ERROR, error


def read_only_denial(policy: Policy) -> Denial:
    """The kernel's error names neither the rule nor where to write instead."""
    allowed = ", ".join([*writable_workspace(policy.paths), "/tmp"])
    return Denial("paths", "/workspace", f"The policy's `paths` rule makes most folders read-only. Allowed: {allowed}.")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
