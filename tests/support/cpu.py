"""Measures how much of the processor a sandbox gets."""

from support.host import confined

# Each of four processes prints its share of a core. A guest kernel's CPU clock runs on while the host holds it back,
# so the work is priced by its quickest round. A busy machine only makes the shares smaller.
_BURN = """
    import itertools, os, sys, time
    start = time.monotonic()
    children = [os.fork(), os.fork()]
    times = [time.monotonic()]
    while times[-1] < start + float(sys.argv[1]):
        sum(range(10**4))
        times.append(time.monotonic())
    rounds = [after - before for before, after in itertools.pairwise(times)]
    os.write(1, b"%f\\n" % (min(rounds, default=0) * len(rounds) / (times[-1] - start)))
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
    free = _cores_used(control, 1.5)
    control.close()
    cpus = min(0.2, max(0.02, round(free / 4, 2)))
    box = make_box(cpus=cpus, timeout=100)
    assert _cores_used(box, 0.3 / cpus) < 2.25 * cpus < free
    return box


def _cores_used(box, seconds):
    shares = [float(share) for share in confined(box, _BURN, seconds).stdout.split()]
    assert len(shares) == 4
    return sum(shares)
