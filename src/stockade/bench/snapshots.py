"""The rows for snapshots and pauses, with a large state of floats and again of strings."""

import contextlib
import dataclasses
import gc
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator

from stockade import Policy, Sandbox, Snapshot
from stockade.bench import memory, speed
from stockade.bench.report import MEGABYTE, Measurement, PeerFigure, Scale
from stockade.bench.work import BARE, PRINT_ONE, Program, WrongOutput, settle

# A string of 40 characters takes 96 bytes, and its place in the list 8 more.
STATES = {
    "floats": "import numpy; state = numpy.arange({size} // 8, dtype=float)",
    "strings": "state = [f'{{n:040}}' for n in range({size} // 104)]",
}
_USE = Program("print(float(state[7]))", "7.0\n")
_SMALL_CHANGE = "state[9] = state[8]"
_PAUSED = 5


@contextlib.contextmanager
def _prepared(kind: str, policy: Policy, scale: Scale) -> Iterator[tuple[Sandbox, Snapshot]]:
    with _set_up(kind, policy, scale) as box, box.snapshot() as snapshot:
        if not snapshot.exact:
            raise WrongOutput("This host makes no exact snapshots. See `stockade doctor`.")
        yield box, snapshot


def _set_up(kind: str, policy: Policy, scale: Scale) -> Sandbox:
    box = Sandbox(policy)
    Program(STATES[kind].format(size=scale.state_megabytes * MEGABYTE), "").run_in(box)
    return box


def _against_a_start(ours: Callable[[], float], scale: Scale) -> Measurement:
    def rested() -> float:
        settle()
        time.sleep(speed.SPARE_AGE)
        elapsed = ours()
        settle()
        return elapsed

    return speed.alternate(rested, BARE.name, lambda: speed.timed(lambda: BARE.run(PRINT_ONE)), scale)


def _to_first_result(start: Callable[[], Sandbox]) -> float:
    began = time.perf_counter()
    with start() as box:
        _USE.run_in(box)
        return (time.perf_counter() - began) * 1000


def child(kind: str, policy: Policy, scale: Scale) -> Measurement:
    with _prepared(kind, policy, scale) as (box, snapshot), box.snapshot(portable=True) as serialised:
        measured = _against_a_start(lambda: _to_first_result(lambda: Sandbox(snapshot=snapshot)), scale)
        others = {
            "the set-up again": lambda: _set_up(kind, policy, scale),
            "from serialised variables": lambda: Sandbox(snapshot=serialised),
        }
        return _beside(measured, {name: [_to_first_result(start) for _ in range(3)] for name, start in others.items()})


def rollback(kind: str, policy: Policy, scale: Scale) -> Measurement:
    def go_back() -> None:
        box.rollback(snapshot)
        _USE.run_in(box)

    with _prepared(kind, policy, scale) as (box, snapshot):
        return _against_a_start(lambda: speed.timed(go_back), scale)


def resume(kind: str, policy: Policy, scale: Scale) -> Measurement:
    def from_disk() -> float:
        box.pause()
        settle()
        time.sleep(speed.SPARE_AGE)
        elapsed = speed.timed(lambda: _USE.run_in(box))
        if not ((restored := box.info().restored) and restored.exact):
            raise WrongOutput("The sandbox was only frozen, and did not go to disk.")
        return elapsed

    with _set_up(kind, policy, scale) as box:
        return _against_a_start(from_disk, scale)


def further(kind: str, policy: Policy, scale: Scale) -> Measurement:
    def after_a_change(portable: bool = False) -> float:
        Program(_SMALL_CHANGE, "").run_in(box)
        return speed.timed(lambda: box.snapshot(portable=portable))

    with _prepared(kind, policy, scale) as (box, _):
        measured = _against_a_start(after_a_change, scale)
        return _beside(measured, {"serialising the variables": [after_a_change(portable=True) for _ in range(3)]})


def _beside(measured: Measurement, others: dict[str, list[float]]) -> Measurement:
    peers = [
        PeerFigure(
            name=name, figure=(figure := statistics.median(rounds)), ratio=figure / measured.figure, rounds=rounds
        )
        for name, rounds in others.items()
    ]
    return dataclasses.replace(measured, peers=[*measured.peers, *peers])


def memory_per_child(kind: str, policy: Policy, scale: Scale) -> Measurement:
    with contextlib.ExitStack() as stack:
        box, snapshot = stack.enter_context(_prepared(kind, policy, scale))
        box.close()
        for _ in range(scale.children):
            _USE.run_in(stack.enter_context(Sandbox(snapshot=snapshot)))
        settle()
        measured = memory.share_of(memory.descendants(os.getpid()), scale.children)
    note = f" The snapshot's own {snapshot.size / MEGABYTE:,.0f} MB count only as far as a child has read them."
    return dataclasses.replace(measured, note=measured.note + note)


def paused(policy: Policy, scale: Scale) -> Measurement:
    def pause_one() -> Sandbox:
        (box := _set_up("strings", policy, scale)).pause()
        settle()
        return box

    with contextlib.ExitStack() as stack:
        stack.enter_context(pause_one())  # so that modules, spares and caches are there already
        processes = len(memory.descendants(os.getpid()))
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for _ in range(_PAUSED):
            stack.enter_context(pause_one())
        gc.collect()
        growth = tracemalloc.get_traced_memory()[0]
        if len(memory.descendants(os.getpid())) > processes:
            raise WrongOutput("A sandbox that was paused has left a process.")
    note = f"What the caller's Python holds for each of {_PAUSED}, by tracemalloc. They left no process."
    return Measurement(figure=growth / _PAUSED / MEGABYTE, unit="MB", note=note)
