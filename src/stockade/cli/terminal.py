"""The user's terminal while a command in a sandbox has it. Whatever happens, it is given back as it was."""

import contextlib
import os
import select
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator

from stockade.cli.escapes import EscapeFilter
from stockade.cli.printing import write_all

_QUIET = 0.1  # seconds with no input, after which the terminal has no more replies to give
_LONGEST_WAIT = 2


def is_ours() -> bool:
    """Whether stdin and stdout are a terminal, and this job may read it."""
    if not (os.isatty(0) and os.isatty(1)):
        return False
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # it is not the controlling terminal, so it has no jobs
        return True


def size() -> tuple[int, int]:
    with contextlib.suppress(OSError):
        columns, rows = os.get_terminal_size(1)
        return columns or 80, rows or 24
    return 80, 24


class RawTerminal:
    """A terminal that has hung up raises nothing here: SIGHUP and the end of the input report that."""

    def __init__(self) -> None:
        self._filter = EscapeFilter()
        self._turn = threading.RLock()
        self._usual = termios.tcgetattr(0)
        self._is_raw = self._has_ended = False

    def take(self) -> None:
        with self._turn, contextlib.suppress(OSError, termios.error):
            if not (self._is_raw or self._has_ended):
                self._is_raw = True
                tty.setraw(0, termios.TCSANOW)
                self._send(self._filter.redoing())

    def write(self, data: bytes) -> None:
        with self._turn:
            self.take()
            if self._is_raw:
                self._send(self._filter.feed(data))

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[bool]:
        """For text of our own. The command's output waits meanwhile, so that it cannot draw over a question.

        It gives whether the command had the terminal yet.
        """
        with self._turn:
            was_raw = self._is_raw
            self._give_back()
            try:
                yield was_raw
            finally:
                if was_raw:
                    self.take()

    def close(self) -> None:
        self._has_ended = True
        if self._turn.acquire(timeout=_LONGEST_WAIT):
            self._give_back()
            self._turn.release()
        else:  # the terminal takes no more output
            self._is_raw = False
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._usual)

    def _give_back(self) -> None:
        if not self._is_raw:
            return
        self._is_raw = False
        self._send(self._filter.undoing())
        with contextlib.suppress(OSError, termios.error):
            # A reply that the command provoked must reach neither our question nor the user's shell.
            deadline = time.monotonic() + _LONGEST_WAIT
            while self._filter.has_asked and select.select([0], [], [], _QUIET)[0] and time.monotonic() < deadline:
                termios.tcflush(0, termios.TCIFLUSH)
            self._filter.has_asked = False
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSANOW, self._usual)
            termios.tcflush(0, termios.TCIFLUSH)

    def _send(self, text: str) -> None:
        with contextlib.suppress(OSError):
            write_all(1, text.encode(sys.stdout.encoding, "replace"))
