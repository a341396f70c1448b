"""Times us and the peers in alternating batches, so that a change in the machine's load falls on all alike.

One call cannot be timed honestly: it takes a ready spare and leaves the making of the next to the background.
So a batch starts with the spares full, and its clock stops only when they are full again and teardown is over.
"""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stockade import Policy, Sandbox
from stockade.cli.bench.peers import PEERS, Peer
from stockade.cli.bench.report import Measurement, PeerFigure
from stockade.cli.bench.scale import Scale
from stockade.cli.bench.work import Program, settle

# Linux frees namespaces on its own threads, which nothing can wait for. They must not slow the next batch.
_PAUSE_SECONDS = 0.05


def in_new_sandboxes(program: Program, policy: Policy, scale: Scale) -> Measurement:
    def create_run_close() -> None:
        with Sandbox(policy) as box:
            program.run_in(box)

    return compare(create_run_close, program, PEERS, scale)


def in_an_open_sandbox(program: Program, policy: Policy, scale: Scale) -> Measurement:
    with Sandbox(policy) as box:
        return compare(functools.partial(program.run_in, box), program, PEERS, scale)


@dataclass
class _Contender:
    run_once: Callable[[], None]
    finish: Callable[[], None] = lambda: None
    rounds: list[float] = field(default_factory=list)

    def warm_up(self) -> None:
        self.run_once()
        self.finish()

    def time_batch(self, seconds: float) -> None:
        time.sleep(_PAUSE_SECONDS)
        began, runs = time.perf_counter(), 0
        while not runs or time.perf_counter() - began < seconds:
            self.run_once()
            runs += 1
        self.finish()
        self.rounds.append((time.perf_counter() - began) / runs * 1000)

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)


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
    figures = [
        PeerFigure(name=name, figure=peer.median, ratio=peer.median / ours.median, rounds=peer.rounds)
        for name, peer in theirs.items()
    ]
    return Measurement(figure=ours.median, unit="ms", rounds=ours.rounds, peers=figures)
