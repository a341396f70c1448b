"""The command's two output streams. Nothing is buffered, so a closed pipe is noticed at once and never at exit."""

import contextlib
import json
import os
import select
import sys
from collections.abc import Sequence
from typing import TextIO

from stockade.cli.columns import aligned
from stockade.cli.terminal import RESET, TerminalFilter, one_line


class Outlet:
    """Passes bytes on as they are, unless a terminal would receive them."""

    def __init__(self, stream: TextIO | None, name: str) -> None:
        self.name = name
        self._descriptor = stream.fileno() if stream else os.open(os.devnull, os.O_WRONLY)
        self._encoding = stream.encoding if stream else "utf-8"
        self._filter = TerminalFilter() if os.isatty(self._descriptor) else None
        self._mid_line = False

    @property
    def is_terminal(self) -> bool:
        return self._filter is not None

    def write(self, data: bytes) -> None:
        self._send(self._encoded(self._filter.feed(data)) if self._filter else data)

    def write_line(self, text: str) -> None:
        self.end_line()
        self.write(text.removesuffix("\n").encode(errors="backslashreplace") + b"\n")

    def settle(self) -> None:
        """Leaves a terminal in its own colours, with nothing held back."""
        if self._filter:
            self._send(self._encoded(self._filter.finish()))

    def end_line(self) -> None:
        self.settle()
        if self._mid_line:
            self._send(b"\n")

    def _encoded(self, text: str) -> bytes:
        return text.encode(self._encoding, "backslashreplace")

    def _send(self, data: bytes) -> None:
        if visible := data.removesuffix(RESET.encode()):
            self._mid_line = not visible.endswith(b"\n")
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:  # another program that shares the descriptor made it non-blocking
                select.select([], [self._descriptor], [])
            except OSError as error:
                error.filename = self.name
                raise


class Printer:
    def __init__(self) -> None:
        self.stdout = Outlet(sys.stdout, "stdout")
        self.stderr = Outlet(sys.stderr, "stderr")

    def notice(self, message: str) -> None:
        """A line in Stockade's own voice. It may quote the sandbox."""
        if self.stdout.is_terminal and self.stderr.is_terminal:
            self.stdout.end_line()
        self.stderr.write_line(f"stockade: {one_line(message)}")

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        self.stdout.write_line("\n".join(aligned(rows)))

    def json(self, value: object) -> None:
        self.stdout.write_line(json.dumps(value))

    def settle(self) -> None:
        for outlet in (self.stdout, self.stderr):
            with contextlib.suppress(OSError):
                outlet.settle()


class LimitedStream:
    """A callback that prints one stream of one execution, as far as `max_output`."""

    def __init__(self, printer: Printer, outlet: Outlet, limit: int) -> None:
        self._printer = printer
        self._outlet = outlet
        self._limit = limit
        self._size = 0

    @property
    def was_cut(self) -> bool:
        return self._size > self._limit

    def __call__(self, piece: bytes | str) -> None:
        if self.was_cut:
            return
        data = piece.encode(errors="backslashreplace") if isinstance(piece, str) else piece
        self._outlet.write(data[: self._limit - self._size])
        self._size += len(data)
        if self.was_cut:
            name = self._outlet.name
            self._printer.notice(f"{name} was truncated at {self._limit:,} bytes. Raise --max-output for more.")


def limited_streams(printer: Printer, limit: int) -> tuple[LimitedStream, LimitedStream]:
    """Each has the whole limit, so that a flood on stdout cannot push out a traceback."""
    return LimitedStream(printer, printer.stdout, limit), LimitedStream(printer, printer.stderr, limit)
