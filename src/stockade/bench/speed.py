"""Times us and the peers in alternating batches, so that a change in the machine's load falls on all alike.

One call cannot be timed honestly: it takes a ready spare and leaves the making of the next to the background.
So a batch starts with the spares full, and its clock stops only when they are full again and teardown is over.
"""

import contextlib
import dataclasses
import functools
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stockade import Policy, Sandbox
from stockade.backends.base import Backend
from stockade.bench.report import Measurement, PeerFigure, Scale
from stockade.bench.work import Peer, Program, settle

# Linux frees namespaces on its own threads, which nothing can wait for. They must not slow the next batch.
_PAUSE_SECONDS = 0.05
# Seconds that a spare sits idle before it is used, as it would between two of a model's turns.
SPARE_AGE = 0.2


def timed(action: Callable[[], object], calls: int = 1) -> float:
    """Milliseconds for each call."""
    began = time.perf_counter()
    for _ in range(calls):
        action()
    return (time.perf_counter() - began) / calls * 1000


def with_a_spare(program: Program, policy: Policy, backend: str | Backend, peer: Peer, scale: Scale) -> Measurement:
    ours = functools.partial(to_first_result, program, policy, backend)
    return alternate(ours, peer.name, lambda: timed(lambda: peer.run(program)), scale)


def to_first_result(program: Program, policy: Policy, backend: str | Backend) -> float:
    began = time.perf_counter()
    with Sandbox(policy, backend=backend) as box:
        program.run_in(box)
        elapsed = time.perf_counter() - began
    settle()
    time.sleep(SPARE_AGE)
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
    run_once: Callable[[], object]
    finish: Callable[[], None] = lambda: None
    rounds: list[float] = field(default_factory=list)
    calls: list[float] = field(default_factory=list)
    cpu_time: float | None = None

    def warm_up(self) -> None:
        self.run_once()
        self.finish()
        time.sleep(_PAUSE_SECONDS)

    def time_batch(self, seconds: float) -> None:
        cpu_before, earlier_calls = _host_cpu_time(), len(self.calls)
        began = now = time.perf_counter()
        while len(self.calls) == earlier_calls or now - began < seconds:
            self.run_once()
            before, now = now, time.perf_counter()
            self.calls.append((now - before) * 1000)
        self.finish()
        self.rounds.append((time.perf_counter() - began) / (len(self.calls) - earlier_calls) * 1000)
        time.sleep(_PAUSE_SECONDS)
        if cpu_before is not None and (cpu_after := _host_cpu_time()) is not None:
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


def _host_cpu_time() -> float | None:
    """Seconds that all the cores have worked. Only this takes in daemons, and the kernel's own clean-up threads."""
    with contextlib.suppress(OSError), open("/proc/stat") as file:
        user, nice, system, _, _, irq, softirq = map(int, file.readline().split()[1:8])
        return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
    return None
