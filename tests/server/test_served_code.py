"""run_code and its contexts, through the real SDK."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import RateLimitException, SandboxException, TimeoutException
from support.host import eventually

CHARTS = """
import datetime, matplotlib.pyplot as plt
figure, ((line, bars, pie), (boxes, cloud, blank)) = plt.subplots(2, 3, figsize=(3, 2))
figure.suptitle("All")
line.plot([datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)], [1, 10], label="rise")
line.set(yscale="log", ylabel="Mass (kg)")
bars.barh(["a", "b"], [3, 4], label="sold")
pie.pie([3, 1], labels=["most", "rest"])
boxes.boxplot([[1, 2, 3, 4, 5, 6, 40]])
cloud.scatter([1, 2], [3, float("nan")])
plt.show()
"""


def printed(execution):
    return "".join(execution.logs.stdout)


def test_cells_share_state_and_report_errors(sandbox):
    assert sandbox.run_code("import os; x = 20; os.getcwd()").text == "/home/user"
    sandbox.files.write("mine.py", "y = 22")
    second = sandbox.run_code("import mine, sys; print('語\\u2028'); print('oh', file=sys.stderr); x + mine.y")
    assert (second.text, printed(second), second.logs.stderr, second.execution_count) == (
        "42",
        "語\u2028\n",
        ["oh\n"],
        2,
    )
    failed = sandbox.run_code("1 / 0").error
    assert (failed.name, failed.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in failed.traceback
    assert sandbox.run_code("os.environ['A']", envs={"A": "b"}).text == "b"
    assert sandbox.run_code("os.environ.get('A', 'unset')").text == "unset"


def test_output_and_results_stream_while_the_cell_runs(sandbox):
    seen = []

    def let_it_end(result):
        seen.append(result.text)
        sandbox.files.write("go", "")

    code = "import os, time\nprint('first')\ndisplay(2)\nwhile not os.path.exists('go'): time.sleep(0.01)"
    sandbox.run_code(code, on_stdout=lambda message: seen.append(message.line), on_result=let_it_end)
    assert sorted(seen) == ["2", "first\n"]


def test_rich_results(sandbox):
    (figure,) = sandbox.run_code(CHARTS).results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert (figure.chart.title, figure.extra) == ("All", {})
    line, bars, pie, boxes, cloud, blank = figure.chart.elements
    assert (line.x_scale, line.y_scale, line.y_unit, line.elements[0].label) == ("datetime", "log", "kg", "rise")
    assert line.elements[0].points[1] == ("2024-01-02T00:00:00+00:00", 10)
    assert [(each.label, each.group, each.value) for each in bars.elements] == [("a", "sold", 3), ("b", "sold", 4)]
    assert [(each.label, each.angle) for each in pie.elements] == [("most", 270), ("rest", 90)]
    assert [(each.min, each.median, each.max, each.outliers) for each in boxes.elements] == [(1, 4, 6, [40])]
    assert (cloud.type, cloud.elements[0].points[0], blank.type) == ("scatter", (1, 3), "unknown")

    table = "import pandas as pd; pd.DataFrame({'n': [1.5, None], 'on': pd.to_datetime(['2024-01-02', None])})"
    (frame,) = sandbox.run_code(table).results
    assert frame.data == {"n": [1.5, None], "on": ["2024-01-02T00:00:00", None]}
    assert "<table" in frame.html
    assert sandbox.run_code("{'a': [1, 2]}").results[0].json == {"a": [1, 2]}
    assert sandbox.run_code("[object]").results[0].json is None
    images = sandbox.run_code("from PIL import Image; i = Image.new('L', (2, 2)); i.show(); i.save('i.png')").results
    assert [bool(each.png) for each in images] == [True, True]


@pytest.mark.parametrize(
    ("language", "setting", "endless", "reading"),
    [("python", "x = 5", "while True: pass", "print(x)"), ("bash", "x=5", "sleep 100", "echo $x")],
)
def test_hanging_up_interrupts_the_cell_and_keeps_the_state(sandbox, language, setting, endless, reading):
    sandbox.run_code(setting, language=language)
    with pytest.raises(TimeoutException):
        sandbox.run_code(endless, language=language, timeout=0.5)
    assert printed(sandbox.run_code(reading, language=language)) == "5\n"


def test_bash_keeps_its_folder_variables_and_functions(create, records):
    def bash(code, **options):
        return sandbox.run_code(code, language="bash", **options)

    sandbox = create(envs={"A": "sandbox"})
    first = "cd /tmp; list=(a 'b c'); export B=$'x\\ny'; greet() { echo \"hi $1\"; }; echo $A"
    assert printed(bash(first, envs={"A": "once"})) == "once\n"
    assert printed(bash('pwd; greet "${list[1]}"; printenv B; echo $A $#')) == "/tmp\nhi b c\nx\ny\nsandbox 0\n"
    assert printed(bash("echo $B", envs={"B": "once"})) == "once\n"
    failed = bash("set -eu; C=3; echo $B >&2; exit 4")
    assert (failed.logs.stderr, failed.error.value) == (["x y\n"], "The process exited with code 4.")
    assert printed(bash("echo $C")) == "3\n"
    bash("true", envs={"list[$(touch /tmp/ran)]": ""})
    assert not sandbox.files.exists("/tmp/ran")
    assert records(sandbox, "command")[0].body["code"] == first


def test_contexts_are_apart_and_run_side_by_side(sandbox, records):
    sandbox.files.make_dir("there")
    context = sandbox.create_code_context(cwd="there")
    assert [each.cwd for each in sandbox.list_code_contexts()] == ["/home/user", "/home/user", "/home/user/there"]
    sandbox.run_code("x = 1")
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    assert [each.body["cwd"] for each in records(sandbox, "code")] == ["/home/user", "/home/user/there"]
    with ThreadPoolExecutor() as pool:
        code = "y = 1; open('started', 'w'); import time; time.sleep(100)"
        running = pool.submit(sandbox.run_code, code, context=context)
        assert eventually(lambda: sandbox.files.exists("there/started"))
        assert sandbox.run_code("x").text == "1"
        sandbox.restart_code_context(context)
        assert "restarted" in running.result().error.value
    after = sandbox.run_code("import os; 'y' in globals(), os.getcwd()", context=context)
    assert (after.text, after.execution_count) == ("(False, '/home/user/there')", 1)
    sandbox.remove_code_context(context)
    with pytest.raises(Exception, match="There is no context"):
        sandbox.run_code("1", context=context)
    with pytest.raises(SandboxException, match="cwd '/absent'"):
        sandbox.create_code_context(cwd="/absent")
    with pytest.raises((RateLimitException, SandboxException), match="16 contexts"):
        for _ in range(16):
            sandbox.create_code_context()


def test_limits_are_told_and_the_context_goes_on(create):
    sandbox = create("small")
    hog = sandbox.run_code("b = b'x' * (512 << 20)")
    assert hog.error.name == "MemoryError"
    assert sandbox.run_code("import os; os.getcwd()").text == "/home/user"
    crashed = sandbox.run_code("os._exit(3)")
    assert "variables are gone" in crashed.logs.stderr[-1]
    assert "`max_output`" in sandbox.run_code("display('x' * 200_000)").logs.stderr[-1]
    long = sandbox.run_code("print('x' * 200_000)")
    assert (len(printed(long)), long.logs.stderr) == (200_001, [])


def test_a_refusal_is_in_the_status_line_which_is_all_that_the_javascript_sdk_shows(sandbox, direct):
    answer = direct(sandbox).post("/execute", json={"code": "1", "language": "語\r\nSet-Cookie: a"})
    assert answer.reason_phrase.endswith(r"kernel's name, not '?\r\nSet-Cookie: a'.")
    assert "Set-Cookie" not in answer.headers


def test_other_languages_have_contexts_and_a_missing_kernel_is_refused(sandbox):
    other = sandbox.create_code_context(cwd="/tmp", language="ts")
    assert sandbox.run_code("let x = 1; process.cwd()", language="js").text == "/home/user"
    assert sandbox.run_code("[process.cwd(), typeof x].join()", context=other).text == "/tmp,undefined"
    with pytest.raises(SandboxException, match="no kernel for 'cobol'"):
        sandbox.run_code("1", language="cobol")
    assert [each.language for each in sandbox.list_code_contexts()] == ["python", "javascript", "typescript"]


def test_killing_the_sandbox_ends_a_cell_with_the_reason(sandbox):
    with pytest.raises(TimeoutException, match="killed"):
        sandbox.run_code(
            "print(1); import time; time.sleep(100)", on_stdout=lambda _: threading.Thread(target=sandbox.kill).start()
        )
