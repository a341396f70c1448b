"""Carries out `stockade batch`: joins the file of jobs, `run_many` and the file of results."""

import contextlib
import dataclasses
import os
import stat
from collections.abc import Callable, Iterator
from typing import IO

from stockade.batch.jobs import Job, NoAnswer
from stockade.batch.ledger import Ledger
from stockade.batch.reading import BadLine, count_jobs, read_jobs
from stockade.batch.running import checked_terms, run_on_terms
from stockade.batch.writing import IfNotEmpty, Results, encode
from stockade.cli import exits, launch
from stockade.cli.exits import UsageError
from stockade.cli.options import LaunchOptions
from stockade.cli.printing import Outlet, Printer
from stockade.cli.prompt import Prompt
from stockade.cli.tally import Tally
from stockade.cli.uploads import uploader
from stockade.policy import Policy


def run_batch(
    source: str,
    output: str,
    if_not_empty: IfNotEmpty,
    concurrency: int | None,
    options: LaunchOptions,
    printer: Printer,
) -> int:
    """Gives the exit status."""
    given, prompt = launch.read_options(options, printer), Prompt()
    approver = prompt.approver if _may_ask(given.policy) else None
    file, ledger, tally = _open_input(source), Ledger(), Tally(printer, "stdin" if source == "-" else source)
    terms = checked_terms(given.policy, options.backend, given.env, given.image, approver, given.metadata, {})
    terms = dataclasses.replace(terms, prepare=uploader(given.uploads, printer))
    # Nothing runs until it is iterated. It comes first so that a bad flag leaves the output alone.
    results = run_on_terms(_jobs_to_run(file, ledger, tally), terms, concurrency)
    is_stream = _is_stream(output)
    # A bar would be drawn over a question, or over the results.
    has_bar = printer.stderr.is_terminal and not approver and not (is_stream and printer.stdout.is_terminal)
    with _writer(output, if_not_empty, file, ledger, printer) as write:
        try:
            bar = tally.bar(count_jobs(file)) if has_bar else contextlib.nullcontext()
            with bar, prompt.attending(), contextlib.closing(results):
                for result in results:
                    write(encode(result))
                    tally.add_result(result)
        except BaseException:
            tally.sum_up(is_complete=False, can_resume=not is_stream)
            raise
    tally.sum_up(is_complete=True, can_resume=not is_stream)
    return exits.OWN_FAILURE if tally.outcomes[NoAnswer.UNAVAILABLE] else exits.USAGE if tally.bad_lines else 0


def _may_ask(policy: Policy) -> bool:
    """Under "auto", a terminal alone must not make a long run stop at each flagged job."""
    if policy.review == "auto":
        return any(mount.writable for mount in policy.mounts)
    return policy.review in ("ask", "always")


def _open_input(source: str) -> IO[bytes]:
    """Never `sys.stdin` itself: a thread that waits on it holds a lock that the interpreter needs to exit."""
    try:
        return open(0, "rb", closefd=False) if source == "-" else open(source, "rb")
    except OSError as error:
        raise UsageError(f"Cannot read the jobs in {source}: {error.strerror}.") from error


def _jobs_to_run(file: IO[bytes], ledger: Ledger, tally: Tally) -> Iterator[Job]:
    """It closes `file` and `ledger` itself, since it may still wait for input when the batch has ended."""
    with file, contextlib.closing(ledger):
        for each in read_jobs(file, ledger):
            if isinstance(each, BadLine):
                tally.add_bad_line(each)
            elif outcome := ledger.outcome_of(each.id):
                tally.add_earlier(outcome)
            else:
                yield each


def _is_stream(output: str) -> bool:
    if output in ("-", "/dev/stdout"):
        return True
    return os.path.exists(output) and not os.path.isfile(output) and not os.path.isdir(output)


@contextlib.contextmanager
def _writer(
    output: str, if_not_empty: IfNotEmpty, source: IO[bytes], ledger: Ledger, printer: Printer
) -> Iterator[Callable[[bytes], object]]:
    is_stdout = output in ("-", "/dev/stdout")
    if is_stdout or os.path.exists(output):
        target = os.fstat(1) if is_stdout else os.stat(output)
        if stat.S_ISREG(target.st_mode) and os.path.samestat(target, os.fstat(source.fileno())):
            raise UsageError("The results would be written to the file of jobs. Name another with --output.")
    if not _is_stream(output):
        with contextlib.closing(Results(output, if_not_empty, ledger)) as results:
            yield results.write
    elif if_not_empty == "resume":
        raise UsageError("--resume needs --output to name the file that holds the results so far.")
    elif is_stdout:
        yield printer.stdout.write
    else:
        with open(output, "w") as stream:
            yield Outlet(stream, output).write
