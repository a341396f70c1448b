"""One execution under way: feeds it, gathers its output, and turns its ending into an `Execution`."""

import asyncio
import codecs
import contextlib
import functools
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import IO, Any

from stockade import runtime, wire
from stockade.channel import messages
from stockade.channel.stream import Stream
from stockade.errors import CloseReason, SandboxClosed, StockadeError
from stockade.findings import Denial
from stockade.gate.actions import Action, Effect
from stockade.gate.gate import Permit
from stockade.policy import Policy
from stockade.results import ChangedFile, Execution, Result
from stockade.sandbox import arguments, endings, output
from stockade.sandbox.pool import Guest

# How long after its own deadline a guest has to report, before the host destroys it.
_BACKSTOP = wire.GRACE + 4
_READ_ONLY = "Read-only file system"

Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass
class Order:
    """What to run. `request` goes to the guest; the rest stays here."""

    request: dict[str, Any]
    timeout: float | None
    on_stdout: arguments.Callback | None = None
    on_stderr: arguments.Callback | None = None
    binary: bool = False
    stdin: memoryview | IO[bytes] | None = None
    env: dict[str, str] = field(default_factory=dict)
    on_result: arguments.Callback | None = None

    def as_action(self) -> Action:
        """Derived from the request itself, so that what is judged is what runs."""
        request = self.request
        details = {name: request[name] for name in ("args", "path", "cwd", "terminal", "kernel") if request.get(name)}
        action = Action(kind="code", code="", env=self.env, details={**details, "timeout": self.timeout})
        if request["op"] == "cell":
            action.code, action.language, action.kernel = request["code"], "cell", request["kernel"]
        elif request["op"] == "script":
            action.code, action.language = request["source"].encode("latin-1"), "script"
        else:
            action.kind, action.code, action.language = "command", request["command"], "shell"
        if request.get("path"):
            action.effects = [Effect("overwrite", request["path"], unless_holding=request["source"])]
        if request["stdin"]:
            action.stdin = self.stdin if isinstance(self.stdin, memoryview) else "unseen"
        return action


class Run:
    def __init__(self, guest: Guest, policy: Policy, order: Order, permit: Permit) -> None:
        self._guest = guest
        self.instance = instance = guest.instance
        self._policy = policy
        self._order = order
        self.permit = permit
        self._is_cell = order.request["op"] == "cell"
        self.stdout, self.stderr = output.Text(policy.max_output), output.Text(policy.max_output)
        self._displays = output.Displays(policy.max_output)
        self.pid: int | None = None
        self.progress = asyncio.Event()
        self._began = asyncio.get_running_loop().time()
        instance.expect_work()
        self._kills_before = instance.memory_kills()
        request = {**order.request, "timeout": order.timeout, "env": order.env}
        self.stream = permit.open(request, patient=True)
        self.stream.listener = self._on_frame
        self._has_callbacks = bool(order.on_stdout or order.on_stderr or order.on_result)
        self._relays_results = bool(order.on_result)
        self._unrelayed: deque[Result] = deque()
        if not self._has_callbacks:
            self.stream.sink = self._keep
        if order.timeout is not None:
            self.stream.must_end_within(order.timeout + _BACKSTOP)

    async def complete(self) -> Execution:
        async with self.permit:
            self.permit.result = execution = await self._complete()
        return execution

    async def _complete(self) -> Execution:
        """If this is cancelled, or a callback or the input fails, the execution is stopped first."""
        stdin = self._order.stdin
        feeding = None if stdin is None else asyncio.create_task(self._feed(stdin))
        try:
            if self._has_callbacks:
                await self._relay_output()
            ending = await self._ending()
            if feeding and feeding.done():
                feeding.result()
        except BaseException:
            self.stream.cancel()
            with contextlib.suppress(StockadeError):
                await self.stream.reply(messages.Done)
            raise
        finally:
            if feeding:
                feeding.cancel()
            self.progress.set()
        return self._execution(ending)

    async def _ending(self) -> messages.Ending:
        try:
            return await self.stream.reply(
                messages.Ending, self._order.request.get("cwd") or self._order.request.get("path")
            )
        except SandboxClosed as closed:
            elapsed, timeout = asyncio.get_running_loop().time() - self._began, self._order.timeout
            if closed.reason != CloseReason.UNRESPONSIVE or timeout is None or elapsed < timeout:
                raise
            # The backstop fired. That is still this execution's timeout, and its output is still worth having.
            problem = " The sandbox stopped answering, so it was destroyed."
            return messages.Ending(elapsed, "timeout", [], True, status=-9, state_kept=False, problem=problem)

    async def _feed(self, stdin: memoryview | IO[bytes]) -> None:
        try:
            is_unseen_program = self.permit.input_language and not isinstance(stdin, memoryview)
            await send_content(self.stream, "stdin", stdin, self.permit.record_input if is_unseen_program else None)
        except Exception:
            self.stream.cancel()
            raise
        self.stream.send(wire.EOF)

    async def _relay_output(self) -> None:
        """The guest gets credit only as callbacks return, so a slow one slows the writer."""
        callbacks = {wire.DATA: self._order.on_stdout, wire.STDERR: self._order.on_stderr}
        decoders = {kind: Decoder(errors="replace") for kind in callbacks}

        async def relay(kind: int, data: bytes, final: bool = False) -> None:
            if callback := callbacks[kind]:
                piece = data if self._order.binary else decoders[kind].decode(data, final)
                if piece:
                    await runtime.call_back(functools.partial(callback, piece))

        while received := await self.stream.receive():
            if received[0] == wire.SHOWN:
                assert self._order.on_result
                await runtime.call_back(functools.partial(self._order.on_result, self._unrelayed.popleft()))
            else:
                self._keep(*received)
                await relay(*received)
        for kind in callbacks:
            await relay(kind, b"", final=True)

    def _keep(self, kind: int, data: bytes) -> None:
        (self.stdout if kind == wire.DATA else self.stderr).add(data)
        self.progress.set()

    def _on_frame(self, kind: int, payload: bytes) -> None:
        if kind == wire.PART:
            self._displays.add_part(payload)
        elif kind == wire.SHOWN:
            result = self._displays.finish_result(is_last_expression=bool(payload))
            if result and self._relays_results and not self.stream.sink:
                # Each "last" one frees room for another, so a guest could queue them without end.
                self._relays_results = not result.is_last_expression
                # Through the stream's queue, so that it keeps its place among the output.
                self._unrelayed.append(result)
                self.stream.mark(wire.SHOWN)
        elif isinstance(event := messages.parse_event(payload), messages.Denied):
            self.permit.note(Denial(event.rule, event.target, event.message))
        else:
            self.pid = event.pid
            self.progress.set()

    def _execution(self, ending: messages.Ending) -> Execution:
        policy, status = self._policy, ending.status
        killed_for_memory = status in endings.KILLED and (
            ending.saw_memory_kill or self.instance.memory_kills() > self._kills_before
        )
        if killed_for_memory:
            self._guest.kills_survived = self.instance.memory_kills()
        outcome, error = endings.judge(
            ending, policy, self._order.timeout, is_cell=self._is_cell, killed_for_memory=killed_for_memory
        )
        stdout, stderr = output.render_both(self.stdout, self.stderr, policy.max_output)
        if policy.paths is not None and error and _READ_ONLY in error.value + stderr:
            self.permit.note(endings.read_only_denial(policy))
        text_was_cut = self.stdout.size + self.stderr.size > policy.max_output
        return Execution(
            id=self.permit.id,
            outcome=outcome,
            exit_code=None if self._is_cell or status is None else status if status >= 0 else 128 - status,
            stdout=stdout,
            stderr=stderr,
            results=self._displays.results,
            error=error,
            state_kept=ending.state_kept,
            truncated=text_was_cut or ending.truncated or self._displays.truncated,
            duration=ending.duration,
            cpu_time=ending.cpu_time,
            peak_memory=ending.peak_memory,
            changed_files=[ChangedFile(*change) for change in ending.changes],
            changed_files_truncated=ending.changes_cut,
            findings=self.permit.findings,
            denials=list(self.permit.denials),
        )


async def send_content(
    stream: Stream,
    name: str,
    content: memoryview | IO[bytes],
    before_each: Callable[[memoryview], Awaitable[None]] | None = None,
) -> int:
    """Returns how much was sent."""
    size = 0
    async with contextlib.aclosing(pieces_of(name, content)) as pieces:
        async for piece in pieces:
            if stream.ended:
                break
            if before_each:
                await before_each(piece)
            await stream.write(piece)
            size += len(piece)
    return size


async def pieces_of(name: str, content: memoryview | IO[bytes]) -> AsyncGenerator[memoryview, None]:
    if isinstance(content, memoryview):
        for start in range(0, len(content), wire.CHUNK):
            yield content[start : start + wire.CHUNK]
        return
    # read1 gives what a pipe has now, where read would wait for a full piece.
    read = functools.partial(getattr(content, "read1", content.read), wire.CHUNK)
    while piece := await runtime.in_thread(read):
        if not isinstance(piece, bytes | bytearray):
            arguments.refuse(name, 'a file opened in binary mode ("rb")', content)
        yield memoryview(piece)
