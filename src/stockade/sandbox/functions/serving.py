"""Serves a guest's calls, one on each stream: reads it, checks it, has the gate admit it, and only then runs it."""

import asyncio
import builtins
import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from stockade import runtime
from stockade.errors import ApprovalDenied, AuditError, PolicyViolation, StockadeError
from stockade.gate.actions import Action
from stockade.protocol import calls, messages, wire
from stockade.protocol.channel import Stream, printable
from stockade.results import Denial
from stockade.sandbox.functions.offer import Offer
from stockade.sandbox.session import Session

_SMALL = 16 << 10  # read on the thread that all sandboxes share, and sent with no wait for credit
# JSON takes up to fifty times its size while it is read, and half of that afterwards.
_LARGE, _MOST_LARGE = 256 << 10, 4
_LONGEST_RECORDED = 1000
_LONGEST_MESSAGE = 10_000
# Cancelling cannot stop a function that is not async, or such an approver.
_MOST_THREADS = 4 * calls.MOST_AT_ONCE


_Checked = tuple[str, str, Callable[[], Any]]  # a call's name, the call as Python would write it, and what to run


class _Returned(NamedTuple):
    data: bytes
    outcome: dict[str, Any]  # for the log


class _BadCall(Exception):
    def __init__(self, text: str, error: Exception) -> None:
        self.text, self.error = text, error


class Calls:
    def __init__(self, session: Session, offer: Offer) -> None:
        self._session = session
        self._offer = weakref.ref(offer)
        self.listing = offer.listing
        self.workers = runtime.Workers()
        self.caller: runtime.Caller | None = None  # of the latest cell or script
        self._tasks: set[asyncio.Task[None]] = set()
        self._large = asyncio.Semaphore(_MOST_LARGE)
        self._reading = threading.Lock()
        session.dependants.append(self._cancel_all)

    def serve(self, stream: Stream, request: messages.Connect) -> None:
        # The channel counts open streams, but a guest could end each at once and leave our side of it running.
        if len(self._tasks) >= 4 * calls.MOST_AT_ONCE or not (offer := self._offer()):
            stream.cancel()
            return
        task = runtime.current().spawn(self._serve(stream, offer), runtime.with_a_loop(self.caller))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        stream.on_eof = task.cancel

    async def _cancel_all(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _serve(self, stream: Stream, offer: Offer) -> None:
        self.workers.serve_this_task()
        try:
            try:
                data = await _read(stream)
                async with self._large if data and len(data) > _LARGE else contextlib.nullcontext():
                    unsent = await self._answer(stream, data, offer)
            except AuditError:  # its message names the host's files
                unsent = _failure(RuntimeError("The call could not be recorded, so it was not made.")).data
            except StockadeError as error:
                unsent = _failure(error).data
            await stream.write(unsent)
        except BaseException:
            stream.on_eof = None
            stream.cancel()
            raise

    async def _answer(self, stream: Stream, data: bytearray | None, offer: Offer) -> bytes:
        """Gives what is left to send."""
        await self._count()
        try:
            if data is None:
                problem = f"The call was refused: {calls.too_long(calls.LONGEST_CALL)}."
                raise _BadCall("a call that is too long", ValueError(problem))
            if self.workers.busy >= _MOST_THREADS:
                raise _BadCall("a call", RuntimeError("Too many cancelled calls still run on the host. Try later."))
            name, text, work = _checked(data, offer) if len(data) <= _SMALL else await self._checked_apart(data, offer)
        except _BadCall as bad:
            await self._record_refusal(bad.text, Denial("functions", bad.text[:200], _message_of(bad.error)))
            return _failure(bad.error).data
        if name not in offer.functions:  # a tool, whose server has it admitted
            value = await work()
            return (await runtime.in_thread(lambda: _success(value))).data
        action = Action(kind="tool", code=text, details={"function": name}, is_guests=True)
        async with await self._session.admit(action) as permit:
            permit.is_background = True  # or a thread in the guest could put off a pause for ever
            if offer.functions[name].is_async:
                answer = await runtime.call_back(lambda: _awaited(work))
            else:
                answer = await runtime.call_apart(lambda: _called(work))
            permit.result, stream.on_eof = answer.outcome, None
            if len(answer.data) > _SMALL:
                return bytes(answer.data)
            stream.send(wire.DATA, answer.data)  # so that the guest reads it while the outcome is recorded
        return b""

    async def _checked_apart(self, data: bytearray, offer: Offer) -> _Checked:
        def in_turn() -> _Checked:
            with self._reading:
                return _checked(data, offer)

        return await runtime.in_thread(in_turn)

    async def _count(self) -> None:
        spent, most = self._session.record.spent, self._session.policy.max_calls
        spent.calls += 1
        if spent.calls > most:
            message = f"The policy's `max_calls` rule refuses the call: all {most:,} are used up."
            if spent.calls == most + 1:  # only the first, or a sandbox could fill the host's disk
                await self._record_refusal("a call", Denial("max_calls", "a call", message))
            raise PolicyViolation(message, "max_calls")

    async def _record_refusal(self, text: str, denial: Denial) -> None:
        try:
            await self._session.admit(Action(kind="tool", code=text, violation=denial, is_guests=True))
        except PolicyViolation:
            return
        raise AssertionError("the gate admitted a violation")


async def _read(stream: Stream) -> bytearray | None:
    """None for a call that is too long, which shows in its first four bytes."""
    data, head = bytearray(), wire.COUNT.size
    try:
        while len(data) < head or len(data) < head + wire.COUNT.unpack_from(data)[0]:
            if len(data) >= head and wire.COUNT.unpack_from(data)[0] > calls.LONGEST_CALL:
                return None
            if not (received := await stream.receive()):
                raise asyncio.CancelledError
            data += received[1]
    finally:
        stream.discard_input()
    return data[head : head + wire.COUNT.unpack_from(data)[0]]


def _checked(data: bytearray, offer: Offer) -> _Checked:
    try:
        call = calls.unpack(data)
    except ValueError as error:
        problem = f"The call cannot be read: {printable(str(error)[:200])}."
        raise _BadCall("a malformed call", ValueError(problem)) from None
    match call:
        case [calls.LIST_TOOLS, [str(server)], {}] if server in offer.servers:
            return calls.LIST_TOOLS, "", functools.partial(offer.list_tools, server)
        case [calls.CALL_TOOL, [str(server), str(tool), dict(params)], {}] if server in offer.servers and tool:
            return calls.CALL_TOOL, "", functools.partial(offer.call_tool, server, tool[:300], params)
        case [str(name), list(args), dict(kwargs)]:
            # repr() escapes what a terminal would act on, and the log knows a masked value in that form.
            given = [*map(repr, args), *(f"{_as_name(key)}={value!r}" for key, value in kwargs.items())]
            text = f"{_as_name(name)}({', '.join(given)})"
            if name not in offer.functions:
                raise _BadCall(text, NameError("This sandbox was given no such function or tool."))
            try:
                return name, text, offer.functions[name].bind(args, kwargs)
            except TypeError as error:
                raise _BadCall(text, TypeError(f"{name}(): {printable(str(error)[:500])}")) from None
    raise _BadCall("a malformed call", ValueError("The call cannot be read: it has the wrong shape."))


def _as_name(text: str) -> str:
    return text if text.isidentifier() and text.isprintable() else repr(text)


def _called(work: Callable[[], Any]) -> _Returned | Awaitable[_Returned]:
    try:
        value = work()
    except BaseException as error:
        return _failure(error)
    return _awaited(lambda: value) if inspect.isawaitable(value) else _success(value)


async def _awaited(work: Callable[[], Awaitable[Any]]) -> _Returned:
    try:
        return _success(await work())
    except BaseException as error:  # SystemExit would stop the loop
        if isinstance(error, GeneratorExit) or ((task := asyncio.current_task()) and task.cancelling()):
            raise
        return _failure(error)


def _success(value: object) -> _Returned:
    """Not on the runtime's thread, since a subclass of dict or list can run any code."""
    try:
        data = calls.pack([value], calls.LONGEST_ANSWER)
        shown = repr(value) if len(data) <= _LONGEST_RECORDED else f"[{len(data):,} bytes]"
    except Exception as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        return _failure(kind(f"The function ran, but its result cannot be sent: {error}."))
    return _Returned(data, {"results": shown})


def _failure(error: BaseException) -> _Returned:
    """A name and a message: no traceback, cause or attribute."""
    name, message = type(error).__name__[:200], _message_of(error)
    bases = (each.__name__ for each in type(error).__mro__ if _takes_a_message(each))
    base = "PermissionError" if isinstance(error, PolicyViolation | ApprovalDenied) else next(bases, "RuntimeError")
    data = calls.pack([name, base, message[:_LONGEST_MESSAGE]], calls.LONGEST_ANSWER)
    return _Returned(data, {"outcome": "error", "error": f"{name}: {message}"})


def _takes_a_message(kind: type) -> bool:
    is_built_in = vars(builtins).get(kind.__name__) is kind and issubclass(kind, Exception)
    return is_built_in and not issubclass(kind, UnicodeError | BaseExceptionGroup)


def _message_of(error: BaseException) -> str:
    try:
        is_quoted = isinstance(error, KeyError) and len(error.args) == 1
        return str(error.args[0] if is_quoted else error).encode(errors="backslashreplace").decode()
    except Exception:
        return "<the exception could not be printed>"
