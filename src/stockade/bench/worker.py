"""Measures one row and prints its result as JSON. Its arguments are the row's name and the scale."""

import dataclasses
import importlib.util
import sys
import time

import msgspec

from stockade import BackendUnavailable, Policy, Sandbox, StockadeError
from stockade.backends import without_spares
from stockade.bench.report import RowResult, Verdict
from stockade.bench.rows import ROWS, Row
from stockade.bench.scale import Scale
from stockade.bench.work import PRINT_ONE, WrongOutput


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
        template_start_ms, limits = _start_template(policy, row.backend)
        measurement = row.measure(policy, scale)
    except BackendUnavailable as error:
        return row.result(scale, Verdict.FAILED if row.backend == "native" else Verdict.SKIPPED, str(error))
    except (StockadeError, WrongOutput, OSError) as error:
        return row.result(scale, Verdict.FAILED, str(error))
    result = row.result(scale, row.bar.judge(measurement))
    return dataclasses.replace(result, measurement=measurement, template_start_ms=template_start_ms, limits=limits)


def _start_template(policy: Policy, backend: str) -> tuple[float, dict[str, str]]:
    began = time.perf_counter()
    with Sandbox(policy, backend=without_spares(backend)) as box:
        PRINT_ONE.run_in(box)
        return (time.perf_counter() - began) * 1000, dict(box.info().limits)


if __name__ == "__main__":
    sys.stdout.buffer.write(
        msgspec.json.encode(measure(ROWS[sys.argv[1]], msgspec.json.decode(sys.argv[2], type=Scale)))
    )
