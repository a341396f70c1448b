"""Times us and the peers in alternating batches, so that a change in the machine's load falls on all alike.

One call cannot be timed honestly: it takes a ready spare and leaves the making of the next to the background.
So a batch starts with the spares full, and its clock stops only when they are full again and teardown is over.
"""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stockade import Policy, Sandbox
from stockade.backends.base import Backend
from stockade.bench import processes, rivals
from stockade.bench.peers import BARE, Peer
from stockade.bench.report import Measurement, PeerFigure
from stockade.bench.scale import Scale
from stockade.bench.work import Program, settle

# Linux frees namespaces on its own threads, which nothing can wait for. They must not slow the next batch.
_PAUSE_SECONDS = 0.05
# A spare that is ready has been so for a while, as between two of a model's turns.
_SPARE_AGE = 0.2


def in_new_sandboxes(program: Program, policy: Policy, scale: Scale) -> Measurement:
    def create_run_close() -> None:
        with Sandbox(policy) as box:
            program.run_in(box)

    return _against_all(create_run_close, program, rivals.NEW_EACH_TIME, scale)


def in_an_open_sandbox(program: Program, policy: Policy, scale: Scale) -> Measurement:
    with Sandbox(policy) as box:
        return _against_all(functools.partial(program.run_in, box), program, rivals.KEPT_OPEN, scale)


def with_a_spare(program: Program, policy: Policy, backend: str | Backend, peer: Peer, scale: Scale) -> Measurement:
    def theirs() -> float:
        began = time.perf_counter()
        peer.run(program)
        return (time.perf_counter() - began) * 1000

    return alternate(lambda: to_first_result(program, policy, backend), peer.name, theirs, scale)


def to_first_result(program: Program, policy: Policy, backend: str | Backend) -> float:
    began = time.perf_counter()
    with Sandbox(policy, backend=backend) as box:
        program.run_in(box)
        elapsed = time.perf_counter() - began
    settle()
    time.sleep(_SPARE_AGE)
    return elapsed * 1000


def alternate(ours: Callable[[], float], peer: str, theirs: Callable[[], float], scale: Scale) -> Measurement:
    """For single calls that time themselves."""
    pairs = [(ours(), theirs()) for _ in range(scale.rounds + 1)][1:]  # the first only warms up
    our_rounds, their_rounds = (list(column) for column in zip(*pairs, strict=True))
    figure, peers_figure = statistics.median(our_rounds), statistics.median(their_rounds)
    compared = PeerFigure(name=peer, figure=peers_figure, ratio=peers_figure / figure, rounds=their_rounds)
    note = "from the call to the first result; teardown and new spares are not timed."
    return Measurement(figure=figure, unit="ms", rounds=our_rounds, peers=[compared], note=note)


@dataclass
class _Contender:
    run_once: Callable[[], None]
    finish: Callable[[], None] = lambda: None
    rounds: list[float] = field(default_factory=list)
    calls: list[float] = field(default_factory=list)
    cpu_time: float | None = None

    def warm_up(self) -> None:
        self.run_once()
        self.finish()
        time.sleep(_PAUSE_SECONDS)

    def time_batch(self, seconds: float) -> None:
        cpu_before, earlier_calls = processes.host_cpu_time(), len(self.calls)
        began = now = time.perf_counter()
        while len(self.calls) == earlier_calls or now - began < seconds:
            self.run_once()
            before, now = now, time.perf_counter()
            self.calls.append((now - before) * 1000)
        self.finish()
        self.rounds.append((time.perf_counter() - began) / (len(self.calls) - earlier_calls) * 1000)
        time.sleep(_PAUSE_SECONDS)
        if cpu_before is not None and (cpu_after := processes.host_cpu_time()) is not None:
            self.cpu_time = (self.cpu_time or 0) + cpu_after - cpu_before

    def measurement(self) -> Measurement:
        return Measurement(
            figure=statistics.median(self.rounds),
            unit="ms",
            rounds=self.rounds,
            p99=sorted(self.calls)[math.ceil(len(self.calls) * 0.99) - 1],
            cpu=self.cpu_time and self.cpu_time / len(self.calls) * 1000,
        )


def compare(run_once: Callable[[], None], program: Program, peers: Sequence[Peer], scale: Scale) -> Measurement:
    ours = _Contender(run_once, settle)
    theirs = {peer.name: _Contender(functools.partial(peer.run, program)) for peer in peers}
    order = [ours, *theirs.values()]
    for contender in order:
        contender.warm_up()
    for _ in range(scale.rounds):
        for contender in order:
            contender.time_batch(scale.batch_seconds)
        order.reverse()
    own, figures = ours.measurement(), []
    for name, contender in theirs.items():
        peer = contender.measurement()
        ratio = peer.figure / own.figure
        figures.append(
            PeerFigure(name=name, figure=peer.figure, ratio=ratio, rounds=peer.rounds, p99=peer.p99, cpu=peer.cpu)
        )
    return dataclasses.replace(own, peers=figures)


def _against_all(
    run_once: Callable[[], None], program: Program, makers: dict[str, rivals.Maker], scale: Scale
) -> Measurement:
    with rivals.installed(makers if scale.with_rivals else {}, program) as (found, note):
        return dataclasses.replace(compare(run_once, program, [BARE, *found], scale), note=note)
