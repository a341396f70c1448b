"""The search of the audit log, on a log that is written by hand."""

import contextlib
import json
from datetime import UTC, datetime

import pytest

from stockade import AuditError, AuditLog
from stockade.gate.audit import store
from stockade.server.console import biography, history
from stockade.server.console.history import History, Search

ALLOWED = {"decision": {"allow": True}, "metadata": {}}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    with contextlib.closing(store.connect(store.default_path(), create=True, timeout=1)) as database:

        def write(kind, name, body, by=""):
            with store.writing(database):
                store.append(database, store.Entry(kind, name, "unique", "label", by, json.dumps(body)))

        yield write


def found(**wanted):
    return [row["id"] for row in History().search(Search(**wanted)).rows]


def test_text_is_found_in_code_output_and_names_but_not_in_our_own_json(write):
    write("code", "a1", {"code": 'print("語 100%")', **ALLOWED}, "policy")
    write("outcome", "a1", {"outcome": "ok", "stdout": "Needle", "figures": [{"data": "haystack"}], "denials": []})
    write("question", "a2", {"code": "rm x", "action": "command"})
    write("command", "a2", {"code": "rm x", "decision": {"allow": False}}, "Grace")
    write("code", "a3", {"code": "fetch()", **ALLOWED}, "policy")
    write("outcome", "a3", {"outcome": "error", "denials": [{"rule": "allowed_domains"}]})
    assert found() == ["a3", "a2", "a1"]
    assert found(text='("語') == found(text="needle") == found(text="%") == ["a1"]
    assert found(text="grace") == found(by_a_person=True) == found(kind="command") == ["a2"]
    assert found(text="stdout") == found(text="haystack") == found(text="needle", kind="command") == []
    assert found(refused=True) == ["a3", "a2"]


def test_filters_that_match_different_records_of_one_action_find_it(write):
    write("code", "a1", {"code": "fetch()", **ALLOWED}, "grace")
    write("outcome", "a1", {"outcome": "ok", "stdout": "needle", "denials": [{"rule": "allowed_domains"}]})
    write("code", "a2", {"code": "fetch(needle)", **ALLOWED}, "policy")
    assert found(text="needle", by_a_person=True) == found(text="fetch", refused=True) == ["a1"]


def test_what_the_server_does_by_itself_is_not_decided_by_a_person(write):
    write("control", "a1", {"code": "kill the sandbox: its key was revoked", **ALLOWED}, "server")
    write("control", "a2", {"code": "kill the sandbox", **ALLOWED}, "grace")
    assert (found(), found(by_a_person=True)) == (["a2", "a1"], ["a2"])


def test_without_its_start_nothing_is_guessed_about_a_sandbox(write):
    write("question", "a1", {"code": "rm x", "action": "command", "metadata": {}})
    row = History().action("a1")
    assert (row["verdict"]["text"], row["result"], row["may_change"]) == ("No answer recorded", None, True)
    write("closed", "unique", {"reason": "lifetime"})
    assert biography.summary(History(), "label")["state"]["text"] == "Its time ran out"


def test_pages_miss_nothing_and_an_early_action_keeps_its_late_outcome(write, monkeypatch):
    monkeypatch.setattr(history, "_STRIDE", 7)
    for number in range(120):
        write("code", f"a{number}", {"code": "1", **ALLOWED}, "policy")
    write("outcome", "a0", {"outcome": "timeout"})
    pages = [History().search(Search())]
    while pages[-1].before:
        pages.append(History().search(Search(before=pages[-1].before)))
    assert [len(page.rows) for page in pages] == [50, 50, 20]
    assert [row["id"] for page in pages for row in page.rows] == [f"a{number}" for number in reversed(range(120))]
    assert pages[-1].rows[-1]["outcome"] == "timeout"


def test_a_repeated_read_sees_what_was_written_and_pruned_since(write, monkeypatch):
    monkeypatch.setattr(history, "_STRIDE", 1)
    for number in range(9):
        write("code", f"a{number}", {"code": "1", **ALLOWED}, "policy")
    earlier = History()
    assert (earlier.action("a0")["outcome"], earlier.last(kinds=["code"]).id) == (None, "a8")
    write("outcome", "a0", {"outcome": "timeout"})
    write("code", "a9", {"code": "1", **ALLOWED}, "policy")
    assert (History().action("a0")["outcome"], History().last(kinds=["code"]).id) == ("timeout", "a9")
    assert earlier.last(kinds=["code"]).id == "a8"
    AuditLog().prune(datetime.now(UTC))
    assert History().last(kinds=["code"]) is None


def test_a_search_that_runs_out_of_time_says_where_to_go_on(write, monkeypatch):
    monkeypatch.setattr(history, "_STRIDE", 10)
    monkeypatch.setattr(history, "_SEARCH_SECONDS", -1)
    for number in range(15):
        write("code", f"a{number}", {"code": "rare" if number == 4 else "usual", **ALLOWED}, "policy")
    first = History().search(Search(text="rare"))
    assert (first.rows, first.before) == ([], 6)
    assert found(text="rare", before=first.before) == ["a4"]


def test_a_read_is_cut_off_at_its_time_limit(write):
    write("code", "a1", {"code": "x", "args": ["x"] * 20_000, "needle": 1})
    assert list(AuditLog(timeout=60).records(text="needle")) == []
    with pytest.raises(AuditError, match="took over"):
        list(AuditLog(timeout=0).records(text="needle"))


def test_before_the_first_sandbox_there_is_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    assert (found(), biography.summary(History(), "label"), History().record(1)) == ([], None, None)
