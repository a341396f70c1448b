"""The requests that wait for an operator."""

import asyncio
import functools
from dataclasses import dataclass
from datetime import UTC, datetime

from stockade.gate.approval import POLICY, ApprovalRequest, Decision
from stockade.server.problems import Problem

# An agent must not be able to bury other agents' requests, or fill the server's memory with its own.
MOST_FOR_ONE_SANDBOX = 20
_LONGEST_SUMMARY = 200


@dataclass(frozen=True)
class Waiting:
    request: ApprovalRequest
    asked_at: datetime
    answer: asyncio.Future[Decision]

    @functools.cached_property
    def summary(self) -> str:
        """The first flagged line, or else the first line."""
        code = self.request.code
        number = min((finding.line for finding in self.request.findings if finding.is_flagged), default=1)
        from_there = code.split("\n", max(number - 1, 0))[-1].strip() or code.strip()
        return from_there[:_LONGEST_SUMMARY].partition("\n")[0]


class ApprovalQueue:
    """Use it on one event loop: the gate awaits `ask` on the loop of the call that needs the approval."""

    def __init__(self) -> None:
        self._waiting: dict[str, Waiting] = {}

    async def ask(self, request: ApprovalRequest) -> Decision:
        """The approver. The gate cancels it when the time is up, the client hangs up or the sandbox ends."""
        if sum(each.request.sandbox_id == request.sandbox_id for each in self.waiting()) >= MOST_FOR_ONE_SANDBOX:
            return Decision(False, POLICY, f"{MOST_FOR_ONE_SANDBOX} requests of this sandbox are waiting already")
        waiting = Waiting(request, datetime.now(UTC), asyncio.get_running_loop().create_future())
        self._waiting[request.id] = waiting
        try:
            return await waiting.answer
        finally:
            del self._waiting[request.id]

    def waiting(self) -> list[Waiting]:
        """Oldest first."""
        return [each for each in self._waiting.values() if not each.answer.done()]

    def get(self, request_id: str) -> Waiting:
        waiting = self._waiting.get(request_id)
        if waiting is None or waiting.answer.done():
            raise Problem(404, "That request is no longer waiting: it was answered, withdrawn or timed out.")
        return waiting

    def decide(self, request_id: str, decision: Decision) -> None:
        self.get(request_id).answer.set_result(decision)
