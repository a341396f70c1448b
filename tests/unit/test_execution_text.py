import base64
import dataclasses
import json
import pickle

import pytest
from support.effort import at_most_lines

from stockade import ChangedFile, Execution, ExecutionError, Outcome, Result

PNG = b"\x89PNG\r\n\x1a\n\xff"
FIGURE = Result({"text/plain": b"<Figure>", "image/png": PNG})
ERROR = ExecutionError("KeyError", "'a'", "Traceback (most recent call last):\nKeyError: 'a'\n")


def execution(**fields):
    usual = {
        "id": "1",
        "outcome": Outcome.OK,
        "exit_code": None,
        "stdout": "",
        "stderr": "",
        "results": [],
        "error": None,
        "state_kept": True,
        "truncated": False,
        "duration": 0.1,
        "cpu_time": 0.1,
        "peak_memory": 1,
        "changed_files": [],
        "changed_files_truncated": False,
    }
    return Execution(**usual | fields)


def value(text, is_last_expression=True):
    return Result({"text/plain": text.encode()}, is_last_expression)


@pytest.mark.parametrize(
    ("stdout", "results", "text"),
    [
        ("", [], ""),
        ("a\n", [], "a\n"),
        ("", [value("2")], "2"),
        ("a\n", [FIGURE, value("2")], "a\n2"),
        ("a", [value("2")], "a\n2"),
        ("a\n", [value("displayed", False)], "a\n"),
        ("a", [Result({"image/png": PNG}, True)], "a"),
    ],
)
def test_text_is_stdout_and_then_the_value(stdout, results, text):
    assert execution(stdout=stdout, stderr="warning", results=results).text == text


def test_outcomes_equal_their_names():
    assert list(Outcome)[:5] == ["ok", "error", "timeout", "memory", "crashed"]


def test_a_form_that_a_result_lacks_is_none():
    assert (FIGURE.png, FIGURE.text, FIGURE.html, FIGURE.json, FIGURE.jpeg) == (PNG, "<Figure>", None, None, None)


def test_str_of_a_quiet_execution_says_so():
    assert str(execution()) == "[no output]"


def test_str_tells_all_that_happened():
    told = str(
        execution(
            stdout="printed\n",
            stderr="warned\n",
            results=[FIGURE, value("displayed", False)],
            outcome=Outcome.ERROR,
            error=ERROR,
            state_kept=False,
            changed_files=[ChangedFile("out.csv", "created")],
        )
    )
    for part in ("printed", "warned", "[image]", "displayed", "[error]", "KeyError", "restarted", "created out.csv"):
        assert told.count(part) == 1, part


def test_str_does_not_repeat_a_traceback_that_is_in_stderr():
    assert str(execution(outcome=Outcome.ERROR, error=ERROR, stderr=ERROR.traceback)).count("KeyError") == 1


def test_str_stays_short_and_keeps_both_ends():
    long = "first" + "x" * 1_000_000 + "last"
    told = str(
        execution(
            stdout=long,
            stderr=long,
            results=[value(long, False)] * 3,
            error=ExecutionError("E", long),
            changed_files=[ChangedFile("y" * 4000, "created")] * 1000,
        )
    )
    assert len(told) < 12_000
    assert told.count("first") == told.count("last") == 4


def test_to_dict_is_plain_json_with_every_field():
    full = execution(results=[FIGURE, value("2")], error=ERROR, changed_files=[ChangedFile("a", "deleted")])
    plain = full.to_dict()
    assert json.loads(json.dumps(plain)) == plain
    assert set(plain) == {field.name for field in dataclasses.fields(full)} | {"text"}
    assert type(plain["outcome"]) is str
    assert base64.b64decode(plain["results"][0]["png"]) == PNG
    assert (plain["error"]["name"], plain["changed_files"][0]["kind"], plain["text"]) == ("KeyError", "deleted", "2")


@pytest.mark.parametrize(
    "content", [b"{", b"\xff", b"[" * 100_000, b"NaN", b"1e999"], ids=lambda value: ascii(value[:5])
)
def test_json_that_cannot_be_passed_on_is_none(content):
    assert Result({"application/json": content}).to_dict()["json"] is None


def test_an_execution_pickles():
    full = execution(results=[FIGURE], error=ERROR)
    assert pickle.loads(pickle.dumps(full)) == full


def test_the_repr_of_a_result_leaves_out_its_bulk():
    assert len(repr(Result({"text/plain": b"x" * 10_000, "image/png": PNG * 10_000}))) < 300


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("10%\r50%\r100%\ndone", "100%\ndone"),
        ("a long line\rshort", "shortg line"),
        ("a long line\r\x1b[Kshort", "short"),
        ("a long line\x1b[2K\x1b[1Gshort", "short"),
        ("spin |\b/\b-", "spin -"),
        ("a 1\nb 1\n\x1b[2Aa 2\nb 2\n", "a 2\nb 2"),
        ("a\nb\nc\x1b[2F\x1b[Jd", "d"),
        ("\x1b[1;31mred\x1b[0m \x1b]8;;file:///a\x1b\\link\x1b]8;;\a\x1b[?25h", "red link"),
        ("kept\n\x1b[H\x1b[2Jafter", "kept\nafter"),
        ("a,b\r\n1,2", "a,b\r\n1,2"),
        ("a\x1b[999999B\x1b[999999Cb\x1b[999999A\x1b[999999Dc", "cb"),
    ],
)
def test_str_has_what_a_terminal_would_end_up_showing(written, shown):
    run = execution(stdout=written, stderr=written)
    assert str(run) == f"{shown}\n[stderr]\n{shown}"
    assert run.text == run.to_dict()["stderr"] == written


@pytest.mark.parametrize("step", ["\rx", "x\b", "\x1b[A\n", "\x1b[1Kx", "\x1b[", "\x1b]x", "\n\x1b[J"], ids=ascii)
def test_redrawing_takes_a_few_steps_for_each_character(step):
    text = "x" * 5000 + "\r" + step * 5000
    with at_most_lines(20 * len(text)):
        assert str(execution(stdout=text))


def test_str_leaves_noise_out_of_the_changed_files():
    noise = [f".git/hooks/{number}.sample" for number in range(30)]
    noise += [".git/objects/ab/cd", "sub/.git/index", "a/__pycache__/b.pyc", ".pytest_cache/v/x", ".cache"]
    kept = [".git/config", ".git/hooks/pre-commit", ".gitignore", "my.cache", "web/node_modules/a/node_modules/b"]
    run = execution(changed_files=[ChangedFile(path, "created") for path in (*noise, *kept, "web/node_modules/c")])
    assert str(run) == (
        "[files: created .git/config, created .git/hooks/pre-commit, created .gitignore, created my.cache, "
        "created files in web/node_modules/]"
    )
    assert len(run.to_dict()["changed_files"]) == 41


def test_str_names_a_result_that_has_no_text():
    assert str(execution(results=[Result({"text/html": b"<p>"})])) == "[text/html]"
