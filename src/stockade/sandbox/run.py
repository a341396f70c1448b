"""One execution under way: feeds it, gathers its output, and turns its ending into an `Execution`."""

import asyncio
import codecs
import contextlib
import functools
import posixpath
import re
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import IO

from stockade import runtime
from stockade.backends.base import Instance
from stockade.errors import CloseReason, MissingKernel, SandboxClosed, StockadeError
from stockade.gate.gate import Permit
from stockade.linux import seccomp, signals
from stockade.policy import Policy
from stockade.policy.values import format_size, writable_workspace
from stockade.protocol import messages, wire
from stockade.protocol.channel import Stream, parse, printable
from stockade.protocol.messages import Ending
from stockade.results import ChangedFile, Denial, Execution, ExecutionError, Outcome, Result
from stockade.sandbox import arguments, output
from stockade.sandbox.arguments import Callback
from stockade.sandbox.pool import Guest

# How long after its own deadline a guest has to report, before the host destroys it.
_BACKSTOP = wire.GRACE + 4
_READ_ONLY, _DENIED, _MISSING = "Read-only file system", "Permission denied", "No such file or directory"
_BANNED_CALLS = "|".join(f"{seccomp.REFUSED} {seccomp.CONSTRUCTION} setns".split())
# A banned call's name, but not as part of a file's, and then EPERM's text. LeakSanitizer has words of its own.
_BANNED = rf"""(?im)(?:^|\s)({_BANNED_CALLS})[:(_ ].{{0,200}}Operation not permitted|does not work under (ptrace)"""
_SEARCHED_TAIL = 4000
_CROSS_DEVICE = "cross-device link"
KILLED = (-9, 137)  # by SIGKILL, directly or as a shell reports it

Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass
class Io:
    """The caller's side of an execution."""

    on_stdout: Callback | None = None
    on_stderr: Callback | None = None
    binary: bool = False
    stdin: memoryview | IO[bytes] | None = None
    on_result: Callback | None = None
    most_kept: int | None = None  # of each stream's output, where that is not `max_output`

    @classmethod
    def checked(
        cls, on_stdout: object, on_stderr: object, binary: bool = False, stdin: object = None, on_result: object = None
    ) -> "Io":
        if isinstance(stdin, bytearray | memoryview):
            stdin = bytes(stdin)  # what was screened must not change before it is sent
        return cls(
            arguments.callback("on_stdout", on_stdout),
            arguments.callback("on_stderr", on_stderr),
            binary,
            None if stdin is None else arguments.content("stdin", stdin),
            arguments.callback("on_result", on_result),
        )


class Run:
    def __init__(self, guest: Guest, policy: Policy, request: messages.Runnable, io: Io, permit: Permit) -> None:
        self._guest = guest
        self.instance = instance = guest.instance
        self._policy = policy
        self._request = request
        self._io = io
        self.permit = permit
        self._is_cell = isinstance(request, messages.Cell)
        self.is_for_jupyter = getattr(request, "language", "python") != "python"
        self.on_started: Callable[[], object] = lambda: None  # once the guest names its process
        self.stdout, self.stderr = (output.Text(io.most_kept or policy.max_output) for _ in range(2))
        self._displays = output.Displays(policy.max_output)
        self.pid: int | None = None
        self.progress = asyncio.Event()
        self._began = asyncio.get_running_loop().time()
        instance.expect_work()
        self._kills_before = instance.memory_kills()
        self.was_killed_by_caller = False
        self.finish: Callable[[Execution], Awaitable[Execution]] | None = None  # may add to the result
        self.stream = permit.open(request, may_idle=True)
        self.stream.listener = self._on_frame
        self._has_callbacks = bool(io.on_stdout or io.on_stderr or io.on_result)
        self._relays_results = bool(io.on_result)
        self._unrelayed: deque[Result] = deque()
        self.stream.on_data, self.stream.is_queueing = self._keep, self._has_callbacks
        permit.output_so_far = self._output_so_far
        if request.timeout is not None:
            self.stream.must_end_within(request.timeout + _BACKSTOP)

    async def complete(self) -> Execution:
        async with self.permit:
            execution = await self._complete()
            self.permit.result = execution = await self.finish(execution) if self.finish else execution
        return execution

    async def _complete(self) -> Execution:
        """If this is cancelled, or a callback or the input fails, the execution is stopped first."""
        stdin = self._io.stdin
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
        if ending.error and ending.error.name == "MissingKernel" and self.is_for_jupyter and self.pid is None:
            raise MissingKernel(printable(ending.error.value))
        return self._execution(ending)

    async def _ending(self) -> messages.Ending:
        try:
            path = getattr(self._request, "cwd", None) or getattr(self._request, "path", None)
            return await self.stream.reply(messages.Ending, path)
        except SandboxClosed as closed:
            elapsed, timeout = asyncio.get_running_loop().time() - self._began, self._request.timeout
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
        callbacks = {wire.DATA: self._io.on_stdout, wire.STDERR: self._io.on_stderr}
        decoders = {kind: Decoder(errors="replace") for kind in callbacks}

        async def relay(kind: int, data: bytes, final: bool = False) -> None:
            if callback := callbacks[kind]:
                piece = data if self._io.binary else decoders[kind].decode(data, final)
                if piece:
                    await runtime.call_back(functools.partial(callback, piece))

        while received := await self.stream.receive():
            if received[0] == wire.SHOWN:
                assert self._io.on_result
                await runtime.call_back(functools.partial(self._io.on_result, self._unrelayed.popleft()))
            else:
                await relay(*received)
        for kind in callbacks:
            await relay(kind, b"", final=True)

    def _keep(self, kind: int, data: bytes) -> None:
        (self.stdout if kind == wire.DATA else self.stderr).add(data)
        self.progress.set()

    def _output_so_far(self) -> dict[str, str]:
        stdout, stderr = output.render_both(self.stdout, self.stderr, self._policy.max_output)
        return {
            "stdout": stdout,
            "stderr": stderr,
            "results": "\n".join(each.text or "" for each in self._displays.results),
        }

    def _on_frame(self, kind: int, payload: bytes) -> None:
        if kind == wire.PART:
            self._displays.add_part(payload)
        elif kind == wire.SHOWN:
            result = self._displays.finish_result(is_last_expression=bool(payload))
            if result and self._relays_results and self.stream.is_queueing:
                # Each "last" one frees room for another, so a guest could queue them without end.
                self._relays_results = not result.is_last_expression
                # Through the stream's queue, so that it keeps its place among the output.
                self._unrelayed.append(result)
                self.stream.mark(wire.SHOWN)
        else:
            self._on_event(parse(payload, messages.Event))

    def _on_event(self, event: messages.Event) -> None:
        if isinstance(event, messages.Denied):
            self.permit.note(Denial(*event))
        else:
            if self.pid is None:
                self.on_started()
            self.pid = event.pid
            self.progress.set()

    def _execution(self, ending: messages.Ending) -> Execution:
        policy, status = self._policy, ending.status
        kills = self.instance.memory_kills()
        killed_for_memory = (
            status in KILLED
            and not self.was_killed_by_caller
            and (ending.saw_memory_kill or kills > self._kills_before)
        )
        if not self._guest.channel.closed:
            self._guest.kills_survived = kills
        outcome, error = _judge(
            ending, policy, self._request.timeout, is_cell=self._is_cell, killed_for_memory=killed_for_memory
        )
        stdout, stderr = output.render_both(self.stdout, self.stderr, policy.max_output)
        refused = _DENIED if self.instance.root else _READ_ONLY
        if error and self.instance.root and (denial := _misplaced_denial(self.instance, error.value, stderr)):
            self.permit.note(denial)
        elif policy.paths is not None and error and refused in error.value + stderr:
            self.permit.note(_read_only_denial(policy, self.instance))
        if status in KILLED and not (self.was_killed_by_caller or ending.stopped_by) and self.instance.is_over_disk():
            message = f"The sandbox's files are over `disk` ({format_size(policy.disk)}), so it was stopped."
            self.permit.note(Denial("disk", "/workspace", f"{message} Remove some files."))
        if error and (denial := _system_call_denial(error.value, stderr, stdout)):
            self.permit.note(denial)
        if error and policy.layered_mounts and _CROSS_DEVICE in error.value + stderr:
            message = "A folder that the project started with cannot be renamed in one step. Use `mv` or shutil.move."
            self.permit.note(Denial("project", "rename", message))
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


def _judge(
    ending: Ending, policy: Policy, timeout: float | None, *, is_cell: bool, killed_for_memory: bool
) -> tuple[Outcome, ExecutionError | None]:
    """Says how it ended, in words that tell a model what to change."""
    raised = ExecutionError(*ending.error) if ending.error else None
    if ending.stopped_by == "timeout":
        message = f"The execution was stopped at its time limit of {timeout or 0:g} s.{ending.problem}"
        # The interrupt's frames show where the time went.
        frames = raised.traceback.removesuffix("KeyboardInterrupt\n") if raised else ""
        return Outcome.TIMEOUT, ExecutionError("TimeoutError", message, frames and f"{frames}TimeoutError: {message}\n")
    if killed_for_memory:
        message = f"The process was killed at the sandbox's memory limit of {format_size(policy.memory)}."
        return Outcome.MEMORY, ExecutionError("MemoryError", message)
    if raised:
        return Outcome.MEMORY if ending.out_of_memory else Outcome.ERROR, raised
    if ending.status is None or (ending.status == 0 and not is_cell):
        return Outcome.OK, None
    subject = "The kernel" if is_cell else "The process"
    if ending.status < 0:
        name = signals.NAMES.get(-ending.status, f"signal {-ending.status}")
        return Outcome.CRASHED, ExecutionError("Killed", f"{subject} was killed by {name}.")
    if ending.problem:
        return Outcome.CRASHED, ExecutionError("StartError", ending.problem)
    error = ExecutionError("ExitError", f"{subject} exited with code {ending.status}.")
    return Outcome.CRASHED if is_cell else Outcome.ERROR, error


def _read_only_denial(policy: Policy, instance: Instance) -> Denial:
    """The kernel's error names neither the rule nor where to write instead."""
    allowed = ", ".join(map(instance.placed, [*writable_workspace(policy.paths), "/tmp"]))
    return Denial("paths", "/workspace", f"The policy's `paths` rule makes most folders read-only. Allowed: {allowed}.")


def _misplaced_denial(instance: Instance, *texts: str) -> Denial | None:
    """Where the guest has no root of its own, and a program was given a path that only file calls understand."""
    lines = (line for text in texts for line in text[-_SEARCHED_TAIL:].splitlines())
    for line in (line for line in lines if _DENIED in line or _MISSING in line or _READ_ONLY in line):
        for path in re.findall(r"(?<![\w./~-])/[\w./-]+", line):
            if (real := instance.placed(path)) != path and not path.startswith(posixpath.dirname(instance.root)):
                return Denial("backend", path, f"The sandbox's own {path} is {real}. Use relative paths or mktemp.")
    return None


def _system_call_denial(*texts: str) -> Denial | None:
    """The filter tells nobody what it refused, so this goes by the failed program's last words."""
    tail = "\n".join(text[-_SEARCHED_TAIL:] for text in texts)
    if not (("not permitted" in tail or "ptrace" in tail) and (found := re.search(_BANNED, tail))):
        return None
    call = (found[1] or found[2]).lower()
    cure = "Debuggers, tracers and leak checks need it; use logging instead." if call == "ptrace" else "Do without it."
    return Denial("system_calls", call, f"The `system_calls` rule of every sandbox refuses `{call}`. {cure}")
