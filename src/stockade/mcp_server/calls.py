"""One tool call. It is a task of its own, since in protocol 2026-07-28 it outlives the request that asks a person."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from stockade import runtime
from stockade.agents.replies import Reply
from stockade.agents.toolbox import Toolbox
from stockade.gate.approval import POLICY, ApprovalRequest, Decision

# A sandbox has one approver, and calls run side by side: this says whose question it is.
_current: contextvars.ContextVar["Call"] = contextvars.ContextVar("call")


@dataclass(frozen=True)
class Question:
    request: ApprovalRequest
    answer: asyncio.Future[Decision]  # cancelled once nobody waits for it

    def settle(self, decision: Decision) -> None:
        if not self.answer.done():
            self.answer.set_result(decision)


async def approver(request: ApprovalRequest) -> Decision:
    call = _current.get(None)
    if call is None:
        return Decision(False, POLICY, "it is no part of a tool call, so there is nobody to ask")
    question = Question(request, asyncio.get_running_loop().create_future())
    call._events.put_nowait(question)
    return await question.answer


class Call:
    def __init__(self, name: str, arguments: dict[str, Any] | None, work: Callable[["Call"], Awaitable[Reply]]) -> None:
        self.name = name
        self.arguments = arguments
        self._events: asyncio.Queue[Question | None] = asyncio.Queue()
        self.task = asyncio.ensure_future(work(self))
        self.task.add_done_callback(lambda _: self._events.put_nowait(None))

    async def next_event(self) -> Question | Reply:
        question = await self._events.get()
        if question:
            return question
        return Reply("[error] The call was cancelled.", is_error=True) if self.task.cancelled() else self.task.result()

    async def carry_out(self, toolbox: Toolbox) -> Reply:
        async def on_runtime() -> Reply:
            _current.set(self)
            return await toolbox.carry_out(self.name, self.arguments)

        return await runtime.run_awaiting(on_runtime())
