"""Shell commands and programs: in the foreground, in the background, or on a terminal."""

import asyncio
import contextlib
import re
import signal
from collections.abc import Mapping, Sequence
from typing import Self

from stockade import runtime
from stockade.errors import BackendUnavailable, InvalidArgument, StockadeError
from stockade.gate.actions import Action
from stockade.gate.audit.store import user_name
from stockade.linux import signals
from stockade.protocol import messages, wire
from stockade.results import Execution
from stockade.sandbox import arguments
from stockade.sandbox.arguments import Callback, Content, PathLike
from stockade.sandbox.run import Decoder, Io, Run, pieces_of
from stockade.sandbox.session import Session

Command = str | Sequence[PathLike]

_SIGKILL = 9
_TIMEOUT = 30


class Background:
    def __init__(self, session: Session, run: Run, is_terminal: bool, longest_line: int | None = None) -> None:
        self._session = session
        self._run, run.permit.is_background = run, True
        self._is_terminal = is_terminal
        self._longest_line = longest_line  # of an interpreter's input, which we hold until the line ends
        self._unfinished_line = ""
        self._read_up_to = [0, 0]  # in stdout and in stderr
        self._decoders = [Decoder(errors="replace"), Decoder(errors="replace")]
        self._writing = asyncio.Lock()
        self._done = runtime.current().spawn(run.complete(), runtime.detached_caller())
        self._done.add_done_callback(lambda _: run.progress.set())

    @property
    def pid(self) -> int | None:
        return self._run.pid

    @property
    def running(self) -> bool:
        return not self._run.stream.ended

    async def started(self) -> Self:
        try:
            async with asyncio.timeout(_TIMEOUT):
                while self._run.pid is None and self.running:
                    await self._progress()
        except TimeoutError:
            self._run.stream.must_end_within(0)
        except asyncio.CancelledError:
            self._done.cancel()
            raise
        if self._run.pid is None:
            await self.wait()
        return self

    async def read(self, timeout: float | None = None, *, stderr: bool = False) -> str:
        """The stdout, or stderr, since its last read, once there is some. Gives "" at the end, or after `timeout`."""
        self._session.require_own_process()
        stream, text = self._run.stderr if arguments.flag("stderr", stderr) else self._run.stdout, ""
        with contextlib.suppress(TimeoutError):
            async with self._awake(), asyncio.timeout(_optional_seconds(timeout)):
                while not text:
                    finished = self._done.done()
                    text = self._decoders[stderr].decode(stream.since(self._read_up_to[stderr]), finished)
                    self._read_up_to[stderr] = stream.size
                    if finished:
                        break
                    if not text:
                        await self._progress()
        return text

    async def write(self, data: Content, *, typed: bool = False) -> None:
        """Sends to the command's stdin, waiting while the command is behind in reading it.

        `typed` is for a person's own keys, which may be a password. They are admitted line by line, and a line's text
        is recorded only if the policy can refuse it.
        """
        self._session.require_own_process()
        content, typed = arguments.content("data", data), arguments.flag("typed", typed)
        if not self.running:
            await self.wait()
            raise StockadeError("The process has ended, so it cannot take input.")
        async with self._writing, contextlib.aclosing(pieces_of("data", content)) as pieces:
            async for piece in pieces:
                if not self.running:
                    break
                if self._is_terminal and (cause := self._run.instance.no_ctrl_c) and b"\x03" in bytes(piece):
                    raise BackendUnavailable(cause)
                action, unfinished_line = self._input_action(piece)
                admitted = self._as_typed(action, bytes(piece)) if typed else action
                async with await self._session.admit(admitted) if admitted else contextlib.nullcontext():
                    self._unfinished_line = unfinished_line
                    await self._run.stream.write(piece)

    async def close_stdin(self) -> None:
        """Ends the input. On a terminal this types Ctrl-D."""
        self._session.require_own_process()
        async with self._writing:
            # The end of the input finishes the last line too.
            if self.running and self._unfinished_line and (language := self._run.permit.input_language):
                details = {"process": self._run.permit.id, "size": 0}
                action = Action(kind="input", code=self._unfinished_line, language=language, details=details)
                async with await self._session.admit(action):
                    self._unfinished_line = ""
            self._run.stream.send(wire.EOF)

    async def send_signal(self, number: int = signal.SIGTERM) -> None:
        """Signals the command's process group."""
        if isinstance(number, bool) or not isinstance(number, int) or not 0 < number <= 64:
            arguments.refuse("number", "a signal, from 1 to 64", number)
        number = signals.for_guest(number)
        if self.running:
            action = Action(kind="control", code=f"send signal {number:d} to process {self.pid}")
            async with await self._session.admit(action):
                self._control(messages.Signal(number))

    async def resize(self, columns: int, rows: int) -> None:
        """Changes the terminal's size."""
        self._control(messages.Resize(*arguments.terminal_size("the size", (columns, rows))))

    async def kill(self) -> Execution:
        """Kills the command and every process that it started."""
        was_running = self.running
        self._control(messages.Signal(_SIGKILL))
        self._run.stream.must_end_within(_TIMEOUT)
        if was_running:
            await self._run.permit.record_kill()
        return await self.wait()

    async def wait(self, timeout: float | None = None) -> Execution:
        """Waits for the command to end. After `timeout` seconds it raises TimeoutError, and the command runs on."""
        self._session.require_own_process()
        async with self._awake(), asyncio.timeout(_optional_seconds(timeout)):
            return await asyncio.shield(self._done)

    def _awake(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._session.in_use() if self.running else contextlib.nullcontext()

    def _input_action(self, piece: memoryview) -> tuple[Action, str]:
        """What a shell or an interpreter is sent is code too. It is screened as each line is finished."""
        language, details = self._run.permit.input_language, {"process": self._run.permit.id, "size": len(piece)}
        if language is None and not self._is_terminal:
            return Action(kind="input", code=f"send {len(piece)} bytes to process {self.pid}", details=details), ""
        typed = bytes(piece).decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
        if language is None:
            return Action(kind="input", code=typed, details=details), ""
        text = self._unfinished_line + typed
        # A backslash carries a line on. Only a terminal takes Ctrl-C to drop the line so far.
        line_end = r"(?<!\\)\n|\x03" if self._is_terminal else r"(?<!\\)\n"
        unfinished_line = re.split(line_end, text)[-1][-arguments.MAX_CODE :]
        if self._longest_line and len(unfinished_line) > self._longest_line:
            most = f"{self._longest_line:,} characters"
            raise InvalidArgument(f"A line sent to an interpreter is over {most}. Put large data in a file.")
        if not re.search(r"[\n\x04]", typed):
            return Action(kind="input", code=typed, details=details), unfinished_line
        return Action(kind="input", code=text, language=language, details=details), unfinished_line

    def _as_typed(self, action: Action, keys: bytes) -> Action | None:
        policy, ends_line = self._session.policy, re.search(rb"[\r\n\x04]", keys)
        if not ends_line and policy.review != "always":
            return None
        if action.language and (policy.review != "log" or policy.commands is not None or policy.modules is not None):
            return action
        line = f"type {'a line' if ends_line else 'keys'} to process {self.pid}"
        return Action(kind="input", code=line, by=user_name(), details={"process": self._run.permit.id})

    def _control(self, message: messages.Control) -> None:
        self._session.require_own_process()
        self._run.was_killed_by_caller |= (
            self.running and isinstance(message, messages.Signal) and message.number == _SIGKILL
        )
        self._run.stream.control(message)

    async def _progress(self) -> None:
        self._run.progress.clear()
        await self._run.progress.wait()


def _optional_seconds(timeout: float | None) -> float | None:
    return timeout if timeout in (None, 0) else arguments.seconds("timeout", timeout)


class Commands:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def run(
        self,
        cmd: Command,
        *,
        cwd: PathLike | None = None,
        stdin: Content | None = None,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
        binary: bool = False,
    ) -> Execution:
        """Runs a shell string with bash, or a list with no shell. With `binary`, the callbacks get bytes."""
        request = command_request(cmd, cwd, env, self._session.timeout_or_default(timeout), stdin is not None)
        return await (await self._session.launch(request, Io.checked(on_stdout, on_stderr, binary, stdin))).complete()

    async def start(
        self,
        cmd: Command,
        *,
        cwd: PathLike | None = None,
        terminal: bool | tuple[int, int] = False,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
        binary: bool = False,
    ) -> Background:
        """Starts a command and returns at once. It has no time limit unless given one, and its stdin stays open.

        `terminal` is True or (columns, rows); all of a terminal's output arrives as stdout.
        """
        size = (
            None
            if terminal is False
            else (80, 24)
            if terminal is True
            else arguments.terminal_size("terminal", terminal)
        )
        request = command_request(
            cmd, cwd, env, None if timeout is None else arguments.seconds("timeout", timeout), True, size
        )
        run = await self._session.launch(request, Io.checked(on_stdout, on_stderr, binary))
        return await Background(self._session, run, size is not None).started()


def command_request(
    cmd: Command,
    cwd: PathLike | None,
    env: Mapping[str, str] | None,
    timeout: float | None,
    has_stdin: bool,
    terminal: tuple[int, int] | None = None,
) -> messages.Command:
    folder = None if cwd is None else arguments.path("cwd", cwd)
    return messages.Command(arguments.command(cmd), folder, arguments.env(env), timeout, has_stdin, terminal)
