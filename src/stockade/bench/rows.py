"""What is measured, and the bar for each row.

Run as a program, with a row's name and the scale, it measures that row and prints the result as JSON.
"""

import dataclasses
import importlib.util
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from stockade import BackendUnavailable, Policy, Sandbox, StockadeError
from stockade.backends import without_spares
from stockade.bench import memory, projects, reaching, service, snapshots, speed, work, workloads
from stockade.bench.report import Measurement, RowResult, Scale, Verdict
from stockade.bench.work import BARE, PANDAS_SUM, PRINT_ONE, WrongOutput


@dataclass(frozen=True)
class TimesFaster:
    ratio: float
    ahead_of: str | None = None  # a second peer, where it is installed

    def judge(self, measurement: Measurement) -> Verdict:
        is_behind = any(peer.name == self.ahead_of and peer.ratio <= 1 for peer in measurement.peers)
        return Verdict.MET if measurement.peers[0].ratio >= self.ratio and not is_behind else Verdict.MISSED

    def __str__(self) -> str:
        return f">= {self.ratio:g}x"


@dataclass(frozen=True)
class TimesAsLong:
    most: float

    def judge(self, measurement: Measurement) -> Verdict:
        return Verdict.MET if measurement.peers[0].ratio * self.most >= 1 else Verdict.MISSED

    def __str__(self) -> str:
        return f">= 1/{self.most:g}x"


@dataclass(frozen=True)
class Within:
    milliseconds: float

    def judge(self, measurement: Measurement) -> Verdict:
        return Verdict.MET if measurement.figure <= self.milliseconds else Verdict.MISSED

    def __str__(self) -> str:
        return f"<= {self.milliseconds:g} ms"


@dataclass(frozen=True)
class Adds:
    milliseconds: float

    def judge(self, measurement: Measurement) -> Verdict:
        return Verdict.MET if measurement.figure - measurement.peers[0].figure <= self.milliseconds else Verdict.MISSED

    def __str__(self) -> str:
        return f"<= +{self.milliseconds:g} ms"


@dataclass(frozen=True)
class AtLeast:
    megabytes_a_second: float

    def judge(self, measurement: Measurement) -> Verdict:
        return Verdict.MET if measurement.figure >= self.megabytes_a_second else Verdict.MISSED

    def __str__(self) -> str:
        return f">= {self.megabytes_a_second:g} MB/s"


@dataclass(frozen=True)
class Under:
    megabytes: float
    most_slowdown: float = math.inf

    def judge(self, measurement: Measurement) -> Verdict:
        if (measurement.slowdown or 0) > self.most_slowdown:
            return Verdict.MISSED
        if measurement.figure < self.megabytes:
            return Verdict.MET
        return Verdict.UNKNOWN if measurement.is_upper_bound else Verdict.MISSED

    def __str__(self) -> str:
        return f"< {self.megabytes:g} MB"


@dataclass(frozen=True)
class FixedVerdict:
    """For a row whose figure is not judged."""

    verdict: Verdict
    text: str = ""

    def judge(self, measurement: Measurement) -> Verdict:
        return self.verdict

    def __str__(self) -> str:
        return self.text


_NO_BAR = FixedVerdict(Verdict.MEASURED)
_SERVICE = ("fastapi", "e2b_code_interpreter")
_NO_ERRORS = FixedVerdict(Verdict.MET, "no errors")  # one error or wrong output has already failed the row


@dataclass(frozen=True)
class Row:
    name: str
    work: str  # may name the fields of Scale in braces
    measure: Callable[[Policy, Scale], Measurement]
    bar: TimesFaster | TimesAsLong | Within | Adds | AtLeast | Under | FixedVerdict = _NO_BAR
    preload: tuple[str, ...] = ()  # from the `data` extra
    backend: str = "native"
    needs: tuple[str, ...] = ()  # other modules
    precondition: Callable[[], None] = lambda: None  # raises BackendUnavailable, before anything starts

    def result(self, scale: Scale, verdict: Verdict, problem: str = "") -> RowResult:
        work = self.work.format(**dataclasses.asdict(scale))
        return RowResult(name=self.name, work=work, bar=str(self.bar), verdict=verdict, problem=problem)


_SNAPSHOT_ROWS: tuple[tuple[str, str, Callable[[str, Policy, Scale], Measurement], TimesAsLong | Under], ...] = (
    ("child", "a child's first result", snapshots.child, TimesAsLong(2.5)),
    ("rollback", "roll back, to a result", snapshots.rollback, TimesAsLong(2.5)),
    ("resume", "resume, to a result", snapshots.resume, TimesAsLong(2.5)),
    ("snapshot", "a further snapshot", snapshots.further, TimesAsLong(1.5)),
    ("children", "each of {children} children", snapshots.memory_per_child, Under(10)),
)
_ROWS = (
    *(
        Row(
            name,
            f"pandas and a chart, {when}",
            partial(measure, work.PANDAS_CHART),
            bar,
            needs=("pandas", "matplotlib"),
        )
        for name, when, measure, bar in (
            ("chart", "from the fourth sandbox", workloads.from_the_fourth, TimesFaster(5)),
            ("chart-first", "the first time", workloads.the_first_time, TimesFaster(0.85)),
        )
    ),
    Row("start", "create, print(1), close", partial(workloads.in_new_sandboxes, PRINT_ONE), TimesFaster(1.8)),
    Row(
        "pandas",
        "create, pandas sum, close",
        partial(workloads.in_new_sandboxes, PANDAS_SUM),
        TimesFaster(25),
        preload=("pandas",),
    ),
    Row(
        "pandas-spare",
        "pandas sum, spare ready",
        lambda policy, scale: speed.with_a_spare(PANDAS_SUM, policy, "auto", BARE, scale),
        TimesFaster(60),
        preload=("pandas",),
    ),
    Row(
        "cell",
        "print(1) in an open sandbox",
        partial(workloads.in_an_open_sandbox, PRINT_ONE),
        TimesFaster(25, ahead_of=work.JUPYTER),
    ),
    Row("density", "each of {open_sandboxes} open sandboxes", memory.memory_per_sandbox, Under(5, most_slowdown=1.5)),
    Row("transfer", "{file_mebibytes} MiB file in and out", memory.host_growth, Under(50)),
    Row("import", "import stockade", partial(workloads.against_a_bare_start, workloads.IMPORT), TimesAsLong(6)),
    Row("help", "stockade --help", partial(workloads.against_a_bare_start, workloads.HELP), TimesAsLong(15)),
    Row("run", "stockade run", partial(workloads.against_a_bare_start, workloads.RUN), TimesAsLong(25)),
    Row("exec", "stockade exec", partial(workloads.against_a_bare_start, workloads.EXEC), TimesAsLong(15)),
    Row("human-eval", "grade HumanEval in a batch", workloads.human_eval, TimesFaster(1.2), needs=("human_eval",)),
    Row(
        "project-open",
        "open a project of {project_files:,} files",
        projects.opening,
        TimesAsLong(1.5),
        precondition=partial(projects.require, "git", "find"),
    ),
    Row(
        "project-changes",
        f"changes() after {projects.EDITS} edits",
        projects.review,
        Within(100),
        precondition=partial(projects.require, "git", "sed"),
    ),
    Row(
        "project-tests",
        "a project's test suite",
        projects.its_tests,
        TimesAsLong(1.15),
        precondition=projects.require_test_suite,
    ),
    *(
        Row(
            name,
            "a folder of {folder_files:,} files",
            move,
            TimesAsLong(4),
            precondition=partial(projects.require, "tar"),
        )
        for name, move in (("upload", projects.upload), ("download", projects.download))
    ),
    Row("port", "{file_mebibytes} MiB each way through a port", projects.through_a_port, AtLeast(100)),
    Row(
        "secret-request",
        "a further request",
        reaching.kept_connection,
        Adds(2),
        needs=("cryptography",),
    ),
    Row(
        "secret-body",
        "{file_mebibytes} MiB, scrubbed",
        reaching.download,
        AtLeast(100),
        needs=("cryptography",),
    ),
    Row("function", "a host function's call", reaching.function_call, TimesAsLong(1)),
    *(
        Row(
            f"{name}-{kind}",
            f"{{state_megabytes}} MB of {kind}: {what}",
            partial(measure, kind),
            bar,
            needs=("numpy",) * (kind == "floats"),
        )
        for name, what, measure, bar in _SNAPSHOT_ROWS
        for kind in snapshots.STATES
    ),
    Row("paused", "each sandbox that is paused to disk", snapshots.paused, Under(0.1)),
    Row("service", "E2B SDK: create, print(1), kill", service.against_docker_run, TimesFaster(2), backend="docker"),
    Row(
        "service-crowd",
        f"{service.CLIENTS} E2B clients at once",
        service.many_clients,
        _NO_ERRORS,
        needs=_SERVICE,
    ),
    Row("service-fork", "E2B SDK: fork, to the first result", service.fork, TimesAsLong(2), needs=_SERVICE),
    Row("service-resume", "E2B SDK: resume, to the first result", service.resume, TimesAsLong(2), needs=_SERVICE),
    Row("service-paused", "the server, with many sandboxes paused", service.many_paused, Under(100), needs=_SERVICE),
    Row(
        "desktop-start",
        "desktop, to the first screenshot",
        workloads.desktop_start,
        precondition=workloads.require_desktop,
    ),
    Row("desktop-action", "click on a page", workloads.per_action, precondition=workloads.require_desktop),
    Row(
        "docker-spare",
        "first result, spare ready",
        lambda policy, scale: speed.with_a_spare(PRINT_ONE, policy, "docker", work.docker_run(), scale),
        TimesFaster(10),
        backend="docker",
    ),
    *(
        Row(
            f"{name}-cell",
            "print(1) in an open sandbox",
            partial(workloads.engine_cell, name),
            TimesFaster(20),
            backend=name,
        )
        for name in ("docker", "gvisor")
    ),
    Row("landlock-start", "create, print(1), close", workloads.landlock_start, TimesFaster(1), backend="landlock"),
    Row("qemu-snapshot", "first result, from a snapshot", workloads.qemu_snapshot, TimesFaster(5), backend="qemu"),
    Row(
        "kubernetes-spare",
        "first result, spare ready",
        workloads.kubernetes_spare,
        TimesFaster(20),
        backend="kubernetes",
        precondition=workloads.require_cluster,
    ),
    *(
        Row(f"{name}-cold", "first result, no spare", partial(workloads.cold_start, name), backend=name)
        for name in ("native", "landlock", "docker", "podman", "gvisor", "qemu")
    ),
)
ROWS = {row.name: row for row in _ROWS}


def measure(row: Row, scale: Scale) -> RowResult:
    for module in (*row.preload, *row.needs):
        if importlib.util.find_spec(module) is None:
            cure = f"It needs {module}. Run `pip install {module.replace('_', '-')}`."
            return row.result(scale, Verdict.SKIPPED, cure)
    policy = Policy(preload=row.preload)
    try:
        row.precondition()
    except BackendUnavailable as error:
        return row.result(scale, Verdict.SKIPPED, str(error))
    try:
        first_start_ms, limits = _first_start(policy, row.backend)
        measurement = row.measure(policy, scale)
    except BackendUnavailable as error:
        return row.result(scale, Verdict.FAILED if row.backend == "native" else Verdict.SKIPPED, str(error))
    except (StockadeError, WrongOutput, OSError) as error:
        return row.result(scale, Verdict.FAILED, str(error))
    result = row.result(scale, row.bar.judge(measurement))
    return dataclasses.replace(result, measurement=measurement, template_start_ms=first_start_ms, limits=limits)


def _first_start(policy: Policy, backend: str) -> tuple[float, dict[str, str]]:
    began = time.perf_counter()
    with Sandbox(policy, backend=without_spares(backend)) as box:
        PRINT_ONE.run_in(box)
        return (time.perf_counter() - began) * 1000, dict(box.info().limits)


if __name__ == "__main__":
    measured = measure(ROWS[sys.argv[1]], msgspec.json.decode(sys.argv[2], type=Scale))
    sys.stdout.buffer.write(msgspec.json.encode(measured))
