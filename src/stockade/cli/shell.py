"""`stockade shell`: gathers lines into cells, from a person or a pipe, and runs them one after another."""

import itertools
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import typer

from stockade.cli import exits
from stockade.cli.flags import SandboxOptions, with_options
from stockade.cli.printing import Printer, limited_streams
from stockade.errors import ApprovalDenied, PolicyViolation

if TYPE_CHECKING:
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

    from stockade.cli.prompt import Prompt
    from stockade.cli.saving import Saver
    from stockade.results import Execution
    from stockade.sandbox.facades import Sandbox

# The kernel reports a cell that exits with 0 like any other, so these are recognised here.
_LEAVE = re.compile(r"exit|quit|(exit|quit|sys\.exit)\(0?\)")
_OPENS_BLOCK = re.compile(r"@|(async|class|def|for|if|try|while|with)\b")
_CONTINUES_BLOCK = re.compile(r"\s|#|$|(elif|else|except|finally)\b")
_INDENT = 4


@with_options(SandboxOptions)
def shell(options: SandboxOptions) -> None:
    """Open a notebook-style prompt on a new sandbox.

    Variables last from cell to cell, and !commands and %magics work. Ctrl-C interrupts a cell; Ctrl-D leaves.
    """
    with exits.reporting_failures() as printer:
        from stockade.cli.launch import open_sandbox, save_snapshot
        from stockade.cli.prompt import Prompt
        from stockade.cli.saving import Saver

        prompt = Prompt()
        with open_sandbox(options, printer, prompt, use="cells") as box:
            status = _Notebook(box, Saver(box, options, printer), printer, prompt).run()
            save_snapshot(box, options.save, status, printer)
    raise typer.Exit(status)


class _Notebook:
    def __init__(self, box: "Sandbox", saver: "Saver", printer: Printer, prompt: "Prompt") -> None:
        self._box = box
        self._saver = saver
        self._printer = printer
        self._prompt = prompt
        self._interactive = bool(sys.stdin and sys.stdin.isatty())

    def run(self) -> int:
        """Gives the exit status: what exit() asked for, or else the last cell's if the cells were piped in."""
        if self._interactive:
            self._printer.notice(f"A {self._box.info().backend} sandbox. Ctrl-C interrupts a cell; Ctrl-D leaves.")
        status = 0
        for code in _typed_cells() if self._interactive else _piped_cells(sys.stdin.buffer if sys.stdin else ()):
            if _LEAVE.fullmatch(code.strip()):
                status = 0
                break
            ending = self._run_cell(code)
            if not isinstance(ending, int) and (asked := _asked_status(ending)) is not None:
                status = asked
                break
            if not self._interactive:
                status = ending if isinstance(ending, int) else exits.status_of(ending)
        self._saver.save_unreported()
        return status or (exits.OWN_FAILURE if self._saver.has_failed else 0)

    def _run_cell(self, code: str) -> "Execution | int":
        """An exit status if it was refused or interrupted."""
        stdout, stderr = limited_streams(self._printer, self._box.policy.max_output)
        try:
            with self._prompt.taking_answers():
                execution = self._box.run_code(code, on_stdout=stdout, on_stderr=stderr)
            self._show(execution)
            if execution.truncated and not (stdout.was_cut or stderr.was_cut):
                self._printer.notice("The cell went over --max-output, so some of its results may be missing.")
            self._saver.save(execution)
        except (PolicyViolation, ApprovalDenied) as error:
            self._printer.notice(exits.describe(error))
            return exits.REFUSED
        except KeyboardInterrupt:
            if self._printer.stderr.is_terminal:
                self._printer.stderr.write(b"\n")  # after the terminal's ^C
            self._printer.notice("Interrupted.")
            return exits.INTERRUPTED
        finally:
            self._end_lines()
        return execution

    def _show(self, execution: "Execution") -> None:
        for result in execution.results:
            if result.text is not None:
                self._printer.stdout.write_line(result.text)
        self._end_lines()
        error = execution.error
        if error and (error.traceback or execution.outcome == "error") and _asked_status(execution) is None:
            self._printer.stderr.write_line(str(error))
        exits.explain_ending(self._printer, execution)
        if not execution.state_kept:
            self._printer.notice("The kernel restarted: variables and imports are gone, files are kept.")

    def _end_lines(self) -> None:
        """So that the next prompt starts in the margin."""
        for stream in (self._printer.stdout, self._printer.stderr):
            if stream.is_terminal:
                stream.end_line()


def _asked_status(execution: "Execution") -> int | None:
    if execution.error is None or execution.error.name != "SystemExit":
        return None
    try:
        return int(execution.error.value) & 0xFF
    except ValueError:
        return 1


def _typed_cells() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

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


def _piped_cells(lines: Iterable[bytes]) -> Iterator[str]:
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
    return not _OPENS_BLOCK.match(cell[0]) and _completeness("\n".join(cell))[0] == "complete"


def _ends_before(cell: list[str], line: str) -> bool:
    if cell[0].startswith("%%") or _CONTINUES_BLOCK.match(line) or cell[-1].startswith("@"):
        return False
    return _completeness("\n".join(cell) + "\n\n")[0] != "incomplete"


def _completeness(code: str) -> tuple[str, int | None]:
    """Whether the code is complete, incomplete or invalid, and how far to indent its next line. It is never run."""
    from IPython.core.inputtransformer2 import TransformerManager

    with warnings.catch_warnings(action="ignore"):
        verdict: tuple[str, int | None] = TransformerManager().check_complete(code)  # type: ignore[no-untyped-call]
    return verdict


def _keys() -> "KeyBindings":
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()

    @keys.add("enter")
    def run_or_continue(event: "KeyPressEvent") -> None:
        buffer = event.current_buffer
        document = buffer.document
        status, indent = _completeness(buffer.text)
        if not document.on_last_line:
            buffer.newline()
        elif status != "incomplete":
            buffer.validate_and_handle()
        else:
            buffer.cursor_position = len(buffer.text)
            # Lines that arrive faster than typing were pasted, and bring their own indentation.
            buffer.insert_text("\n" + " " * (0 if event.app.key_processor.input_queue else indent or 0))

    @keys.add("tab")
    def indent(event: "KeyPressEvent") -> None:
        event.current_buffer.insert_text(" " * _INDENT)

    @keys.add("backspace")
    def delete_or_dedent(event: "KeyPressEvent") -> None:
        before = event.current_buffer.document.current_line_before_cursor
        in_indentation = before and not before.strip(" ")
        event.current_buffer.delete_before_cursor((len(before) - 1) % _INDENT + 1 if in_indentation else 1)

    return keys
