"""The queue of requests that wait for an operator, and how the console describes them and the running sandboxes."""

import asyncio
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from stockade.gate.approval import POLICY, ApprovalRequest, Decision
from stockade.results import Severity
from stockade.server.hosted import Hosted
from stockade.server.problems import Problem

# An agent must not be able to bury other agents' requests, or fill the server's memory with its own.
MOST_FOR_ONE_SANDBOX = 20
_LONGEST_SUMMARY = 200
_TIMEOUT = 0.3  # a sandbox that is slower than this shows its last figures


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


async def describe(sandboxes: Sequence[Hosted], waiting: Sequence[Waiting]) -> list[dict[str, Any]]:
    if readings := [task for each in sandboxes if (task := each.samples.refresh())]:
        await asyncio.wait(readings, timeout=_TIMEOUT)
    asking = [each.request.sandbox_id for each in waiting]
    return [_sandbox(each, asking.count(each.id)) for each in sandboxes]


def holds_text(hosted: Hosted, text: str) -> bool:
    labels = (f"{key}={value}" for key, value in hosted.metadata.items())
    return any(
        text.casefold() in each.casefold() for each in (hosted.id, hosted.key.name, hosted.template.name, *labels)
    )


def _sandbox(hosted: Hosted, waiting: int) -> dict[str, Any]:
    info, sample = hosted.box.info(), hosted.samples.latest
    return {
        "id": hosted.id,
        "key": hosted.key.name,
        "template": hosted.template.name,
        "backend": info.backend,
        "is_desktop": hosted.template.desktop,
        "metadata": hosted.metadata,
        "policy": info.policy.to_dict(),
        "seconds_left": -_since(hosted.ends_at),
        "memory": sample and sample.memory,
        "cpu": sample and sample.cpu_share * info.policy.cpus,
        "waiting": waiting,
    }


def in_brief(waiting: Waiting, hosted: Hosted | None) -> dict[str, Any]:
    request, waited = waiting.request, _since(waiting.asked_at)
    severities = {finding.severity for finding in request.findings}
    return {
        "id": request.id,
        "kind": request.kind,
        "sandbox_id": request.sandbox_id,
        "key": hosted and hosted.key.name,
        "summary": waiting.summary,
        "severity": next((each for each in (Severity.HIGH, Severity.MEDIUM) if each in severities), None),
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
        "details": request.details,
    }


def _since(moment: datetime) -> float:
    return (datetime.now(UTC) - moment).total_seconds()
