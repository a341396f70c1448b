"""What the operator has chosen. Nothing that a client sends reaches it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from stockade.agents.tools import Tool
from stockade.gate.approval import ApprovalRequest, Decision
from stockade.policy import Policy
from stockade.sandbox.facades import AsyncSandbox

AsyncApprover = Callable[[ApprovalRequest], Awaitable[Decision]]


@dataclass(frozen=True, kw_only=True)
class Offer:
    policy: Policy
    tools: Sequence[Tool]
    start: Callable[[AsyncApprover, dict[str, str]], Awaitable[AsyncSandbox]]  # given labels for the audit log
    word_question: Callable[[ApprovalRequest], str]  # what a person is shown
