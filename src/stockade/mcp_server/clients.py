"""Each client's calls, and its sandbox: started at its first call, and closed when it leaves or has been idle."""

import asyncio
import contextvars
import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stockade import runtime
from stockade.agents import replies
from stockade.agents.change_tools import copied_folders
from stockade.agents.checkpoints import ROLLBACK
from stockade.agents.replies import Reply
from stockade.agents.tool import Tool
from stockade.agents.toolbox import Toolbox
from stockade.errors import CloseReason, SandboxClosed, StockadeError
from stockade.gate.approval import POLICY, ApprovalRequest, Decision
from stockade.policy import Policy
from stockade.sandbox.facades import AsyncSandbox

AsyncApprover = Callable[[ApprovalRequest], Awaitable[Decision]]

MOST_SESSIONS = 4096  # with a sandbox or without
_MOST_CALLS = 64  # of one client, at once
_START_AGAIN = "Its files and variables are gone. The next call gets a new sandbox."
_START_AGAIN_IN_PROJECT = (
    "Any changes to the project are kept: tell the user to review them with `stockade changes list`. "
    "The next call gets a new sandbox, with only the changes that the user has applied by then."
)
_OR_ROLL_BACK = f"To get a checkpoint back, call {ROLLBACK} next. Otherwise:"
_ACCIDENTS = (CloseReason.CRASHED, CloseReason.MEMORY, CloseReason.DISK, CloseReason.UNRESPONSIVE, CloseReason.PROTOCOL)
_CALL_ENDED = Decision(False, POLICY, "the tool call ended before anyone answered")

_logger = logging.getLogger(__name__)
# A sandbox has one approver, and calls run side by side: this says whose question it is.
_current: contextvars.ContextVar["RunningCall"] = contextvars.ContextVar("call")


@dataclass(frozen=True, kw_only=True)
class Offer:
    """What the operator has chosen. Nothing that a client sends reaches it."""

    policy: Policy
    tools: Sequence[Tool]
    start: Callable[[AsyncApprover, dict[str, str]], Awaitable[AsyncSandbox]]  # given labels for the audit log
    word_question: Callable[[ApprovalRequest], str]  # what a person is shown
    unattended: Decision  # the answer to every question, for a client that cannot ask a person
    after_close: Callable[[AsyncSandbox], None]  # it may block


@dataclass(frozen=True)
class Question:
    request: ApprovalRequest
    answer: asyncio.Future[Decision]  # cancelled once nobody waits for it

    def settle(self, decision: Decision) -> None:
        if not self.answer.done():
            self.answer.set_result(decision)


class RunningCall:
    """A tool call as a task of its own, since in protocol 2026-07-28 it outlives the request that asks a person."""

    def __init__(
        self, name: str, arguments: dict[str, Any] | None, work: Callable[["RunningCall"], Awaitable[Reply]]
    ) -> None:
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


class Busy(StockadeError):
    """A limit of the server's own is reached."""


class Clients:
    def __init__(self, offer: Offer, most_sandboxes: int = 1, idle_timeout: float | None = None) -> None:
        self.offer = offer
        self.idle_timeout = idle_timeout
        self._most_sandboxes = most_sandboxes
        self._by_session: dict[str, Client] = {}
        self._starts: set[asyncio.Task[AsyncSandbox]] = set()  # one for each sandbox, until it has been closed
        self._closing: set[asyncio.Task[None]] = set()

    def of(self, session_id: str, name: str) -> "Client":
        client = self._by_session.pop(session_id, None) or Client(self, name)
        self._by_session[session_id] = client  # the most recent is last
        if len(self._by_session) > MOST_SESSIONS:  # a client may vanish without ending its session
            self.dismiss(next(key for key, each in self._by_session.items() if not each.has_sandbox))
        return client

    def dismiss(self, session_id: str) -> None:
        if client := self._by_session.pop(session_id, None):
            client.leave()

    async def close(self) -> None:
        for session_id in list(self._by_session):
            self.dismiss(session_id)
        await self.wait_for_closing()

    async def wait_for_closing(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing)

    def start_sandbox(self, approver: AsyncApprover, labels: dict[str, str]) -> asyncio.Task[AsyncSandbox]:
        if len(self._starts) >= self._most_sandboxes:
            raise Busy(f"All {self._most_sandboxes} of the server's sandboxes are in use (--max-clients). Try later.")
        start = asyncio.ensure_future(self.offer.start(approver, labels))
        self._starts.add(start)
        return start

    def close_sandbox(self, start: asyncio.Task[AsyncSandbox]) -> None:
        async def close() -> None:
            start.cancel()
            await asyncio.wait([start])
            try:
                if not start.cancelled() and start.exception() is None:
                    await start.result().close()
                    await asyncio.to_thread(self.offer.after_close, start.result())
            finally:
                self._starts.discard(start)

        closing = asyncio.create_task(close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)


class Client:
    def __init__(self, clients: Clients, name: str) -> None:
        self.name = name  # as the client gave it, unverified
        self._clients = clients
        self._start: asyncio.Task[AsyncSandbox] | None = None
        self._toolbox: Toolbox | None = None  # it holds the background jobs
        self._calls: list[RunningCall] = []
        self._parked: dict[str, tuple[RunningCall, Question]] = {}
        self._idle: asyncio.TimerHandle | None = None
        self._news: str | None = None  # of a sandbox that ended between calls
        self._wreck: AsyncSandbox | None = None  # one that crashed, and is kept in case a rollback comes next

    @property
    def has_sandbox(self) -> bool:
        return self._start is not None

    def begin(self, name: str, arguments: dict[str, Any] | None) -> RunningCall:
        if len(self._calls) >= _MOST_CALLS:
            raise Busy(f"{_MOST_CALLS} calls are under way already. Wait for one to end.")
        if self._idle:
            self._idle.cancel()
        call = RunningCall(name, arguments, self._carry_out)
        self._calls.append(call)
        call.task.add_done_callback(lambda _: self._ended(call))
        return call

    def park(self, call: RunningCall, question: Question) -> str:
        """Keeps a call while a person is asked. Gives the ticket with which it can be resumed, once."""
        ticket = secrets.token_urlsafe(24)
        self._parked[ticket] = call, question
        question.answer.add_done_callback(lambda _: self._parked.pop(ticket, None))
        return ticket

    def resume(self, ticket: str, name: str, arguments: dict[str, Any] | None) -> tuple[RunningCall, Question] | None:
        parked = self._parked.get(ticket)
        if parked is None or (parked[0].name, parked[0].arguments or {}) != (name, arguments or {}):
            return None
        return self._parked.pop(ticket)

    def leave(self) -> None:
        for call in self._calls:
            call.task.cancel()
        self._drop(self._start)

    async def _approver(self, request: ApprovalRequest) -> Decision:
        # A connection does not say which call made it, and may come from a program that an earlier one started.
        call = next(iter(self._calls), None) if request.kind == "connection" else _current.get(None)
        if call is None:
            return Decision(False, POLICY, "it is no part of a tool call, so there is nobody to ask")
        question = Question(request, asyncio.get_running_loop().create_future())
        call._events.put_nowait(question)
        if request.kind == "connection":  # or it would hold up every later one until its time is up
            call.task.add_done_callback(lambda _: question.settle(_CALL_ENDED))
        return await question.answer

    async def _carry_out(self, call: RunningCall) -> Reply:
        offer = self._clients.offer
        again = _START_AGAIN_IN_PROJECT if copied_folders(offer.policy) else _START_AGAIN
        if self._news:
            news, self._news = self._news, None
            return Reply(f"[error] This call did not run. {news} {again}", is_error=True)
        if self._wreck and call.name != ROLLBACK:
            if self._wreck.status == "closed":
                self._drop(self._start)
            self._wreck = None
        start = sandbox = None
        try:
            if self._start is None:
                await self._clients.wait_for_closing()  # or a place that is being freed would count as taken
            start = self._start = self._start or self._clients.start_sandbox(self._approver, {"mcp_client": self.name})
            sandbox = await asyncio.shield(start)
            if self._toolbox is None or self._toolbox.sandbox is not sandbox:
                self._toolbox = Toolbox(sandbox, offer.tools)
            return await call.carry_out(self._toolbox)
        except SandboxClosed as closed:
            may_revive = start is self._start and call.name != ROLLBACK and closed.reason in _ACCIDENTS
            if may_revive and self._toolbox and self._toolbox.can_roll_back:
                self._wreck, again = sandbox, f"{_OR_ROLL_BACK} {again}"
            else:
                self._drop(start)
            return Reply(f"[error] {str(closed).removesuffix(' Start a new one.')} {again}", is_error=True)
        except Exception as error:
            if sandbox is None:
                self._drop(start)
            if not isinstance(error, StockadeError):
                raise
            _logger.warning("A call failed: %r", str(error))
            return replies.of_error(error)

    def _ended(self, call: RunningCall) -> None:
        self._calls.remove(call)
        if self._start and not self._calls and self._clients.idle_timeout is not None:
            self._idle = asyncio.get_running_loop().call_later(self._clients.idle_timeout, self._expire)

    def _expire(self) -> None:
        self._news = f"The sandbox was closed after {self._clients.idle_timeout:g} s without a call."
        self._drop(self._start)

    def _drop(self, start: asyncio.Task[AsyncSandbox] | None) -> None:
        if start and start is self._start:  # a call beside this one may have replaced it
            self._start = self._toolbox = self._wreck = None
            if self._idle:
                self._idle.cancel()
            self._clients.close_sandbox(start)
