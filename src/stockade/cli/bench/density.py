"""The memory that each of many open sandboxes takes."""

import contextlib
import os

from stockade import Policy, Sandbox
from stockade.cli.bench import processes
from stockade.cli.bench.report import MEGABYTE, Measurement
from stockade.cli.bench.scale import Scale
from stockade.cli.bench.work import PRINT_ONE, WrongOutput, settle


def memory_per_sandbox(policy: Policy, scale: Scale) -> Measurement:
    with contextlib.ExitStack() as stack:
        boxes = [stack.enter_context(Sandbox(policy)) for _ in range(scale.open_sandboxes)]
        for box in boxes:
            PRINT_ONE.run_in(box)
        settle()
        jail = processes.descendants(os.getpid())
        if len(jail) < len(boxes):
            raise WrongOutput("The sandboxes' processes are not visible from here, so their memory cannot be read.")
        measurement = share_of(jail, len(boxes))
        if any(box.status != "running" for box in boxes):
            raise WrongOutput("A sandbox ended before its memory was read.")
    return measurement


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
