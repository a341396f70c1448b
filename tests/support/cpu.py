"""Measures how much of the processor a sandbox gets."""

from support.host import confined

# Each of four processes prints its rounds per second, and the time of its quickest round.
_BURN = """
    import itertools, os, sys, time
    start = time.monotonic()
    children = [os.fork(), os.fork()]
    times = [time.monotonic()]
    while times[-1] < start + float(sys.argv[1]):
        sum(range(10**4))
        times.append(time.monotonic())
    rounds = [after - before for before, after in itertools.pairwise(times)]
    os.write(1, b"%f %f\\n" % (len(rounds) / (times[-1] - start), min(rounds, default=float("inf"))))
    if children[1]:
        os.waitpid(children[1], 0)
    if not all(children):
        os._exit(0)
    os.waitpid(children[0], 0)
"""


def hold_to_a_part_of_a_core(make_box):
    """Checks that `cpus` holds, and gives the sandbox that it held.

    A busy machine would keep any sandbox under a fixed limit, so the limit is a quarter of what a control gets now."""
    control = make_box()
    rate, cost = _burn(control, 1.5)
    control.close()
    free = rate * cost
    cpus = min(0.2, max(0.02, round(free / 4, 2)))
    box = make_box(cpus=cpus, timeout=100)
    held_rate, held_cost = _burn(box, 0.3 / cpus)
    # Each of its own few rounds may have been held back part of the way.
    assert held_rate * min(cost, held_cost) < 2.25 * cpus < free
    return box


def _burn(box, seconds):
    """Gives the rounds per second, and what a round costs.

    A guest kernel's CPU clock runs on while the host holds it back, so the cost is that of the quickest round."""
    rows = [[float(each) for each in line.split()] for line in confined(box, _BURN, seconds).stdout.splitlines()]
    assert len(rows) == 4
    return sum(rate for rate, _ in rows), min(cost for _, cost in rows)
