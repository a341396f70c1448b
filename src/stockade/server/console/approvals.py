"""The requests that wait for an operator."""

import asyncio
import functools
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from stockade.gate.approval import POLICY, ApprovalRequest, Decision, grantable, rules_of
from stockade.results import Finding, Severity
from stockade.server.hosted import Hosted

# An agent must not be able to bury other agents' requests, or fill the server's memory with its own.
MOST_FOR_ONE_SANDBOX = 20
_LONGEST_SUMMARY = 200


@dataclass(frozen=True)
class Waiting:
    request: ApprovalRequest
    asked_at: datetime
    answer: asyncio.Future[Decision]

    @functools.cached_property
    def worst(self) -> Finding | None:
        flagged = (finding for finding in self.request.findings if finding.is_flagged)
        return min(flagged, key=lambda each: (each.severity != Severity.HIGH, each.line), default=None)

    @functools.cached_property
    def summary(self) -> str:
        """The line of the worst finding, or else the first line."""
        code, number = self.request.code, self.worst.line if self.worst else 1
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

    def get(self, request_id: str) -> Waiting | None:
        waiting = self._waiting.get(request_id)
        return None if waiting is None or waiting.answer.done() else waiting


def in_brief(waiting: Waiting, hosted: Hosted | None) -> dict[str, Any]:
    request, waited = waiting.request, _since(waiting.asked_at)
    return {
        "id": request.id,
        "kind": request.kind,
        "sandbox_id": request.sandbox_id,
        "key": hosted and hosted.key.name,
        "summary": waiting.summary,
        "severity": waiting.worst and waiting.worst.severity,
        "line": waiting.worst and waiting.worst.line,
        "seconds_waited": waited,
        "seconds_left": hosted and min(hosted.box.policy.approval_timeout - waited, -_since(hosted.ends_at)),
    }


def in_full(waiting: Waiting, hosted: Hosted | None) -> dict[str, Any]:
    request = waiting.request
    return {
        **in_brief(waiting, hosted),
        "template": hosted and hosted.template.name,
        "metadata": hosted.metadata if hosted else request.metadata,
        "code": request.code,
        "lines": request.code.removesuffix("\n").count("\n") + 1,
        "findings": [vars(finding) for finding in request.findings],
        "rules": sorted({finding.rule for finding in request.findings if finding.is_flagged}),
        "grants": sorted(grantable(rules_of(request.kind, request.findings))),
        "details": request.details,
    }


def _since(moment: datetime) -> float:
    return (datetime.now(UTC) - moment).total_seconds()
