"""How a command ends: its exit status, and the one line that says why."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

import typer

from stockade.cli.printing import Printer
from stockade.errors import ApprovalDenied, InvalidArgument, PolicyError, PolicyViolation, StockadeError, in_words

if TYPE_CHECKING:
    from stockade.results import Execution

CHECK_FAILED = 1
USAGE = 2
TIMEOUT = 124
OWN_FAILURE = 125
REFUSED = 126
INTERRUPTED = 130
MEMORY = 137
CLOSED_PIPE = 141

_LONGEST_QUOTE = 500
_CURES = {"timeout": "Raise --timeout to allow more.", "memory": "Raise --memory to allow more.", "crashed": ""}
# The library's advice names Python arguments, so it is replaced with advice that names flags.
_NO_APPROVER = 'there is no approver to ask; pass `approver`, or set review="log"'
_NO_TERMINAL = "there is no terminal to ask on; run it in the foreground of one, or pass --review log"


class UsageError(StockadeError):
    """The command line cannot be carried out as it stands."""


def status_of(execution: "Execution") -> int:
    if execution.outcome == "timeout":
        return TIMEOUT
    if execution.outcome == "memory":
        return MEMORY
    status = execution.exit_code or 0
    return status if 0 < status < 256 else int(execution.outcome != "ok")


def explain_ending(printer: Printer, execution: "Execution", *, traceback_was_cut: bool = False) -> None:
    """Says what was refused and why the code stopped, where its own output may not."""
    for denial in execution.denials:
        printer.notice(f"Refused ({denial.rule}): {denial.message}")
    error = execution.error
    if error and (execution.outcome in _CURES or traceback_was_cut):
        reason = error.value if error.value and not error.traceback else f"{error.name}: {error.value}"
        reason = reason.removeprefix("TimeoutError: ")[:_LONGEST_QUOTE].rstrip(".: ")
        printer.notice(f"{execution.outcome}: {reason}. {_CURES.get(execution.outcome, '')}".rstrip())


@contextlib.contextmanager
def reporting_failures(as_json: bool = False) -> Iterator[Printer]:
    """Turns whatever stops a command into one line and an exit status."""
    printer = Printer()
    try:
        yield printer
    except KeyboardInterrupt:
        fail(printer, "KeyboardInterrupt", "Interrupted.", INTERRUPTED, as_json)
    except (PolicyViolation, ApprovalDenied) as error:
        fail(printer, type(error).__name__, describe(error), REFUSED, as_json)
    except StockadeError as error:
        status = USAGE if isinstance(error, UsageError | InvalidArgument | PolicyError) else OWN_FAILURE
        fail(printer, type(error).__name__, describe(error), status, as_json)
    except BrokenPipeError:
        raise typer.Exit(CLOSED_PIPE) from None
    except OSError as error:
        fail(printer, type(error).__name__, describe(error), OWN_FAILURE, as_json)
    finally:
        printer.flush()


def fail(printer: Printer, name: str, message: str, status: int, as_json: bool) -> NoReturn:
    with contextlib.suppress(OSError):
        printer.notice(message)
    if as_json:
        with contextlib.suppress(OSError):
            error = {"name": name, "value": message, "traceback": ""}
            printer.json({"outcome": "failed", "exit_code": status, "error": error})
    raise typer.Exit(status)


def describe(error: Exception) -> str:
    if isinstance(error, PolicyViolation):
        return f"Refused by the policy, so it did not run. {error}"
    return in_words(error).replace(_NO_APPROVER, _NO_TERMINAL)
