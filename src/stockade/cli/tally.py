"""What `stockade batch` says on stderr: bad lines, our own failures, a progress bar and the totals."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from stockade.batch.jobs import JobResult, NoAnswer
from stockade.batch.reading import BadLine
from stockade.cli.printing import Printer
from stockade.cli.terminal import one_line
from stockade.policy.values import shown

if TYPE_CHECKING:
    from rich.progress import Progress

_MOST_CAUSES = 5
_LONGEST_CAUSE = 1000


class Tally:
    def __init__(self, printer: Printer, source: str) -> None:
        self._printer = printer
        self._source = source
        self._lock = threading.Lock()  # guards all below, since the input is read on another thread
        self._bar: Progress | None = None
        self._causes: set[str] = set()
        self._earlier = 0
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

    def add_result(self, result: JobResult) -> None:
        with self._lock:
            self.outcomes[result.outcome] += 1
            if result.outcome == NoAnswer.UNAVAILABLE and result.error:
                cause = result.error.value[:_LONGEST_CAUSE]
                if cause not in self._causes and len(self._causes) < _MOST_CAUSES:
                    self._causes.add(cause)
                    self._say(f"Job {shown(result.id)} is unavailable: {cause}")
            self._advance()

    def add_earlier(self, outcome: str) -> None:
        with self._lock:
            self.outcomes[outcome] += 1
            self._earlier += 1
            self._shorten()

    def add_bad_line(self, line: BadLine) -> None:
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
            elif can_resume and self.outcomes[NoAnswer.UNAVAILABLE]:
                sentences.append("--resume retries the unavailable.")
            if total or is_complete:
                self._say(" ".join(sentences))

    def _by_outcome(self) -> str:
        return ", ".join(f"{count:,} {outcome}" for outcome, count in self.outcomes.most_common())

    def _advance(self) -> None:
        if self._bar:
            self._bar.update(self._task, advance=1, description=self._by_outcome())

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
