"""For frameworks that bring their own tools, and ask a sandbox only to run programs and to move files."""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stockade.agents import descriptions, replies
from stockade.errors import ApprovalDenied, InvalidArgument, PolicyViolation, file_error
from stockade.policy import Policy
from stockade.results import Execution, Outcome
from stockade.sandbox.facades import AsyncSandbox


class Finished(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str  # it ends with what the sandbox has to say, since the framework shows a model nothing else
    timed_out: bool = False
    truncated: bool = False


async def run(box: AsyncSandbox, command: str | Sequence[str], **options: Any) -> Finished:
    """A command that may not run is a result too, so that the model can try another way."""
    try:
        ran = await box.commands.run(command, **options)
    except (ApprovalDenied, InvalidArgument, PolicyViolation) as error:
        return Finished(replies.REFUSED, "", replies.of_error(error).text)
    stderr = ran.stderr + notes(ran, ran.stderr)
    return Finished(replies.exit_code(ran), ran.stdout, stderr, ran.outcome == Outcome.TIMEOUT, ran.truncated)


def notes(ran: Execution, after: str) -> str:
    """Lines for what the sandbox refused or stopped, to follow the text `after`."""
    lines = [f"[refused] {denial}\n" for denial in ran.denials]
    if ran.outcome in (Outcome.TIMEOUT, Outcome.MEMORY):
        lines.append(f"[{ran.outcome}] {ran.error}\n")
    return "\n" * bool(lines and after and not after.endswith("\n")) + "".join(lines)


@contextlib.contextmanager
def refusals_as_permission_errors(path: str) -> Iterator[None]:
    """The frameworks tell a model of a PermissionError, and end the run at an error that they do not know."""
    try:
        yield
    except (ApprovalDenied, PolicyViolation) as error:
        raise file_error(errno.EACCES, str(error), path) from error


def describe(policy: Policy) -> str:
    """The policy, for a system prompt. The framework names the working folder itself."""
    say = descriptions
    rules = (say.say_commands, say.say_limits, say.say_network, say.say_review)
    return " ".join(filter(None, (rule(policy) for rule in rules)))
