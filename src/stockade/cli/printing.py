"""The command's stdout and stderr.

A terminal would obey the control sequences in a sandbox's text, so they are spelled out. Nothing is buffered, so a
closed pipe is noticed at once and never at exit.
"""

import codecs
import contextlib
import json
import os
import re
import select
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TextIO

RESET = "\x1b[0m"

# Weight, italics, underline and colours. Concealed and blinking text are left out.
_STYLE = r"(?:0?[0-4]?|2[2-4]|[34][0-79]|9[0-7]|10[0-7]|[34]8;5;[0-9]{1,3}|[34]8;2(?:;[0-9]{1,3}){3})"
_STYLE_OR_CONTROL = re.compile(
    rf"(?P<style>\x1b\[(?=[0-9;]{{0,64}}m)(?:{_STYLE};)*{_STYLE}m)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
    r"|[\u2028-\u202e\u2066-\u2069]"  # these break a line, or turn the text around them
)
_UNFINISHED_STYLE = re.compile(r"\x1b(?:\[[0-9;]{0,64})?\Z")

# Unicode calls these printable, yet they draw nothing: fillers, the blank Braille cell and variation selectors.
_BLANK_GLYPH = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def one_line(text: str) -> str:
    """For a name or a message inside a line of our own: no colour, line break or invisible character survives."""
    if not text.isprintable():
        text = "".join(each if each.isprintable() else _spelled_out(each) for each in text)
    return _BLANK_GLYPH.sub(lambda match: _spelled_out(match[0]), text)


def code_line(text: str) -> str:
    """The same for a line of code or of output, where a tab is only indentation."""
    return one_line(text.replace("\t", "    "))


class TerminalFilter:
    """For a stream: lets through text, newline, tab, carriage return and plain colours, and spells out the rest."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._held = ""
        self._styled = False

    def feed(self, data: bytes) -> str:
        text = self._held + self._decoder.decode(data)
        unfinished = _UNFINISHED_STYLE.search(text)
        end = unfinished.start() if unfinished else len(text)
        self._held = text[end:]
        return _STYLE_OR_CONTROL.sub(self._replacement, text[:end])

    def finish(self) -> str:
        """What was held back, and a reset if colours were used. The filter can then be fed again."""
        rest = one_line(self._held + self._decoder.decode(b"", final=True)) + (RESET if self._styled else "")
        self._held, self._styled = "", False
        return rest

    def _replacement(self, match: re.Match[str]) -> str:
        if match["style"]:
            self._styled = True
            return match[0]
        return _spelled_out(match[0])


def _spelled_out(character: str) -> str:
    return character.encode("unicode_escape").decode()


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The lines of a plain table."""
    table = [tuple(map(one_line, cells)) for cells in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()


class OutputStream:
    """Passes bytes on as they are, unless a terminal would receive them."""

    def __init__(self, stream: TextIO | None, name: str) -> None:
        self.name = name
        self._descriptor = stream.fileno() if stream else os.open(os.devnull, os.O_WRONLY)
        self._encoding = stream.encoding if stream else "utf-8"
        self._filter = TerminalFilter() if os.isatty(self._descriptor) else None
        # A Windows console would take bytes on its descriptor to be in its code page.
        self._console = stream.buffer if stream and self._filter and sys.platform == "win32" else None
        self._mid_line = False
        self.turn = threading.RLock()

    @property
    def is_terminal(self) -> bool:
        return self._filter is not None

    def write(self, data: bytes) -> None:
        if not self._filter:
            self._send(data)
            return
        with self.turn:
            self._send(self._filter.feed(data).encode(self._encoding, "backslashreplace"))

    def write_line(self, text: str) -> None:
        self.end_line()
        self.write(text.removesuffix("\n").encode(errors="backslashreplace") + b"\n")

    def flush(self) -> None:
        """Writes what the filter held back, and resets a terminal's colours."""
        if self._filter:
            self._send(self._filter.finish().encode(self._encoding, "backslashreplace"))

    def end_line(self) -> None:
        self.flush()
        if self._mid_line:
            self._send(b"\n")

    def _send(self, data: bytes) -> None:
        if visible := data.removesuffix(RESET.encode()):
            self._mid_line = not visible.endswith(b"\n")
        try:
            if self._console:
                self._console.write(data)
                self._console.flush()
            else:
                write_all(self._descriptor, data)
        except OSError as error:
            error.filename = self.name
            raise


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # another program that shares the descriptor made it non-blocking
            select.select([], [descriptor], [])


class Printer:
    def __init__(self) -> None:
        self.stdout = OutputStream(sys.stdout, "stdout")
        self.stderr = OutputStream(sys.stderr, "stderr")

    def notice(self, message: str) -> None:
        """One line on stderr, marked as Stockade's. It may safely quote the sandbox."""
        if self.stdout.is_terminal and self.stderr.is_terminal:
            self.stdout.end_line()
        self.stderr.write_line(f"stockade: {one_line(message)}")

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Other threads' writes to a terminal wait meanwhile."""
        with self.stdout.turn, self.stderr.turn:
            self.flush()
            yield

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[str]], if_empty: str = "") -> None:
        if if_empty and not rows:
            self.notice(if_empty)
        else:
            self.stdout.write_line("\n".join(aligned([headings, *rows])))

    def json(self, value: object) -> None:
        self.stdout.write_line(json.dumps(value))

    def flush(self) -> None:
        for stream in (self.stdout, self.stderr):
            with contextlib.suppress(OSError):
                stream.flush()


class LimitedStream:
    """A callback that prints one stream of one execution, as far as `max_output`."""

    def __init__(self, printer: Printer, stream: OutputStream, limit: int) -> None:
        self._printer = printer
        self._stream = stream
        self._limit = limit
        self._size = 0

    @property
    def was_cut(self) -> bool:
        return self._size > self._limit

    def __call__(self, piece: bytes | str) -> None:
        if self.was_cut:
            return
        data = piece.encode(errors="backslashreplace") if isinstance(piece, str) else piece
        self._stream.write(data[: self._limit - self._size])
        self._size += len(data)
        if self.was_cut:
            name = self._stream.name
            self._printer.notice(f"{name} was truncated at {self._limit:,} bytes. Raise --max-output for more.")


def limited_streams(printer: Printer, limit: int) -> tuple[LimitedStream, LimitedStream]:
    """Each has the whole limit, so that a flood on stdout cannot push out a traceback."""
    return LimitedStream(printer, printer.stdout, limit), LimitedStream(printer, printer.stderr, limit)
