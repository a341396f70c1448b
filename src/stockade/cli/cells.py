"""Gathers lines into cells, from a person or from a pipe. The code is parsed here, never run."""

import itertools
import re
import sys
import warnings
from collections.abc import Iterable, Iterator

from IPython.core.inputtransformer2 import TransformerManager
from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

_OPENS_BLOCK = re.compile(r"@|(async|class|def|for|if|try|while|with)\b")
_CONTINUES_BLOCK = re.compile(r"\s|#|$|(elif|else|except|finally)\b")
_INDENT = 4


def typed() -> Iterator[str]:
    session: PromptSession[str] = PromptSession(
        multiline=True,
        key_bindings=_keys(),
        prompt_continuation=lambda width, *_: "...: ".rjust(width),
        output=create_output(sys.stdout if sys.stdout and sys.stdout.isatty() else sys.stderr),
    )
    for number in itertools.count(1):
        code = ""
        while not code.strip():
            try:
                code = session.prompt(f"In [{number}]: ")
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
        yield code


def piped(lines: Iterable[bytes]) -> Iterator[str]:
    """A block ends at the next statement in the margin, so it may hold blank lines, as it may in a file."""
    cell: list[str] = []
    for raw in lines:
        line = raw.decode("utf-8-sig", "replace").rstrip("\r\n")
        if cell and _ends_before(cell, line):
            yield "\n".join(cell)
            cell = []
        if cell or (line.strip() and not line.lstrip().startswith("#")):
            cell.append(line)
            if _ends_here(cell):
                yield "\n".join(cell)
                cell = []
    if cell:
        yield "\n".join(cell)


def _ends_here(cell: list[str]) -> bool:
    if cell[0].startswith("%%"):
        return not cell[-1].strip()
    return not _OPENS_BLOCK.match(cell[0]) and _judge("\n".join(cell))[0] == "complete"


def _ends_before(cell: list[str], line: str) -> bool:
    if cell[0].startswith("%%") or _CONTINUES_BLOCK.match(line) or cell[-1].startswith("@"):
        return False
    return _judge("\n".join(cell) + "\n\n")[0] != "incomplete"


def _judge(code: str) -> tuple[str, int | None]:
    """Whether the code is complete, incomplete or invalid, and how far to indent its next line."""
    with warnings.catch_warnings(action="ignore"):
        verdict: tuple[str, int | None] = TransformerManager().check_complete(code)  # type: ignore[no-untyped-call]
    return verdict


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def run_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        document = buffer.document
        status, indent = _judge(buffer.text)
        if not document.on_last_line:
            buffer.newline()
        elif status != "incomplete":
            buffer.validate_and_handle()
        else:
            buffer.cursor_position = len(buffer.text)
            # Lines that arrive faster than typing were pasted, and bring their own indentation.
            buffer.insert_text("\n" + " " * (0 if event.app.key_processor.input_queue else indent or 0))

    @keys.add("tab")
    def indent(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text(" " * _INDENT)

    @keys.add("backspace")
    def delete_or_dedent(event: KeyPressEvent) -> None:
        before = event.current_buffer.document.current_line_before_cursor
        in_indentation = before and not before.strip(" ")
        event.current_buffer.delete_before_cursor((len(before) - 1) % _INDENT + 1 if in_indentation else 1)

    return keys
