import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.host import TIMEOUT, eventually

PNG = b"\x89PNG\r\n\x1a\n"


def test_variables_last_and_the_last_expression_has_a_value(box):
    assert box.run_code("import math\ndef area(r): return math.pi * r * r\nx = 2").results == []
    run = box.run_python("print('area'); round(area(x), 2)")
    assert (run.outcome, run.exit_code, run.error, run.state_kept) == ("ok", None, None, True)
    assert (run.stdout, run.stderr, run.text) == ("area\n", "", "area\n12.57")
    assert [result.text for result in run.results] == ["12.57"]


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("", ""),
        ("# only a comment", ""),
        ("None", ""),
        ("1 + 1;", ""),
        ("1\n2", "2"),
        ("'a'", "'a'"),
        ("print('a', end=''); 1", "a\n1"),
        ("__name__", "'__main__'"),
        ("import asyncio\nawait asyncio.sleep(0, 'awaited')", "'awaited'"),
        ("!echo shell", "shell\n"),
        ("name = 'there'\nlines = !echo hi {name}\nlist(lines)", "['hi there']"),
        ("%pwd", "'WORKSPACE'"),
        ("%%bash\necho $((6 * 7))", "42\n"),
        ("%%capture kept\nprint('hidden')", ""),
    ],
)
def test_a_cell_shows_what_a_notebook_shows(shared_box, code, text):
    run = shared_box.run_code(code)
    assert (run.error, run.text) == (None, text.replace("WORKSPACE", shared_box.info().workspace))


@pytest.mark.parametrize(
    "code",
    [
        "    x = 6\n    if x:\n        x *= 7\n    x",
        "x = 6\r\nif x:\r\n    x *= 7\r\nx\r\n",
        "\ufeffx = 42\nx",
        "```python\nx = 42\nx\n```",
        "\n```\r\n  x = 42\r\n  x\r\n```\n",
    ],
    ids=["indented", "crlf", "bom", "fence", "all"],
)
def test_a_mangled_cell_runs_as_meant(box, code):
    assert box.run_code(code).text == "42"


def test_an_exception_is_a_result_with_only_the_users_frames(box):
    run = box.run_code("kept = 1\nprint('before')\ndef divide(n):\n    return 1 / n\ndivide(0)")
    assert (run.outcome, run.stdout, run.state_kept) == ("error", "before\n", True)
    assert (run.error.name, run.error.value) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / n" in run.error.traceback
    assert not [noise for noise in ("\x1b", "IPython", "stockade") if noise in run.error.traceback]
    assert "ZeroDivisionError" in str(run)
    assert box.run_code("kept").text == "1"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("def (", "SyntaxError"),
        ("import not_installed", "ModuleNotFoundError"),
        ("def f(): f()\nf()", "RecursionError"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("raise SystemExit(3)", "SystemExit"),
        ("%no_such_magic", "UsageError"),
    ],
)
def test_the_kernel_outlives_an_error(shared_box, code, name):
    shared_box.run_code("kept = 1")
    run = shared_box.run_code(code)
    assert (run.outcome, run.error.name) == ("error", name)
    assert shared_box.run_code("kept").text == "1"


@pytest.mark.parametrize("code", ["import os; os._exit(3)", "import ctypes; ctypes.string_at(0)"])
def test_a_crash_costs_the_variables_but_not_the_files(box, code):
    box.run_code("lost = 1; open('kept', 'w').close()")
    run = box.run_code(code)
    assert (run.outcome, run.state_kept) == ("crashed", False)
    assert run.error
    assert box.run_code("import os; 'lost' in dir(), os.listdir()").text == "(False, ['kept'])"


def test_output_of_c_code_and_children_is_kept_in_order(box):
    run = box.run_code(
        "import ctypes, os, sys\n"
        "print('python'); os.write(1, b'descriptor\\n'); os.system('echo child; echo child >&2')\n"
        "print('python', file=sys.stderr); ctypes.CDLL(None).puts(b'libc');"
    )
    assert (run.stdout, run.stderr) == ("python\ndescriptor\nchild\nlibc\n", "child\npython\n")


def test_output_streams_while_the_cell_runs(box):
    out, err = [], []

    def on_stdout(text):
        out.append(text)
        box.files.write("heard", "")

    code = """
        import os, sys, time
        print("a")
        while not os.path.exists("heard"):
            time.sleep(0.01)
        print("b", file=sys.stderr)
    """
    run = box.run_code(code, on_stdout=on_stdout, on_stderr=err.append)
    assert (run.outcome, "".join(out), "".join(err)) == ("ok", "a\n", "b\n")
    assert (run.stdout, run.stderr) == ("a\n", "b\n")


def test_displays_come_in_order_with_the_last_expression_last(box):
    run = box.run_code("from IPython.display import *\ndisplay(HTML('<b>x</b>'), JSON({'a': [1]}), Markdown('# h'))\n7")
    html, data, markdown, last = run.results
    assert (html.html, data.json, markdown.markdown, last.text) == ("<b>x</b>", {"a": [1]}, "# h", "7")
    assert (last.png, last.html, run.text) == (None, None, "7")


def test_a_table_and_its_chart(box, slowness):
    box.files.write("data/sales.csv", "month,sales\n1,30\n2,12\n")
    load = "import pandas as pd; df = pd.read_csv('data/sales.csv'); df"
    (table,) = box.run_code(load, timeout=90 * slowness).results
    assert "sales" in table.text
    assert "<table" in table.html
    run = box.run_code("df.plot(); len(df)", timeout=90 * slowness)
    assert (run.error, run.text) == (None, "2")
    assert run.results[0].png.startswith(PNG)
    assert json.loads(json.dumps(run.to_dict()))["results"][0]["png"]
    assert box.run_code("pass").results == []


def test_env_is_for_the_sandbox_or_for_one_call(make_box):
    box = make_box(env={"A": "sandbox", "B": "sandbox"})
    code = "import os; print(os.environ['A'], os.environ['B'])"
    assert box.run_code(code, env={"B": "call"}).stdout == "sandbox call\n"
    assert box.run_script(code, env={"B": "call"}).stdout == "sandbox call\n"
    assert box.commands.run("echo $A $B", env={"B": "call"}).stdout == "sandbox call\n"
    assert box.run_code(code).stdout == "sandbox sandbox\n"


def test_a_module_written_to_the_workspace_can_be_imported(box):
    assert box.run_code("import mine").error.name == "ModuleNotFoundError"
    box.files.write("mine.py", "answer = 42")
    assert box.run_code("import mine; mine.answer").text == "42"


def test_a_pool_can_run_a_function_from_a_cell(box):
    box.run_code("from concurrent.futures import ProcessPoolExecutor\ndef double(n): return 2 * n")
    code = "list(ProcessPoolExecutor(2).map(double, [1, 2]))"
    assert box.run_code(code).text == "[2, 4]"


def test_an_execution_reports_what_it_used(box):
    run = box.run_code(
        "import time\nb = b'x' * (64 << 20)\nend = time.process_time() + 0.1\nwhile time.process_time() < end: pass"
    )
    assert run.duration >= 0.1
    assert run.cpu_time >= 0.09
    assert run.peak_memory >= 64 << 20
    assert run.id != box.run_code("pass").id


def test_restart_gives_a_new_kernel_and_the_same_files(box):
    box.run_code("lost = 1; open('kept', 'w').close()")
    box.restart()
    assert box.run_code("import os; 'lost' in dir(), os.listdir()").text == "(False, ['kept'])"


def test_cells_from_many_threads_take_turns(box):
    box.run_code("import time; n = 0")
    with ThreadPoolExecutor(6) as pool:
        texts = pool.map(lambda _: box.run_code("seen = n; time.sleep(0.01); n = seen + 1; n").text, range(12))
    assert sorted(map(int, texts)) == list(range(1, 13))


def test_commands_and_files_run_beside_a_cell(box):
    printed = threading.Event()
    code = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    with ThreadPoolExecutor(1) as pool:
        cell = pool.submit(box.run_code, code, on_stdout=lambda _: printed.set())
        assert eventually(printed.is_set)
        assert box.files.list() == []
        assert box.run_script("print(1)").stdout == "1\n"
        assert not cell.done()
        box.commands.run("touch go")
        assert cell.result(TIMEOUT).outcome == "ok"


def test_workers_start_by_any_method_that_a_cell_chooses(box):
    box.run_code("%reset -f")
    choose = "import multiprocessing as m; m.set_start_method('spawn'); m.Pool(1).map(abs, [-1])"
    assert box.run_code(choose).text == "[1]"
