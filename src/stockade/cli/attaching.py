"""Joins a command in a sandbox to this process: its terminal or its pipes, and its signals.

The main thread takes the signals. Input has a thread of its own, since a command that does not read holds it up.
"""

import contextlib
import os
import queue
import re
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from stockade.cli import exits, terminal
from stockade.cli.printing import Printer, limited_streams
from stockade.cli.prompt import Prompt
from stockade.errors import ApprovalDenied, BackendUnavailable, InvalidArgument, PolicyViolation, StockadeError
from stockade.results import Execution
from stockade.sandbox.facades import Process, Sandbox

_GRACE = 5  # seconds that a command has to end, once we are told to
_POLL_INTERVAL = 0.1
_WAY_OUT = b"\x1d" * 3  # Ctrl-]
_MOST_INTERRUPTS = 3
_REDRAW = 0  # among the signals
# Those that every sandbox has a description of. Others imitate xterm.
_KNOWN_TERM = re.compile(r"(xterm|screen|tmux)(-256color)?|linux|vt(100|102|220)|dumb")


class Attachment:
    def __init__(self, printer: Printer, has_stdin: bool) -> None:
        self._printer = printer
        self._has_stdin = has_stdin
        self._terminal = terminal.RawTerminal() if terminal.is_ours() else None
        self._events: queue.SimpleQueue[int | Execution | Exception] = queue.SimpleQueue()
        self._reading = threading.Lock()
        self._has_ended = False
        self._printed = 0
        self.prompt = Prompt(self._taking_the_keyboard)
        self.stopped_by: int | None = None  # the signal, if we were told to end

    @property
    def is_on_terminal(self) -> bool:
        return self._terminal is not None

    def run(self, box: Sandbox, command: list[str], env: Mapping[str, str]) -> Execution | None:
        """None if the command did not end when it was told to. Closing the sandbox then ends it."""
        self._limit = box.policy.max_output if box.policy.sets("max_output") else None
        stdout, stderr = self._outputs()
        settings = _terminal_settings() if self._terminal else {}
        with self._taking_signals(), contextlib.closing(self):
            self.prompt.is_attached = True
            self._process: Process = box.commands.start(
                command,
                terminal=terminal.size() if self._terminal else False,
                timeout=box.policy.timeout if box.policy.sets("timeout") else None,
                env={name: env.get(name, value) for name, value in settings.items()},
                on_stdout=stdout,
                on_stderr=stderr,
                binary=True,
            )
            if self._terminal:
                self._terminal.take()
            self._in_thread(self._process.wait)
            self._in_thread(self._pass_input)
            return self._follow()

    def close(self) -> None:
        self._has_ended, self.prompt.is_attached = True, False
        self.prompt.withdraw()
        with self._reading:  # a read or a question that is under way
            pass
        if self._terminal:
            self._terminal.close()

    def _follow(self) -> Execution | None:
        deadline, interrupts = float("inf"), 0
        while time.monotonic() < deadline:
            try:
                event = self._events.get(timeout=_POLL_INTERVAL)
            except queue.Empty:
                continue
            if isinstance(event, Execution):
                return event
            if isinstance(event, Exception):
                raise event
            if event == signal.SIGWINCH:
                self._process.resize(*terminal.size())
            elif event == _REDRAW:  # programs do so when the size changes
                columns, rows = terminal.size()
                self._process.resize(columns, rows + 1)
                self._events.put(signal.SIGWINCH)
            elif event == signal.SIGTSTP:
                with self._taking_the_keyboard():
                    os.kill(os.getpid(), signal.SIGSTOP)
            else:
                interrupts += event == signal.SIGINT
                self.stopped_by = event
                if event == signal.SIGKILL or interrupts == _MOST_INTERRUPTS:
                    break
                if event in (signal.SIGTERM, signal.SIGHUP):
                    deadline = min(deadline, time.monotonic() + _GRACE)
                with contextlib.suppress(StockadeError):  # wait() reports a sandbox that has ended
                    self._process.send_signal(event)
        return None

    def _pass_input(self) -> None:
        last_keys = b""
        while self._has_stdin and (data := self._read()):
            if self._terminal and _WAY_OUT in (last_keys := last_keys[-2:] + data):
                self._events.put(signal.SIGKILL)
                return
            self._send(data)
        if self._has_ended:
            return
        if self._terminal:
            self._events.put(signal.SIGHUP)
        else:
            with self.prompt.taking_answers():
                self._process.close_stdin()

    def _read(self) -> bytes:
        """Nothing is taken once the command has ended, since it is then meant for our question or for the shell."""
        while not self._has_ended:
            if select.select([0], [], [], _POLL_INTERVAL)[0]:
                with self._reading:
                    try:
                        if not self._has_ended and select.select([0], [], [], 0)[0]:
                            return os.read(0, 1 << 20)
                    except BlockingIOError:
                        continue
                    except OSError:
                        break
        return b""

    def _send(self, data: bytes) -> None:
        try:
            with self.prompt.taking_answers():
                self._process.write(data, typed=self.is_on_terminal)
        except (PolicyViolation, ApprovalDenied, InvalidArgument, BackendUnavailable) as error:
            if not self._terminal:
                raise  # the rest of the input would make no sense without this part
            with self._interrupting():
                cure = "" if isinstance(error, BackendUnavailable) else " Ctrl-C drops the line."
                self._printer.notice(exits.describe(error) + cure)
        except StockadeError:
            if self._process.running:
                raise

    def _outputs(self) -> tuple[Callable[[bytes], None], Callable[[bytes], None]]:
        if self._terminal:
            return self._draw, self._draw
        if self._limit is None:
            return self._printer.stdout.write, self._printer.stderr.write
        return limited_streams(self._printer, self._limit)

    def _draw(self, data: bytes) -> None:
        assert self._terminal
        room = len(data) if self._limit is None else self._limit - self._printed
        self._printed += len(data)
        if room >= 0:
            self._terminal.write(data[:room])
        if 0 <= room < len(data):
            with self._interrupting():
                self._printer.notice(f"The output was truncated at {self._limit:,} bytes. Raise --max-output for more.")

    @contextlib.contextmanager
    def _taking_the_keyboard(self) -> Iterator[None]:
        with self._reading, self._interrupting():
            yield

    @contextlib.contextmanager
    def _interrupting(self) -> Iterator[None]:
        with self._terminal.borrowed() if self._terminal else self._printer.held() as was_drawn_on:
            yield
        if was_drawn_on:
            self._events.put(_REDRAW)

    @contextlib.contextmanager
    def _taking_signals(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP]
        numbers = [each for each in numbers if signal.getsignal(each) != signal.SIG_IGN]  # as under nohup
        numbers += [signal.SIGWINCH, signal.SIGTSTP] if self._terminal else []

        def note(number: int, _: object) -> None:
            self._events.put(number)
            if number != signal.SIGWINCH:
                self.prompt.withdraw()

        earlier = {each: signal.signal(each, note) for each in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _in_thread(self, work: Callable[[], Execution | None]) -> None:
        def run() -> None:
            try:
                if (result := work()) is not None:
                    self._events.put(result)
            except Exception as error:
                self._events.put(error)

        threading.Thread(target=run, daemon=True).start()


def _terminal_settings() -> dict[str, str]:
    settings = {name: os.environ[name] for name in ("COLORTERM", "NO_COLOR") if name in os.environ}
    return settings | {"TERM": term if _KNOWN_TERM.fullmatch(term := os.environ.get("TERM", "")) else "xterm-256color"}
