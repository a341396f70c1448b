import os
import sys

from support.cells import value
from support.host import run_client

# CI names an older one when it runs this under the newest.
SAVER = os.environ.get("STOCKADE_TEST_OLDER_PYTHON", sys.executable)
SET_UP = """
import collections, dataclasses, enum, functools
@dataclasses.dataclass
class Generated:
    x: int
class Point:
    def __init__(self, x): self.x = x
    def double(self) -> int: return 2 * self.x
class Colour(enum.Enum):
    RED = 1
def counter(start):
    def step():
        nonlocal start
        start += 1
        return start
    return step
@functools.cache
def squares(n): return [each * each for each in range(n)]
point, step, counts, half = Point(2), counter(5), collections.Counter("aab"), lambda n: n / 2
"""


def test_a_saved_snapshot_opens_under_this_python(make_box, saved):
    client = """
        from stockade.sandbox.state import parts
        parts.folder = lambda: sys.argv[1]
        with Sandbox(backend="native") as box:
            assert not box.run_code(sys.argv[2]).error
            box.snapshot().save("a")
        print(sys.version, end="")
    """
    version = run_client(client, saved, SET_UP, python=SAVER)
    box = make_box(snapshot="a")
    restored = box.info().restored
    lost = [line.partition(":")[0] for line in restored.lost]
    assert lost == ([] if version == sys.version else ["it is no longer exact", "the variable Generated"])
    uses = "point.double(), type(point) is Point, Colour(1).name, step(), squares(3), counts['a'], half(1)"
    assert value(box, uses) == "(4, True, 'RED', 6, [0, 1, 4], 2, 0.5)"
