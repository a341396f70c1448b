import subprocess
import sys

import pytest

SCRIPTS = {
    "no last value": "1 + 1",
    "main": "import sys; print(__name__, __spec__, __package__, __doc__, sys.argv[1:], sorted(globals()))",
    "file": "import os, sys; print(os.path.basename(__file__), sys.path[0] == os.path.dirname(__file__))",
    "stdin": "import sys; print(input('> ')); print(sys.stdin.buffer.read(), sys.stdin.isatty())",
    "exit code": "import sys; print('a'); sys.exit(124)",
    "exit code wraps": "raise SystemExit(257)",
    "exit message": "raise SystemExit('why')",
    "hard exit": "import os; os._exit(5)",
    "traceback": "def f():\n    return {}['k']\ntry:\n    f()\nexcept KeyError as e:\n    raise ValueError('v') from e",
    "syntax error": "print('never')\nx = (",
    "no magics": "%pwd",
    "no dedent": "  print(1)",
    "no fences": "```python\nprint(1)\n```",
    "no top-level await": "await x",
    "no ipython": "import builtins; print([n for n in ('get_ipython', 'display', '_', 'In') if hasattr(builtins, n)])",
    "threads are joined": "import threading; threading.Timer(0.1, print, ['late']).start()",
    "daemons are not": "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
    "atexit": "import atexit; atexit.register(print, 1); atexit.register(print, 2)",
    "destructor": "class A:\n    def __del__(self): print('gone')\na = A()",
    "warning": "import warnings; warnings.warn('old', DeprecationWarning)",
    "logging": "import logging; logging.warning('w'); logging.info('i')",
    "excepthook": "import sys; sys.excepthook = lambda *a: print('hook', a[1]); raise OSError('e')",
    "signal": "import os, signal; os.kill(os.getpid(), signal.SIGTERM)",
    "asyncio": "import asyncio; print(asyncio.run(asyncio.sleep(0, 1)))",
    "pickle": "import pickle\nclass P: pass\nprint(type(pickle.loads(pickle.dumps(P()))))",
    "spawn": "import multiprocessing as m\ndef f(n): return -n\nif __name__ == '__main__':\n"
    "    with m.get_context('spawn').Pool(1) as pool: print(pool.map(f, [1, 2]))",
    "unittest": "import unittest\nclass T(unittest.TestCase):\n    def test(self): print('ran')\n"
    "import io; unittest.main(argv=['x'], testRunner=unittest.TextTestRunner(io.StringIO()))",
    "settings": "import sys; print(sys.getrecursionlimit(), sys.stdout.encoding, sys.flags.optimize, __debug__)",
    "coding line": b"# coding: latin-1\nprint('\xe9')",
    "bom and crlf": b"\xef\xbb\xbfprint(1)\r\nprint(2)\r\n",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_does_what_python_does(shared_box, tmp_path, name):
    source, args, stdin = SCRIPTS[name], ["a b", "", "-x"], b"line\nrest\xff"
    script = tmp_path / "script.py"
    script.write_bytes(source if isinstance(source, bytes) else source.encode())
    real = subprocess.run(
        [sys.executable, script, *args], input=stdin, capture_output=True, env={"LANG": "C.UTF-8"}, timeout=60
    )

    run = shared_box.run_script(source, args=args, stdin=stdin, filename="script.py")

    assert run.stdout == real.stdout.decode()
    assert run.stderr == real.stderr.decode().replace(str(tmp_path), shared_box.info().workspace)
    assert run.exit_code == (real.returncode if real.returncode >= 0 else 128 - real.returncode)
    assert (run.outcome == "ok") == (run.error is None) == (real.returncode == 0)


def test_a_script_is_apart_from_the_kernel(box):
    box.run_code("import json; in_kernel = json.mark = 1")
    run = box.run_script("import json; in_script = 1; print('in_kernel' in dir(), hasattr(json, 'mark'))")
    assert run.stdout == "False False\n"
    assert box.run_script("import os; os._exit(1)").state_kept
    assert box.run_code("in_kernel, 'in_script' in dir()").text == "(1, False)"


def test_a_file_left_open_is_flushed_and_is_the_only_change(box):
    run = box.run_script("f = open('out', 'w'); f.write('kept')")
    assert box.files.read_text("out") == "kept"
    assert [each.path for each in run.changed_files] == ["out"]


def test_a_script_times_out_with_its_output(box, slowness):
    run = box.run_script("print('started')\nwhile True: pass", timeout=slowness)
    assert (run.outcome, run.stdout, run.error.name) == ("timeout", "started\n", "TimeoutError")


def test_a_first_script_has_its_own_streams_and_leaves_no_trace_in_the_kernel(box):
    """It runs in the process that would have become the kernel."""
    run = box.run_script("import json, sys; json.mark = 1; print(input()); print('e', file=sys.stderr)", stdin="in")
    assert (run.outcome, run.stdout, run.stderr) == ("ok", "in\n", "e\n")
    cell = box.run_code("import json, sys; hasattr(json, 'mark'), sys.stdin.read()")
    assert (cell.text, cell.stderr, cell.state_kept) == ("(False, '')", "", True)


def test_a_scripts_finalizers_run_at_its_exit(box):
    assert box.run_script("import sys, weakref; weakref.finalize(sys, print, 'bye')").stdout == "bye\n"


def test_a_script_starts_workers_as_plain_python_does(box):
    source = "import multiprocessing as m; print(m.get_start_method())"
    assert box.run_script(source).stdout == box.commands.run(["python", "-c", source]).stdout != ""
