"""What is measured, and the bar for each."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from stockade import Policy
from stockade.bench import clusters, density, desktop, engines, grading, rivals, service, speed, startup, transfer
from stockade.bench.bars import Bar, NoBar, TimesAsLong, TimesFaster, Under
from stockade.bench.peers import BARE
from stockade.bench.report import Measurement, RowResult, Verdict
from stockade.bench.scale import Scale
from stockade.bench.work import PANDAS_SUM, PRINT_ONE


@dataclass(frozen=True)
class Row:
    name: str
    work: str  # may name the fields of Scale in braces
    measure: Callable[[Policy, Scale], Measurement]
    bar: Bar
    preload: tuple[str, ...] = ()  # from the `data` extra
    backend: str = "native"
    needs: tuple[str, ...] = ()  # other modules
    precondition: Callable[[], None] = lambda: None  # raises BackendUnavailable, before anything starts

    def result(self, scale: Scale, verdict: Verdict, problem: str = "") -> RowResult:
        work = self.work.format(**dataclasses.asdict(scale))
        return RowResult(name=self.name, work=work, bar=str(self.bar), verdict=verdict, problem=problem)


_ROWS = (
    Row("start", "create, print(1), close", partial(speed.in_new_sandboxes, PRINT_ONE), TimesFaster(1.5)),
    Row(
        "pandas",
        "create, pandas sum, close",
        partial(speed.in_new_sandboxes, PANDAS_SUM),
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
        partial(speed.in_an_open_sandbox, PRINT_ONE),
        TimesFaster(20, ahead_of=rivals.JUPYTER),
    ),
    Row("density", "each of {open_sandboxes} open sandboxes", density.memory_per_sandbox, Under(10, most_slowdown=1.5)),
    Row("transfer", "{file_mebibytes} MiB file in and out", transfer.host_growth, Under(50)),
    Row("import", "import stockade", partial(startup.against_a_bare_start, startup.IMPORT), TimesAsLong(6)),
    Row("help", "stockade --help", partial(startup.against_a_bare_start, startup.HELP), TimesAsLong(15)),
    Row("human-eval", "grade HumanEval in a batch", grading.human_eval, TimesFaster(1), needs=("human_eval",)),
    Row("service", "E2B SDK: create, print(1), kill", service.against_docker_run, TimesFaster(2), backend="docker"),
    Row(
        "service-crowd",
        f"{service.CLIENTS} E2B clients at once",
        service.many_clients,
        service.NoErrors(),
        needs=("fastapi", "e2b_code_interpreter"),
    ),
    Row(
        "desktop-start",
        "desktop, to the first screenshot",
        desktop.first_screenshot,
        NoBar(),
        precondition=desktop.require_programs,
    ),
    Row("desktop-action", "click on a page", desktop.per_action, NoBar(), precondition=desktop.require_programs),
    Row(
        "docker-spare",
        "first result, spare ready",
        engines.first_result_with_a_spare,
        TimesFaster(10),
        backend="docker",
    ),
    *(
        Row(
            f"{name}-cell",
            "print(1) in an open sandbox",
            partial(engines.cell_against_docker_exec, name),
            TimesFaster(20),
            backend=name,
        )
        for name in ("docker", "gvisor")
    ),
    Row(
        "qemu-snapshot", "first result, from a snapshot", engines.snapshot_against_boot, TimesFaster(5), backend="qemu"
    ),
    Row(
        "kubernetes-spare",
        "first result, spare ready",
        clusters.spare_against_new_pod,
        TimesFaster(20),
        backend="kubernetes",
        precondition=clusters.require_a_chosen_cluster,
    ),
    *(
        Row(f"{name}-cold", "first result, no spare", partial(engines.start_and_memory, name), NoBar(), backend=name)
        for name in ("native", "docker", "podman", "gvisor", "qemu")
    ),
)
ROWS = {row.name: row for row in _ROWS}
