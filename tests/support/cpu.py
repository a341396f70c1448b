"""Measures how much of the processor a sandbox gets."""

# Each of four processes prints its share of a core. A guest kernel's CPU clock runs on while the host holds it back,
# so the work is priced by its quickest round. A busy machine only makes the shares smaller.
BURN = """
    import itertools, os, time
    start = time.monotonic()
    children = [os.fork(), os.fork()]
    times = [time.monotonic()]
    while times[-1] < start + 1.5:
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


def cores_used(run):
    shares = [float(share) for share in run.stdout.split()]
    assert len(shares) == 4
    return sum(shares)
