"""Asks a person, or whatever stands for one. Anything but a clear yes is a no."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from stockade import runtime
from stockade.errors import InvalidArgument
from stockade.results import Finding

POLICY = "policy"  # who decided, where no person did
UNANSWERED = "nobody answered"
HOST_GRANT = "connect to "  # how a question about an unlisted host begins
_UNNAMED = "approver"

Kind = Literal["code", "command", "file", "tool", "connection"]


@dataclass(frozen=True, kw_only=True)
class ApprovalRequest:
    id: str
    kind: Kind
    code: str  # the code or command; for a file call, a line that describes it
    findings: list[Finding]
    sandbox_id: str
    metadata: dict[str, Any]
    details: dict[str, Any] = field(default_factory=dict)  # where given: language, cwd, args, path, env's names


@dataclass(frozen=True)
class Decision:
    """With scope "sandbox", a yes also covers what the same rules flag, waiting or later, in this sandbox only."""

    allow: bool
    by: str | None = None
    reason: str | None = None
    scope: Literal["once", "sandbox"] = "once"

    def __post_init__(self) -> None:
        if not isinstance(self.allow, bool):
            raise InvalidArgument(f"allow must be True or False, not {self.allow!r}.")
        if self.scope not in ("once", "sandbox"):
            raise InvalidArgument(f'scope must be "once" or "sandbox", not {self.scope!r}.')
        if not (self.by is None or (isinstance(self.by, str) and 0 < len(self.by) <= 200 and self.by.isprintable())):
            raise InvalidArgument(f"by must be a name of at most 200 printable characters, not {self.by!r}.")
        if not isinstance(self.reason, str | None):
            raise InvalidArgument(f"reason must be a string, not {self.reason!r}.")


Approver = Callable[[ApprovalRequest], bool | Decision | Awaitable[bool | Decision]]


def rules_of(kind: Kind, findings: Iterable[Finding]) -> set[str]:
    """A request is not asked about once all of these are granted."""
    return {finding.rule for finding in findings if finding.is_flagged} or {f"unflagged {kind}"}


def grantable(rules: set[str]) -> set[str]:
    """A yes to one thing that could not be read says nothing about the next."""
    return rules - {"unreadable"}


class HeldApprover:
    """Lets the gate call an approver without keeping it alive, since an approver may refer to its own sandbox."""

    def __init__(self, approver: Approver) -> None:
        self._approver = approver

    def weakly(self) -> Approver:
        held = weakref.ref(self)
        return lambda request: holder._approver(request) if (holder := held()) else False


async def ask(approver: Approver | None, request: ApprovalRequest, timeout: float) -> Decision:
    if approver is None:
        return Decision(False, POLICY, 'there is no approver to ask; pass `approver`, or set review="log"')
    try:
        async with asyncio.timeout(timeout) as deadline:
            answer = await runtime.call_apart(lambda: approver(request))
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return Decision(False, POLICY, "the approver was cancelled")
    except Exception as error:
        if deadline.expired():
            return Decision(False, POLICY, f"{UNANSWERED} within `approval_timeout` ({timeout:g} s)")
        return Decision(False, POLICY, f"the approver raised {type(error).__name__}: {str(error)[:500]}")
    if isinstance(answer, bool):
        return Decision(answer, _UNNAMED)
    if isinstance(answer, Decision):
        return Decision(answer.allow, answer.by or _UNNAMED, answer.reason and answer.reason[:2000], answer.scope)
    return Decision(False, POLICY, f"the approver gave a {type(answer).__name__}, not a bool or a Decision")
