"""Describes the running sandboxes, and the requests that wait in them."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from stockade.results import Severity
from stockade.server.console.approvals import Waiting
from stockade.server.hosted import Hosted

_TIMEOUT = 0.3  # a sandbox that is slower than this shows its last figures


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
