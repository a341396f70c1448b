"""What becomes of a client's calls, and of its sandbox's timeout, while a person has control of a desktop."""

import asyncio
import contextlib
from datetime import UTC, datetime, timedelta

from stockade.errors import StockadeError
from stockade.server.hosted import Hosted, ServedDesktop
from stockade.server.problems import Problem

_TICK = 0.25  # seconds
_MOST_NOTICE = 5  # seconds before a client's deadline at which it is answered


async def wait_for_hand_back(hosted: Hosted, timeout: float | None) -> None:
    """The SDKs count `timeout` themselves, and nothing that we send puts it off. So they are told why, just before."""
    box = hosted.box
    assert isinstance(box, ServedDesktop)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout and timeout - min(timeout / 4, _MOST_NOTICE)):
            await box.wait_for_hand_back()
            return
    if holder := box.controller:
        message = f"{holder} has control of the desktop, so this call was not carried out. Make it again to wait longer"
        raise Problem(408, message, reason="held")


async def stop_the_clock(hosted: Hosted) -> None:
    """Until the person hands back or leaves, as far as `max_lifetime` allows. A forgotten desktop still ends."""
    record, before = hosted.record, datetime.now(UTC)

    def runs() -> bool:
        return hosted.is_alive and record.state == "running"

    with contextlib.suppress(StockadeError):  # it has ended
        while runs() and (hosted.is_attended or hosted.processes.refusal):  # which is set during a pause
            if not hosted.processes.refusal:
                with hosted.call():
                    await hosted.outlast(hosted.longest_timeout)
            await asyncio.sleep(_TICK)
            if runs():
                now = datetime.now(UTC)
                latest = now + timedelta(seconds=hosted.longest_span)
                record.ends_at, before = min(record.ends_at + (now - before), latest), now
        if runs():
            left = max(_TICK, (record.ends_at - datetime.now(UTC)).total_seconds())
            with hosted.call():
                await hosted.run_for(min(left, hosted.longest_timeout))
