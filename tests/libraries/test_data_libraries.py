"""Real libraries in cells, as a model uses them."""

import json
from pathlib import Path

import pytest
from gate.logs import records_of
from support import backends

from stockade import Sandbox
from stockade.agents import Toolbox

TWO_BARS = """
import warnings
from tqdm import tqdm
for name in ("first", "second"):
    for _ in tqdm(range(400), desc=name, mininterval=0, miniters=1):
        pass
    if name == "first":
        warnings.warn("between the bars")
"""


@pytest.fixture(scope="module")
def box():
    with Sandbox(backend=backends.require("native"), timeout=110) as box:
        yield box


def test_numba_caches_a_cells_function_and_tracebacks_name_the_cell(box):
    run = box.run_code("import numba\n@numba.njit(cache=True)\ndef add(n): return n + 1\nadd(1)")
    assert (run.error, run.text, run.changed_files) == (None, "2", [])
    assert (
        box.run_code("again = numba.njit(cache=True)(add.py_func); again(1); len(again.stats.cache_hits)").text == "1"
    )
    run = box.run_code("import inspect; print(inspect.getsource(add.py_func)); 1 / 0")
    assert "def add(n)" in run.stdout and 'File "<cell ' in run.error.traceback


@pytest.mark.parametrize("ending", [".show()", ""])
def test_a_plotly_figure_is_one_result_with_its_json(box, ending):
    run = box.run_code(f"import plotly.express as px; px.bar(y=[1, 2], title='Sales'){ending}")
    (result,) = run.to_dict()["results"]
    assert (result["json"]["data"][0]["type"], result["json"]["layout"]["title"]["text"]) == ("bar", "Sales")
    assert len(json.dumps(result)) < 50_000
    assert "chart was shown" in str(run)


def test_an_altair_chart_has_its_json(box):
    run = box.run_code("import altair as alt; alt.Chart(alt.Data(values=[{'a': 1}])).mark_bar().encode(y='a:Q')")
    (result,) = run.results
    assert result.json["mark"]["type"] == "bar" and result.html and "Chart" in str(run)


def test_a_chart_finds_an_installed_font_for_its_text(box):
    if not any(Path("/usr/share/fonts").rglob("NotoSansCJK*")):
        backends.skip_unless_it_must_work("no font for Chinese is installed: apt install fonts-noto-cjk")
    draw = "import matplotlib.pyplot as plt, seaborn; seaborn.set_theme(); plt.title({!r}); plt.savefig('/tmp/a.pdf')"
    one, other = (box.run_code(draw.format(title)) for title in ("销量", "价格"))
    assert (one.error, "missing from" in one.stderr) == (None, False)
    assert one.results[0].png != other.results[0].png  # as boxes they would be the same


def test_a_model_and_the_log_get_the_last_of_each_bar_and_the_warning_between(box):
    reply = Toolbox(box).call("run_code", {"code": TWO_BARS})
    assert reply.execution.stderr.count("\r") > 800
    for text in (reply.text, records_of(box, "outcome")[-1].body["stderr"]):
        assert [text.count(each) for each in ("first: ", "UserWarning: between the bars", "second: ")] == [1, 1, 1]
        assert text.count("400/400") == 2


def test_a_redraw_over_half_of_a_value_does_not_unmask_the_rest(make_box):
    box = make_box(env={"TOKEN": "made-up-value"})
    box.commands.run(r"""printf '%s\rab\n' "$TOKEN"; printf 'step\r%.0s' {1..3000}""")
    assert records_of(box, "outcome")[-1].body["stdout"] == "abasked]\nstep"
