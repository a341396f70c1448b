"""`stockade batch`: joins the file of jobs, `run_many` and the file of results, and reports progress on stderr."""

import contextlib
import dataclasses
import os
import stat
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Annotated, Final

import typer

from stockade.cli import exits
from stockade.cli.exits import UsageError
from stockade.cli.flags import LaunchOptions, flag, with_options
from stockade.cli.printing import OutputStream, Printer, one_line
from stockade.policy import Policy
from stockade.policy.values import shown

if TYPE_CHECKING:
    from rich.progress import Progress

    from stockade.batch.files import BadLine, IdIndex, IfNotEmpty
    from stockade.batch.jobs import Job, JobResult

_UNAVAILABLE = "unavailable"  # NoAnswer.UNAVAILABLE, whose module loads the sandbox
_MOST_CAUSES = 5
_LONGEST_CAUSE = 1000


@with_options(LaunchOptions)
def batch(
    options: LaunchOptions,
    source: Annotated[str, typer.Argument(metavar="IN.jsonl", help="The jobs, or - for stdin.")],
    output: Annotated[str, flag("--output", "OUT.jsonl", "Write the results here instead of to stdout.")] = "-",
    resume: Annotated[
        bool, flag("--resume", None, "Run only the jobs that --output lacks, or has as unavailable.")
    ] = False,
    overwrite: Annotated[bool, flag("--overwrite", None, "Start --output afresh.")] = False,
    concurrency: Annotated[int | None, flag("--concurrency", "NUMBER", "Jobs at once (one for each core).")] = None,
) -> None:
    """Run many Python scripts or commands, each in a new sandbox.

    Each line of IN.jsonl is a job: {"id": "a", "code": "print(1)"}, or "command" in place of "code", and optionally
    stdin, args, files, timeout, env and collect. Each job gets one line of results, in the order in which they
    finish. The outcomes "refused" and "unavailable" mean that the code was not judged.

    The exit status is 0 whatever the jobs' code did, 125 if some job was unavailable, or else 2 if some line was bad.
    """
    with exits.reporting_failures() as printer:
        if resume and overwrite:
            raise UsageError("--resume keeps the results and --overwrite discards them. Pass only one.")
        from stockade.batch import files, running
        from stockade.cli import launch
        from stockade.cli.prompt import Prompt

        if_not_empty: Final = "resume" if resume else "overwrite" if overwrite else "refuse"
        policy, env, metadata, uploads, _, image, snapshot = launch.read_options(options, printer)
        prompt = Prompt()
        approver = prompt.approver if _may_ask(policy) else None
        file, index, tally = _open_input(source), files.IdIndex(), _Tally(printer, source)
        settings = running.checked_settings(policy, options.backend, env, image, approver, metadata, {}, snapshot)
        settings = dataclasses.replace(settings, prepare=launch.uploader(uploads, printer))
        env_values: dict[object, list[str]] = {}  # by id, of the jobs under way
        # Nothing runs until it is iterated. It comes first so that a bad flag leaves the output alone.
        results = running.results_of(
            _jobs_to_run(file, index, tally, env_values), running.JobQueue(settings, concurrency)
        )
        is_stream = _is_stream(output)
        # A bar would be drawn over a question, or over the results.
        has_bar = printer.stderr.is_terminal and not approver and not (is_stream and printer.stdout.is_terminal)
        with _writer(output, if_not_empty, file, index, printer) as write:
            try:
                bar = tally.bar(files.count_jobs(file)) if has_bar else contextlib.nullcontext()
                with bar, prompt.taking_answers(), contextlib.closing(results):
                    for result in results:
                        write(files.encode(result, env_values.pop(result.id, ())))
                        tally.say_once(launch.restore_notices(result.restored))
                        tally.add_result(result)
            except BaseException:
                tally.sum_up(is_complete=False, can_resume=not is_stream)
                raise
        tally.sum_up(is_complete=True, can_resume=not is_stream)
    raise typer.Exit(exits.OWN_FAILURE if tally.outcomes[_UNAVAILABLE] else exits.USAGE if tally.bad_lines else 0)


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


def _jobs_to_run(
    file: IO[bytes], index: "IdIndex", tally: "_Tally", env_values: dict[object, list[str]]
) -> Iterator["Job"]:
    """It closes `file` and `index` itself, since it may still wait for input when the batch has ended."""
    from stockade.batch.files import BadLine, read_jobs

    with file, contextlib.closing(index):
        for each in read_jobs(file, index):
            if isinstance(each, BadLine):
                tally.add_bad_line(each)
            elif outcome := index.outcome_of(each.id):
                tally.add_earlier(outcome)
            else:
                env_values[each.id] = list(each.env.values())
                yield each


def _is_stream(output: str) -> bool:
    if output in ("-", "/dev/stdout"):
        return True
    return os.path.exists(output) and not os.path.isfile(output) and not os.path.isdir(output)


@contextlib.contextmanager
def _writer(
    output: str, if_not_empty: "IfNotEmpty", source: IO[bytes], index: "IdIndex", printer: Printer
) -> Iterator[Callable[[bytes], object]]:
    from stockade.batch.files import ResultsFile

    is_stdout = output in ("-", "/dev/stdout")
    if is_stdout or os.path.exists(output):
        target = os.fstat(1) if is_stdout else os.stat(output)
        if stat.S_ISREG(target.st_mode) and os.path.samestat(target, os.fstat(source.fileno())):
            raise UsageError("The results would be written to the file of jobs. Name another with --output.")
    if not _is_stream(output):
        with contextlib.closing(ResultsFile(output, if_not_empty, index)) as results:
            yield results.write
    elif if_not_empty == "resume":
        raise UsageError("--resume needs --output to name the file that holds the results so far.")
    elif is_stdout:
        yield printer.stdout.write
    else:
        with open(output, "w") as stream:
            yield OutputStream(stream, output).write


class _Tally:
    """Reports on stderr: bad lines, unavailable jobs, a progress bar and the totals."""

    def __init__(self, printer: Printer, source: str) -> None:
        self._printer = printer
        self._source = "stdin" if source == "-" else source
        self._lock = threading.Lock()  # guards all below, since the input is read on another thread
        self._bar: Progress | None = None
        self._causes: set[str] = set()
        self._earlier = 0
        self._has_said = False
        self.outcomes: Counter[str] = Counter()
        self.bad_lines = 0

    @contextlib.contextmanager
    def bar(self, total: int | None) -> Iterator[None]:
        from rich import progress
        from rich.console import Console

        columns = progress.BarColumn(20), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
        with progress.Progress(
            *columns,
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
        ) as bar:
            self._task = bar.add_task("", total=total)
            self._bar = bar
            try:
                yield
            finally:
                with self._lock:
                    self._bar = None

    def add_result(self, result: "JobResult") -> None:
        with self._lock:
            self.outcomes[result.outcome] += 1
            if result.outcome == _UNAVAILABLE and result.error:
                cause = result.error.value[:_LONGEST_CAUSE]
                if cause not in self._causes and len(self._causes) < _MOST_CAUSES:
                    self._causes.add(cause)
                    self._say(f"Job {shown(result.id)} is unavailable: {cause}")
            if self._bar:
                self._bar.update(self._task, advance=1, description=self._by_outcome())

    def say_once(self, lines: list[str]) -> None:
        """For what holds of every job."""
        with self._lock:
            for line in () if self._has_said else lines:
                self._say(line)
            self._has_said |= bool(lines)

    def add_earlier(self, outcome: str) -> None:
        with self._lock:
            self.outcomes[outcome] += 1
            self._earlier += 1
            self._shorten()

    def add_bad_line(self, line: "BadLine") -> None:
        with self._lock:
            self.bad_lines += 1
            self._say(f"{self._source}, line {line.number}: {line.problem}")
            self._shorten()

    def sum_up(self, is_complete: bool, can_resume: bool) -> None:
        with self._lock, contextlib.suppress(OSError):
            total = self.outcomes.total()
            earlier = f" ({self._earlier:,} from before)" if self._earlier else ""
            sentences = [f"{_counted(total, 'job')}{earlier}{': ' if total else ''}{self._by_outcome()}."]
            if self.bad_lines:
                sentences.append(f"{_counted(self.bad_lines, 'bad line')} got no result.")
            if can_resume and not is_complete:
                sentences.append("--resume runs the rest.")
            elif can_resume and self.outcomes[_UNAVAILABLE]:
                sentences.append("--resume retries the unavailable.")
            if total or is_complete:
                self._say(" ".join(sentences))

    def _by_outcome(self) -> str:
        return ", ".join(f"{count:,} {outcome}" for outcome, count in self.outcomes.most_common())

    def _shorten(self) -> None:
        """A line that needs no run comes off the total. As progress, it would spoil the estimate of the time left."""
        if self._bar and (total := self._bar.tasks[0].total):
            self._bar.update(self._task, total=total - 1)

    def _say(self, message: str) -> None:
        if self._bar:
            self._bar.console.out(f"stockade: {one_line(message)}", highlight=False)
        else:
            self._printer.notice(message)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
