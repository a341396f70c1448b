"""Libraries that are loaded ahead, unasked, give the results of a plain import."""

import asyncio
import contextlib

import pytest
from support import backends
from support.host import TIMEOUT, eventually

from stockade import Policy, Sandbox
from stockade.backends.shared import fonts
from stockade.sandbox import habits

# A policy of its own, so that other tests teach it nothing.
POLICY = Policy(processes=255, timeout=TIMEOUT)
TEACHING = "if 0: import pandas, matplotlib"
IS_LOADED = "'_multiarray_umath' in open('/proc/self/maps').read()"


def is_loaded(box):
    return box.run_code(IS_LOADED).text == "True"


def teaches(policy, **keys):
    with Sandbox(policy, backend="native", **keys) as box:
        box.run_code(TEACHING)
        return is_loaded(box)


@pytest.fixture
def warm():
    """Gives sandboxes whose fork server has pandas and matplotlib."""
    backends.require("native")
    assert eventually(lambda: teaches(POLICY), 3 * TIMEOUT)
    with contextlib.ExitStack() as stack:
        yield lambda **keys: stack.enter_context(Sandbox(POLICY, backend="native", **keys))


def test_they_are_unseen_until_imported_and_then_work(warm):
    box, other = warm(), warm()
    assert is_loaded(box)
    assert box.run_code("import sys; {'numpy', 'pandas', 'matplotlib', 'PIL'} & {*sys.modules}").text == "set()"
    assert box.run_code("import pandas as pd; pd.Series([1, 2]).plot(); None").results[0].png
    draws = {each.run_code("import numpy; numpy.random.rand()").text for each in (box, other, box.fork())}
    assert len(draws) == 3


def test_a_library_is_fitted_to_cells_also_where_that_is_asked_after_it_was_hidden(warm):
    ask = (
        "from stockade.guest.python import libraries; libraries.when_imported('PIL.Image', lambda it: print('fitted'))"
    )
    box = warm()
    assert box.run_code(ask).stdout == "" and is_loaded(box)
    assert box.run_code("from PIL import Image").stdout == "fitted\n"


def test_what_is_preloaded_gets_no_second_fork_server(monkeypatch):
    backends.require("native")
    loads = []
    monkeypatch.setattr(habits.Habit, "_load", lambda self, wanted: loads.append(wanted) or asyncio.sleep(0))
    for code in ("import numpy", "import numpy", "import numpy", "if 0: import scipy", "if 0: import scipy"):
        with Sandbox(POLICY, backend="native", preload=["numpy"]) as box:
            box.run_code(code)
    assert loads == [("scipy",)]


def test_the_agents_own_module_wins(warm):
    box = warm()
    box.files.write("pandas.py", "mine = 1")
    assert box.run_code("import pandas, numpy; pandas.mine").text == "1" and is_loaded(box)
    assert box.run_script("import pandas; print(pandas.mine)", filename="main.py").stdout == "1\n"


def test_it_wins_too_over_a_module_that_a_library_brought_along(warm):
    box = warm()
    box.files.write("secrets.py", "mine = 1")
    assert box.run_code("import numpy, secrets; secrets.mine").text == "1" and is_loaded(box)
    assert box.run_script("import numpy, secrets; print(secrets.mine)", filename="main.py").stdout == "1\n"


def test_a_lazy_import_works(warm):
    box = warm()
    lazily = """
import importlib.util, sys
spec = importlib.util.find_spec("pandas")
spec.loader = importlib.util.LazyLoader(spec.loader)
pd = sys.modules["pandas"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(pd)
print(pd.Series([1, 2]).sum(), pd is __import__("pandas"))
"""
    run = box.run_code(lazily)
    assert (run.stdout, run.error) == ("3 True\n", None) and is_loaded(box)


@pytest.mark.parametrize("way", ["cell", "script", "call", "sandbox"])
def test_a_variable_that_is_read_at_import_wins(warm, way):
    env, ask = {"NUMPY_MADVISE_HUGEPAGE": "0"}, "import numpy; print(numpy._core.multiarray._get_madvise_hugepage())"
    box = warm(env=env if way == "sandbox" else {})
    assert way == "sandbox" or box.run_script(f"print({IS_LOADED})").stdout == "True\n"
    code = f"import os; os.environ.update({env})\n{ask}" if way in ("cell", "script") else ask
    run = (box.run_script if way == "script" else box.run_code)(code, env=env if way == "call" else {})
    assert (run.stdout, run.stderr) == ("False\n", "")


def test_what_a_later_cell_sets_counts_or_is_reported(warm):
    box = warm()
    assert is_loaded(box)
    box.files.write("matplotlibrc", "lines.linewidth: 7")
    box.run_code("import os; os.environ.update(MPLBACKEND='svg', NPY_SOMETHING='1')")
    run = box.run_code(
        "import pandas; a = pandas.Series([1]).plot()\nimport matplotlib as m; a.lines[0].get_lw(), m.get_backend()"
    )
    assert run.text == "(7.0, 'svg')"
    assert "numpy was loaded ahead, before NPY_SOMETHING was set" in run.stderr


def test_several_cores_keep_the_libraries_and_get_their_threads(warm):
    assert eventually(lambda: teaches(POLICY.replace(cpus=2)))
    box = warm(cpus=2)
    assert is_loaded(box)
    run = box.run_code("import numpy, os, threadpoolctl as t; t.threadpool_info()[0]['num_threads'] == os.cpu_count()")
    assert (run.text, run.stderr) == ("True", "")


def test_another_policy_learns_apart_and_it_can_be_switched_off(warm):
    assert not teaches(POLICY.replace(allowed_domains=["made-up.invalid"]))
    assert not teaches(POLICY.replace(learn_preload=False))


def test_the_list_of_fonts_is_made_once_and_used(make_box):
    fonts.make()
    (listed,) = fonts.files().values()
    assert b"DejaVu Sans" in listed
    box = make_box(preload=["wave"])  # a jail that is made after it
    watch = "import logging; logging.basicConfig(level='INFO'); import matplotlib.font_manager as f"
    run = box.run_code(f"{watch}; f.findfont('DejaVu Sans', fallback_to_default=False, rebuild_if_missing=False)")
    assert "DejaVuSans.ttf" in run.text and "generated new fontManager" not in run.stderr


def test_a_guest_that_can_write_to_the_host_makes_it_run_no_matplotlib(
    make_box, make_writable_box, tmp_path, monkeypatch
):
    made = []
    monkeypatch.setattr(habits, "_make_font_list", lambda: made.append(True))
    make_writable_box(tmp_path).run_code(TEACHING)
    assert not made
    make_box(processes=254).run_code(TEACHING)
    assert made


def test_no_file_of_the_agents_runs_as_a_kernel_is_set_up():
    backends.require("native")
    with Sandbox(backend="native", preload=["json"], cpus=2) as box:
        box.files.write("threadpoolctl.py", "print('canary')")
        assert box.run_code("print(1)").stdout == "1\n"
