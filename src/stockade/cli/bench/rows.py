"""What is measured, and the bar for each."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from stockade import Policy
from stockade.cli.bench import density, engines, speed, transfer
from stockade.cli.bench.bars import Bar, NoBar, TimesFaster, Under
from stockade.cli.bench.report import Measurement, RowResult, Verdict
from stockade.cli.bench.scale import Scale
from stockade.cli.bench.work import PANDAS_SUM, PRINT_ONE


@dataclass(frozen=True)
class Row:
    name: str
    work: str  # may name the fields of Scale in braces
    measure: Callable[[Policy, Scale], Measurement]
    bar: Bar
    preload: tuple[str, ...] = ()  # from the `data` extra
    backend: str = "native"

    def result(self, scale: Scale, verdict: Verdict, problem: str = "") -> RowResult:
        work = self.work.format(**dataclasses.asdict(scale))
        return RowResult(name=self.name, work=work, bar=str(self.bar), verdict=verdict, problem=problem)


_ROWS = (
    Row("start", "create, print(1), close", partial(speed.in_new_sandboxes, PRINT_ONE), TimesFaster(1)),
    Row(
        "pandas",
        "create, pandas sum, close",
        partial(speed.in_new_sandboxes, PANDAS_SUM),
        TimesFaster(15),
        preload=("pandas",),
    ),
    Row("cell", "print(1) in an open sandbox", partial(speed.in_an_open_sandbox, PRINT_ONE), TimesFaster(10)),
    Row("density", "each of {open_sandboxes} open sandboxes", density.memory_per_sandbox, Under(15)),
    Row("transfer", "{file_mebibytes} MiB file in and out", transfer.host_growth, Under(50)),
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
    *(
        Row(f"{name}-cold", "first result, no spare", partial(engines.start_and_memory, name), NoBar(), backend=name)
        for name in ("native", "docker", "podman", "gvisor", "qemu")
    ),
)
ROWS = {row.name: row for row in _ROWS}
