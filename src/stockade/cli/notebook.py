"""Runs the shell's cells one after another, and shows what each gave."""

import re
import sys

from stockade.cli import cells, exits
from stockade.cli.printing import Printer, limited_streams
from stockade.cli.prompt import Prompt
from stockade.cli.saving import Saver
from stockade.errors import ApprovalDenied, PolicyViolation
from stockade.results import Execution
from stockade.sandbox.facades import Sandbox

# To the kernel, a cell that exits with 0 has simply ended.
_LEAVE = re.compile(r"exit|quit|(exit|quit|sys\.exit)\(0?\)")


class Notebook:
    def __init__(self, box: Sandbox, saver: Saver, printer: Printer, prompt: Prompt) -> None:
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
        for code in cells.typed() if self._interactive else cells.piped(sys.stdin.buffer if sys.stdin else ()):
            if _LEAVE.fullmatch(code.strip()):
                status = 0
                break
            ending = self._run_cell(code)
            if isinstance(ending, Execution) and (asked := _asked_status(ending)) is not None:
                status = asked
                break
            if not self._interactive:
                status = exits.status_of(ending) if isinstance(ending, Execution) else ending
        self._saver.save_unreported()
        return status or (exits.OWN_FAILURE if self._saver.lost_something else 0)

    def _run_cell(self, code: str) -> Execution | int:
        """An exit status if it was refused or interrupted."""
        stdout, stderr = limited_streams(self._printer, self._box.policy.max_output)
        try:
            with self._prompt.attending():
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
            self._clear_the_way_for_the_prompt()
        return execution

    def _show(self, execution: Execution) -> None:
        for result in execution.results:
            if result.text is not None:
                self._printer.stdout.write_line(result.text)
        self._clear_the_way_for_the_prompt()
        error = execution.error
        if error and (error.traceback or execution.outcome == "error") and _asked_status(execution) is None:
            self._printer.stderr.write_line(str(error))
        exits.explain_ending(self._printer, execution)
        if not execution.state_kept:
            self._printer.notice("The kernel restarted: variables and imports are gone, files are kept.")

    def _clear_the_way_for_the_prompt(self) -> None:
        for outlet in (self._printer.stdout, self._printer.stderr):
            if outlet.is_terminal:
                outlet.end_line()


def _asked_status(execution: Execution) -> int | None:
    if execution.error is None or execution.error.name != "SystemExit":
        return None
    try:
        return int(execution.error.value) & 0xFF
    except ValueError:
        return 1
