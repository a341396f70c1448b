import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.effort import at_most_lines

from stockade.analysis import analyze, inspect
from stockade.errors import InvalidArgument


def rules(report):
    return [finding.rule for finding in report.findings if finding.is_flagged]


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("\n\n!ls\nos.remove(p)", 4),
        ("!ls \\\n a \\\n b\nos.remove(p)", 4),
        ("\n%%bash\nls\nrm x", 4),
        ("%%time\n\n%%bash\nrm x", 4),
        ("%%bash\npython <<E\nimport os\nos.remove(1)\nE", 4),
        ("os.system('ls\\nls\\nrm x')\n\n\n", 1),
        ("x = 1\n!echo {os.remove(p)}", 2),
        ("\n\nrm x", 3),
        ("\ufeffx = 1\r\nos.remove(p)\r\n", 2),
        ("    x = 1\n    os.remove(p)", 2),
        ("\n```python\nx = 1\nos.remove(p)\n```\n\n", 4),
        ("```bash\nls\nrm x\n```", 3),
        ("\n\n```sh\nls\nrm x\n```\n", 5),
    ],
)
def test_lines_match_the_text_given(code, line):
    assert [finding.line for finding in analyze(code) if finding.rule == "delete"] == [line]


def test_analyze_names_a_bad_argument():
    with pytest.raises(InvalidArgument, match="`code`"):
        analyze(b"x")
    with pytest.raises(InvalidArgument, match="`language`"):
        analyze("x", "perl")


def test_imports():
    code = "import a.b as c\nfrom d import e\nfrom f import *\nfrom . import g\n__import__('h')\n%load_ext i"
    assert inspect(code, "cell").imports == [(1, "a.b"), (2, "d.e"), (3, "f"), (5, "h"), (6, "i")]


@pytest.mark.parametrize(
    ("code", "commands"),
    [
        ("!ls -l", ["ls -l"]),
        ("!ls {x} $y", ["ls ${...} $y"]),
        ("%%bash\n$x", ["$x\n"]),
        ("os.system('a; b')", ["a; b"]),
        ("subprocess.run(['a', 'b'])", [["a", "b"]]),
        ("subprocess.run('a b', shell=True)", ["a b"]),
        ("subprocess.run(shlex.split('a \"b c\"'))", [["a", "b c"]]),
        ("subprocess.run([sys.executable, '-m', 'pytest'])", [["python", "-m", "pytest"]]),
        ("!{x} a\n!$x a\nos.system(c)\nsubprocess.run([c, 'a'])\nsubprocess.run(['python', '-m', m])", []),
        ("c = ['python']\nc.extend(more)\nsubprocess.run(c)", []),
        ("c = 'a'\nif x:\n    c = 'b'\nos.system(c)", []),
    ],
)
def test_commands(code, commands):
    assert [command for _, command in inspect(code, "cell").commands] == commands


@pytest.mark.parametrize(
    ("command", "language"),
    [("bash", "shell"), (["sh", "-s", "a"], "shell"), ("cd a && env python -u -", "script"), ("bash -c ls", None)],
)
def test_an_interpreter_that_reads_stdin_is_left_to_the_caller(command, language):
    report = inspect(command, "shell")
    assert (report.stdin_language, report.findings, report.commands) == (language, [], [(1, command)])


@pytest.mark.parametrize(
    ("earlier", "cell", "expected"),
    [
        ("from shutil import rmtree as r", "r(p)", ["delete"]),
        ("from os import *", "remove(p)", ["delete"]),
        ("%%time\nimport os as o", "%time o.remove(p)", ["delete"]),
        ("s = requests.Session()", "s.get(u)", ["network"]),
        ("def eval(x): pass", "eval(1)", []),
        ("run = 1", "run + 1", []),
        ("import os as o\no = []", "o.remove(1)", []),
        ("eval = 1\ndel eval", "eval(x)", ["dynamic-code"]),
    ],
)
def test_aliases_carry_over(earlier, cell, expected):
    aliases = inspect("x = 1", "cell", inspect(earlier, "cell").aliases).aliases
    assert rules(inspect(cell, "cell", aliases)) == expected


def test_a_report_is_bounded_and_keeps_the_worst():
    report = inspect("".join(f"import socket as s{n}\n" for n in range(1000)) + "os.remove(p)", "cell")
    assert (len(report.findings), report.findings[-1].rule) == (200, "delete")
    assert len(report.aliases) <= 256


def test_a_script_has_no_magics_and_may_declare_its_encoding():
    assert rules(inspect("!ls", "script")) == ["unreadable"]
    assert rules(inspect(b"# coding: latin-1\nos.remove('\xe9')", "script")) == ["delete"]
    assert rules(inspect(b"# coding: utf-7\n#+AAo-os.remove(p)", "script")) == ["delete"]
    assert rules(inspect(b"# coding: hex\nx", "script")) == rules(inspect(b"\xff", "script")) == ["unreadable"]


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("x" * 10_000_000, "over 256 KB"),
        ("(" * 5000, "nested"),
        ("-" * 50_000 + "1", "nested"),
        ("a" + ".b" * 50_000, "nested"),
        ("!ls\n" * 20_000, "too many `!`"),
        ("%%time\n" * 20_000, "nested"),
        ("a" * 100_000 + " ?", "very long word"),
        (("a" * 400 + " ") * 500 + "?", "very long word"),
        ("s = '" + "%s" * 50_000 + "'\n" + "s % 1\n" * 5000, "too often"),
        ("s = '" + "a " * 30_000 + "'\n" + "get_ipython().system(s)\n" * 1000, "too often"),
    ],
    ids=lambda text: ascii(text[:8]),
)
def test_too_much_is_refused_by_a_bound_on_the_work(code, why):
    inspect("!ls", "cell")
    with at_most_lines(3_000_000):
        report = inspect(code, "cell")
    assert rules(report) == ["unreadable"]
    assert why in report.findings[0].message


@pytest.mark.parametrize("before", ["", "!ls\n"])
def test_a_huge_f_string_is_kept_from_a_parser_that_is_quadratic_in_it(before):
    findings = inspect(before + 'f"' + "{x}" * 40_000 + '"', "cell").findings
    assert ["f-strings" in each.message for each in findings] == ([True] if sys.version_info < (3, 12) else [])


@pytest.mark.parametrize("line", ["!echo hello", "x = !ls", "if x:\n    %cd a", "!echo # it's :(", "!ls \\\n a", "x?"])
def test_each_escape_costs_the_same_however_many_there_are(line):
    inspect("!ls", "cell")
    for count in (40, 400):
        with at_most_lines(4000 * count):
            report = inspect(f"{line}\n" * count + "!rm x", "cell")
        assert [(each.line, each.rule) for each in report.findings] == [(count * len(line.split("\n")) + 1, "delete")]


@pytest.mark.parametrize(
    "code",
    [
        'x = """\n!rm x\n"""\n!ls',
        "x = (1\n% 2)\n!ls",
        "x = 1 \\\n% 2\n!ls",
        "# note \\\nx = [\n1]\n!ls",
        "!ls\nrows = [" + '{"a": "left"}, ' * 6000 + "]\nprint(f'{rows}')",
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_python_beside_an_escape_is_read_as_python(code):
    assert inspect(code, "cell").findings == []


def test_a_pipe_is_read_once_however_many_commands_it_feeds():
    with at_most_lines(2_000_000):
        report = inspect("echo " + "a " * 2000 + "- | (" + "sh; " * 2000 + ")", "shell")
    assert rules(report) == ["dynamic-code"]


def test_messages_are_short_and_escaped():
    (finding,) = inspect("./\x1b\u202e" + "a" * 1000, "shell").findings
    assert finding.message.isprintable()
    assert len(finding.message) < 150


def test_threads_see_no_warnings():
    with warnings.catch_warnings(record=True) as seen, ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("always")
        reports = list(pool.map(lambda _: inspect("'\\d'; 1if x else eval(y)\n!ls", "cell"), range(100)))
    assert not seen
    assert all(rules(report) == ["dynamic-code"] for report in reports)


def test_plain_python_does_not_load_ipython():
    code = "import sys, stockade.analysis as a; a.analyze('x = 1 % 2'); sys.exit('IPython' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


PIECES = [
    *"!%?(){}[]'\"\\\n ;=,$|`\0", "%%", "bash", "time ", "os", ".system(", "subprocess.run(", "getattr(", "python -c ",
    "get_ipython().run_cell_magic(", "import ", "x", "rm ", "script ", "Path(", "*", "lambda:", "[]", "''",
]  # fmt: skip


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.one_of(st.text(), st.binary(), st.lists(st.text()), st.lists(st.sampled_from(PIECES)).map("".join)))
def test_never_raises(code):
    for language in ("cell", "script", "shell"):
        for finding in inspect(code, language).findings:
            assert finding.line >= 1
            assert "analysis failed" not in finding.message
