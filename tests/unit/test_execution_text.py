import base64
import dataclasses
import json
import pickle

import pytest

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
