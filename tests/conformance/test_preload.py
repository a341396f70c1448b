import pytest

pytestmark = pytest.mark.needs("preload")

PRELOAD = ["numpy.random", "random", "ssl", "tempfile", "uuid"]
DRAW = """
import numpy, random, ssl, tempfile, uuid
print(numpy.random.rand(), numpy.random.default_rng().random(), random.random(), ssl.RAND_bytes(8).hex())
print(uuid.uuid4(), tempfile.mktemp())
"""


def test_preloaded_modules_are_imported_but_not_named(make_box):
    code = "import sys; print('numpy' in sys.modules, 'numpy' in dir())"
    box = make_box(preload=PRELOAD)
    assert box.run_code(code).stdout == "True False\n"
    box.restart()
    assert box.run_code(code).stdout == "True False\n"
    assert make_box().run_code(code).stdout == "False False\n"


def test_siblings_scripts_and_restarts_draw_different_numbers(make_box):
    runs = []
    for box in [make_box(preload=PRELOAD) for _ in range(3)]:
        runs += [box.run_code(DRAW), box.run_script(DRAW), box.run_script(DRAW)]
        box.restart()
        runs.append(box.run_code(DRAW))
    draws = [draw for run in runs for draw in run.stdout.split()]
    assert len(set(draws)) == len(draws) == 6 * len(runs)


def test_a_change_to_a_preloaded_module_stays_in_its_sandbox(make_box):
    first = make_box(preload=PRELOAD)
    assert first.run_code("import numpy; numpy.pi = 3; numpy.pi").text == "3"
    assert make_box(preload=PRELOAD).run_code("import numpy; round(numpy.pi, 2)").text == "3.14"


def test_a_preloaded_numeric_library_computes_with_threads(make_box):
    code = "import numpy; a = numpy.ones((300, 300)); int((a @ a).sum())"
    assert make_box(preload=PRELOAD, cpus=2).run_code(code).text == str(300**3)
