"""Asks the person at the terminal whether an action may run.

The gate calls the approver on a thread of its own, and abandons that thread on a timeout or Ctrl-C. So a question
reads the terminal only inside `taking_answers`, and never changes the terminal's modes.
"""

import contextlib
import io
import itertools
import os
import select
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import IO, TextIO, cast

from stockade.cli.listing import Listing, Row
from stockade.cli.printing import RESET, OutputStream, one_line
from stockade.gate.approval import POLICY, ApprovalRequest, Approver, Decision
from stockade.gate.audit.store import user_name

_TERMINAL = "/dev/tty"
_HIGHLIGHT = "\x1b[1;31m"
_MOST_ROWS_SHOWN_WHOLE = 40
_POLL_INTERVAL = 0.05
_SUBJECTS = {
    "code": "This code",
    "command": "This command",
    "file": "This change to a file",
    "tool": "This tool call",
    "connection": "This connection",
}


class _Withdrawn(Exception):
    """Nobody waits for the answer any more."""


class _SharedKeyboard(io.RawIOBase):
    def __init__(self, descriptor: int, asking: threading.Lock) -> None:
        self._descriptor, self._asking = descriptor, asking

    def read(self, size: int = -1) -> bytes:
        while True:
            select.select([self._descriptor], [], [])
            with self._asking:
                if select.select([self._descriptor], [], [], 0)[0]:
                    return os.read(self._descriptor, size if size > 0 else 4096)


class Prompt:
    def __init__(self, making_room: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext) -> None:
        """Each question is asked inside `making_room`, for a command that has given the terminal to a sandbox."""
        self._making_room = making_room
        self._withdrawn = threading.Event()
        self._asking = threading.Lock()
        # While a command is attached it may connect at any time, and only withdraw() ends that question.
        self.is_attached = False
        self._connection_withdrawn = threading.Event()

    @property
    def approver(self) -> Approver | None:
        """None where there is no terminal, or where this job may not read it."""
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                with open_terminal() as terminal:
                    return self._decide if os.tcgetpgrp(terminal.fileno()) == os.getpgrp() else None
        return None

    @contextlib.contextmanager
    def taking_answers(self) -> Iterator[None]:
        """Leaving this withdraws a question that is still open, and waits until it has let go of the terminal."""
        self._withdrawn.clear()
        try:
            yield
        finally:
            self._withdrawn.set()
            if self._asking.acquire(timeout=2):  # it may be stuck writing to a terminal that Ctrl-S stopped
                self._asking.release()

    def withdraw(self) -> None:
        self._withdrawn.set()
        self._connection_withdrawn.set()

    def sharing(self, stdin: IO[bytes] | None) -> IO[bytes] | None:
        """A script's input, less the answers to questions that come while it runs."""
        if stdin is None or sys.platform == "win32" or not stdin.isatty():
            return stdin
        return cast(IO[bytes], _SharedKeyboard(stdin.fileno(), self._asking))

    def _decide(self, request: ApprovalRequest) -> Decision:
        # Only the command itself makes file calls, to carry out this person's own flags.
        if request.kind == "file" and all(finding.rule == "sensitive-path" for finding in request.findings):
            return Decision(True, user_name(), "asked for on the command line")
        with self._asking, self._making_room(), open_terminal() as terminal:
            self._connection_withdrawn.clear()
            is_apart = self.is_attached and request.kind == "connection"
            try:
                return _Question(request, terminal, self._connection_withdrawn if is_apart else self._withdrawn).ask()
            except _Withdrawn:
                return Decision(False, POLICY, "the question was withdrawn")
            except EOFError:
                return Decision(False, user_name(), "the terminal's input ended")


class Dialogue:
    """Lines of our own on the terminal, and the answers to them. The end of the input raises EOFError."""

    def __init__(self, keyboard: int, terminal: TextIO, withdrawn: threading.Event | None = None) -> None:
        self._descriptor = keyboard
        self._stream = OutputStream(terminal, _TERMINAL)
        self._withdrawn = withdrawn or threading.Event()
        size = os.get_terminal_size(self._descriptor)
        self._page, self.columns = max((size.lines or 24) - 2, 3), size.columns or 80

    def page_through(self, rows: Iterable[Row]) -> None:
        for index, row in enumerate(rows):
            if index and index % self._page == 0 and self.read("-- Enter for more, q to stop -- "):
                return
            self.show(row)
        self.read("-- The end. Enter goes back to the question -- ")

    def show(self, *rows: Row) -> None:
        highlight = "" if os.environ.get("NO_COLOR") else _HIGHLIGHT
        for row in rows:
            if self._withdrawn.is_set():
                raise _Withdrawn
            text = f"{highlight}{row.text}{RESET}" if row.is_flagged else row.text
            self._stream.write(f"{text}\n".encode())

    def read(self, label: str) -> str:
        self._discard_input()  # what was typed before the question appeared does not answer it
        self._stream.write(label.encode())
        typed = b""
        try:
            while not typed.endswith((b"\n", b"\r")):
                typed += self._next_input()
        except (_Withdrawn, EOFError):
            self._discard_input()  # or half an answer would go to whoever reads next
            self._stream.write(b"\n")
            raise
        return typed.decode(errors="replace").strip().lower()

    def _next_input(self) -> bytes:
        while not self._withdrawn.is_set():
            if select.select([self._descriptor], [], [], _POLL_INTERVAL)[0] and not self._withdrawn.is_set():
                with contextlib.suppress(BlockingIOError):  # another reader was quicker
                    if piece := os.read(self._descriptor, 4096):
                        return piece
                    raise EOFError
        raise _Withdrawn

    def _discard_input(self) -> None:
        import termios  # Windows has none

        termios.tcflush(self._descriptor, termios.TCIFLUSH)


class _Question(Dialogue):
    def __init__(self, request: ApprovalRequest, terminal: TextIO, withdrawn: threading.Event) -> None:
        super().__init__(terminal.fileno(), terminal, withdrawn)
        self._request = request
        self._flagged = [finding for finding in request.findings if finding.is_flagged]
        self._listing = Listing(request.code, [finding.line for finding in self._flagged], self.columns)

    def ask(self) -> Decision:
        self._show_request()
        while True:
            answer = self.read("Approve? [y/a/v/N] ")
            if answer in ("y", "yes"):
                return Decision(True, user_name())
            if answer == "a":
                return Decision(True, user_name(), scope="sandbox")
            if answer in ("", "n", "no"):
                return Decision(False, user_name())
            if answer == "v":
                self.page_through(self._listing.whole())
            self._show_findings_and_choices()

    def _show_request(self) -> None:
        subject = _SUBJECTS.get(self._request.kind, "This action")
        rows = list(itertools.islice(self._listing.whole(), _MOST_ROWS_SHOWN_WHOLE + 1))
        is_long = len(rows) > _MOST_ROWS_SHOWN_WHOLE
        if is_long:
            rows = list(self._listing.excerpt() if self._flagged else self._listing.whole())
        self.show(Row(""), Row(f"stockade: {subject} needs your approval (audit id {self._request.id[:8]})."), *rows)
        if is_long or len(rows) + len(self._request.findings) + len(self._request.details) + 6 > self._page:
            self.show(Row("Not all of it is on the screen."))
        self._show_findings_and_choices()

    def _show_findings_and_choices(self) -> None:
        rules = ", ".join(sorted({finding.rule for finding in self._flagged})) or f"unflagged {self._request.kind}"
        if self._request.kind == "connection":
            rules = "this host and port"
        self.show(
            *(Row(one_line(f"  {name}: {value!a}")) for name, value in self._request.details.items()),
            *(Row(one_line(f"  {finding}"), finding.is_flagged) for finding in self._request.findings),
            Row(""),
            Row("  y  approve once         a  approve for this sandbox: " + one_line(rules)),
            Row("  n  deny (the default)   v  view all of it, page by page"),
        )


def open_terminal() -> TextIO:
    return open(os.open(_TERMINAL, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK), "w")
