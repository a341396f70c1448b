"""The memory that each of many open sandboxes takes."""

import contextlib
import dataclasses
import os
import statistics
import time

from stockade import Policy, Sandbox
from stockade.bench import processes
from stockade.bench.report import MEGABYTE, Measurement
from stockade.bench.scale import Scale
from stockade.bench.work import PRINT_ONE, WrongOutput, settle

_COMPARED_STARTS = 50


def memory_per_sandbox(policy: Policy, scale: Scale) -> Measurement:
    with contextlib.ExitStack() as stack:
        boxes, starts = [], []
        for _ in range(scale.open_sandboxes):
            began = time.perf_counter()
            boxes.append(stack.enter_context(Sandbox(policy)))
            PRINT_ONE.run_in(boxes[-1])
            starts.append((time.perf_counter() - began) * 1000)
        settle()
        jail = processes.descendants(os.getpid())
        if len(jail) < len(boxes):
            raise WrongOutput("The sandboxes' processes are not visible from here, so their memory cannot be read.")
        measurement = share_of(jail, len(boxes))
        if any(box.status != "running" for box in boxes):
            raise WrongOutput("A sandbox ended before its memory was read.")
    compared = min(_COMPARED_STARTS, max(1, len(starts) // 2))
    first, last = statistics.median(starts[:compared]), statistics.median(starts[-compared:])
    note = f" The first {compared} gave their first result in {first:.1f} ms, and the last {compared} in {last:.1f} ms."
    return dataclasses.replace(measurement, slowdown=last / first, note=measurement.note + note)


def share_of(pids: list[int], sandboxes: int) -> Measurement:
    total = unreadable = 0
    for pid in pids:
        try:
            total += processes.proportional_size(pid)
        except (PermissionError, FileNotFoundError):
            total += processes.resident_size(pid)
            unreadable += 1
    note = f"PSS of all {len(pids)} processes, the template and spares included, divided by {sandboxes}."
    if unreadable:
        note += f" An upper bound: {unreadable} keep their PSS from this user and count at full RSS. Root can read it."
    return Measurement(figure=total / sandboxes / MEGABYTE, unit="MB", is_upper_bound=unreadable > 0, note=note)
