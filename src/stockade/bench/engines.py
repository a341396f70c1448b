"""Measures the backends that have an engine, each against that engine's own usual way."""

import contextlib
import dataclasses
import statistics

from stockade import Policy, QemuBackend, Sandbox
from stockade.backends import without_spares
from stockade.bench import speed
from stockade.bench.peers import docker_exec, docker_run
from stockade.bench.report import Measurement
from stockade.bench.scale import Scale
from stockade.bench.work import PRINT_ONE

_OPEN_AT_ONCE = 8
_HELD_MEMORY = ("AnonPages", "Shmem", "SUnreclaim", "PageTables", "KernelStack")


def first_result_with_a_spare(policy: Policy, scale: Scale) -> Measurement:
    return speed.with_a_spare(PRINT_ONE, policy, "docker", docker_run(), scale)


def cell_against_docker_exec(backend: str, policy: Policy, scale: Scale) -> Measurement:
    with Sandbox(policy, backend=without_spares(backend)) as box, docker_exec() as peer:
        return speed.compare(lambda: PRINT_ONE.run_in(box), PRINT_ONE, [peer], scale)


def snapshot_against_boot(policy: Policy, scale: Scale) -> Measurement:
    restoring, booting = QemuBackend(spares=0), QemuBackend(spares=0, snapshots=False)
    few = dataclasses.replace(scale, rounds=min(scale.rounds, 3))
    return speed.alternate(
        lambda: speed.to_first_result(PRINT_ONE, policy, restoring),
        "boot",
        lambda: speed.to_first_result(PRINT_ONE, policy, booting),
        few,
    )


def start_and_memory(name: str, policy: Policy, scale: Scale) -> Measurement:
    """With no spare. Memory is the growth of what the whole host cannot reclaim, so it needs a quiet one."""
    backend = without_spares(name)
    rounds = [speed.to_first_result(PRINT_ONE, policy, backend) for _ in range(scale.rounds)]
    before = _host_memory()
    with contextlib.ExitStack() as stack:
        for _ in range(_OPEN_AT_ONCE):
            PRINT_ONE.run_in(stack.enter_context(Sandbox(policy, backend=backend)))
        each = (_host_memory() - before) / _OPEN_AT_ONCE / 1e6
    note = f"the host's memory grew by {each:.0f} MB for each of {_OPEN_AT_ONCE} open sandboxes." if before else ""
    return Measurement(figure=statistics.median(rounds), unit="ms", rounds=rounds, note=note)


def _host_memory() -> int:
    """0 where the host does not say."""
    with contextlib.suppress(OSError), open("/proc/meminfo") as file:
        return sum(int(line.split()[1]) for line in file if line.partition(":")[0] in _HELD_MEMORY) * 1024
    return 0
