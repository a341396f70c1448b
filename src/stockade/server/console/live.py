"""Describes the running sandboxes, and the requests that wait in them."""

import asyncio
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from stockade.errors import StockadeError
from stockade.findings import Severity
from stockade.server.console.approvals import Waiting
from stockade.server.hosted import Hosted

_SAMPLE_SECONDS = 2
_PATIENCE = 0.3  # a sandbox that is slower than this shows its last figures


@dataclass
class _Gauge:
    taken: float
    cpu_time: float = 0
    memory: int | None = None
    cores: float | None = None
    reading: asyncio.Task[None] | None = None


class Gauges:
    """A sandbox is asked only while somebody looks at it, and no more often for many onlookers than for one."""

    def __init__(self) -> None:
        self._gauges: weakref.WeakKeyDictionary[Hosted, _Gauge] = weakref.WeakKeyDictionary()

    async def describe(self, sandboxes: Sequence[Hosted], waiting: Sequence[Waiting]) -> list[dict[str, Any]]:
        if readings := [task for each in sandboxes if (task := self._refresh(each))]:
            await asyncio.wait(readings, timeout=_PATIENCE)
        asking = [each.request.sandbox_id for each in waiting]
        return [_sandbox(each, self._gauges[each], asking.count(each.id)) for each in sandboxes]

    def _refresh(self, hosted: Hosted) -> asyncio.Task[None] | None:
        gauge = self._gauges.setdefault(hosted, _Gauge(time.monotonic() - _since(hosted.started_at)))
        if gauge.reading or (gauge.memory is not None and time.monotonic() - gauge.taken < _SAMPLE_SECONDS):
            return None
        gauge.reading = asyncio.create_task(_read(hosted, gauge))
        return gauge.reading


async def _read(hosted: Hosted, gauge: _Gauge) -> None:
    try:
        usage = await hosted.box.usage()
    except StockadeError:
        gauge.memory = gauge.cores = None
    else:
        now = time.monotonic()
        cores = (usage.cpu_time - gauge.cpu_time) / max(now - gauge.taken, 0.001)
        gauge.cores = min(max(0, cores), hosted.box.policy.cpus)  # the guest's claim can be anything
        gauge.taken, gauge.cpu_time, gauge.memory = now, usage.cpu_time, usage.memory
    finally:
        gauge.reading = None


def holds_text(hosted: Hosted, text: str) -> bool:
    labels = (f"{key}={value}" for key, value in hosted.metadata.items())
    return any(
        text.casefold() in each.casefold() for each in (hosted.id, hosted.key.name, hosted.template.name, *labels)
    )


def _sandbox(hosted: Hosted, gauge: _Gauge, waiting: int) -> dict[str, Any]:
    info = hosted.box.info()
    return {
        "id": hosted.id,
        "key": hosted.key.name,
        "template": hosted.template.name,
        "backend": info.backend,
        "is_desktop": hosted.template.desktop,
        "metadata": hosted.metadata,
        "policy": info.policy.to_dict(),
        "seconds_left": -_since(hosted.ends_at),
        "memory": gauge.memory,
        "cpu": gauge.cores,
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
