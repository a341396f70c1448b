import contextlib
import json
import sqlite3
from datetime import UTC, date, datetime, timedelta

import pytest

from stockade import ApprovalDenied, Sandbox
from stockade.cli.audit import parse_day, parse_moment
from stockade.gate.approval import Decision
from stockade.gate.audit import store
from stockade.gate.audit.log import AuditLog

APPROVED = "code = 'print(6 * 7)'  # \x1b[2J\u202e\nexec(code)"


@pytest.fixture(scope="module")
def history():
    """Holds the first log that was made, for the other tests to copy."""
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        yield database


@pytest.fixture
def log(backend, audit_log, history):
    is_made = history.execute("PRAGMA user_version").fetchone()[0]
    if not is_made:
        answers = iter([Decision(True, "first-approver"), Decision(False, "second-approver", "too risky")])
        labels = {"sandbox_id": "nightly-report", "metadata": {"agent": "reporter"}}
        with Sandbox(backend=backend, approver=lambda _: next(answers), **labels) as box:
            box.run_code(APPROVED)
            with pytest.raises(ApprovalDenied):
                box.run_code("eval(input())")
        with Sandbox(backend=backend, sandbox_id="nightly-other") as box:
            box.commands.run("exit 3")
    with contextlib.closing(sqlite3.connect(audit_log.path)) as database:
        history.backup(database) if is_made else database.backup(history)
    return audit_log


def tamper(log: AuditLog, statement):
    with contextlib.closing(sqlite3.connect(log.path, isolation_level=None)) as database:
        database.execute(statement)


def test_what_did_this_agent_run_that_day_and_who_approved_it(call, log):
    day = datetime.fromisoformat(next(log.records()).time).astimezone().strftime("%A")
    _, first, second = call("audit", "list", "--since", day, "--metadata", "agent=reporter").stdout.splitlines()
    assert all(
        each in first for each in ("nightly-report", "\\x1b[2J\\u202e (+1)", "approved by first-approver (once)")
    )
    assert first.endswith("ok")
    assert all(each in second for each in ("eval(input())", "denied by second-approver", "did not run"))


@pytest.mark.parametrize(
    ("flags", "outcomes"),
    [
        ([], ["ok", None, "error"]),
        (["--limit", "2"], [None, "error"]),
        (["--by", "first-approver"], ["ok"]),
        (["--kind", "command"], ["error"]),
        (["--kind", "sandbox"], ["closed", "closed"]),
        (["--sandbox", "nightly-o"], ["error"]),
        (["--until", "2d"], []),
        (["--on", "2020-02-29"], []),
    ],
)
def test_filters(call, log, flags, outcomes):
    assert [row["outcome"] for row in json.loads(call("audit", "list", "--json", *flags).stdout)] == outcomes


def test_an_action_that_ends_after_the_period_keeps_its_decision_and_outcome(call, log):
    decided = next(log.records(kinds=["code"]))
    (row,) = json.loads(call("audit", "list", "--json", "--until", decided.time).stdout)
    assert (row["code"], row["decided_by"], row["outcome"]) == (APPROVED, "first-approver", "ok")


def test_show_gives_all_of_an_action_or_a_sandbox(call, log):
    shown = call("audit", "show", next(log.records(kinds=["code"])).id[:8]).stdout
    expected = ("> 2 | exec(code)", "\\x1b[2J\\u202e", "dynamic-code", "first-approver", "| 42", "reporter", "memory")
    assert [each for each in expected if each not in shown] == []
    shown = call("audit", "show", "nightly-r").stdout
    assert all(each in shown for each in ("max_lifetime", "second-approver", "Sandbox closed"))


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["show", "nightly"], "ambiguous"),
        (["show", "zzz"], "zzz"),
        (["list", "--sandbox", "nightly"], "ambiguous"),
        (["list", "--since", "99999999999999w"], "--since"),
        (["list", "--since", "today", "--until", "today"], "--on"),
        (["list", "--limit", "0"], "--limit"),
        (["export", "--kind", "cell"], "code"),
        (["verify", "--head", ""], "--head"),
        (["prune"], "--before"),
        (["prune", "--older-than", "30"], "30d"),
    ],
)
def test_bad_usage_is_named(call, log, words, said):
    done = call("audit", *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr


@pytest.mark.parametrize(
    ("kind", "code", "verb"), [("control", "kill the sandbox", "done"), ("desktop", "take control", "allowed")]
)
def test_an_operators_own_action_is_not_shown_as_an_approval(call, audit_log, kind, code, verb):
    body = json.dumps({"code": code, "decision": {"allow": True, "scope": "once"}})
    with (
        contextlib.closing(store.connect(audit_log.path, create=True, timeout=1)) as database,
        store.writing(database),
    ):
        store.append(database, store.Entry(kind, "abcd1234", "unique", "label", "an-operator", body))
    assert f"{verb} by an-operator" in call("audit", "list").stdout
    assert f"{verb} by an-operator" in call("audit", "show", "abcd").stdout


def test_export_prints_every_record(cli, log):
    assert list(map(json.loads, cli("audit", "export").stdout.splitlines())) == [r.to_dict() for r in log.records()]


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE records SET decided_by = 'someone-else' WHERE decided_by = 'first-approver'",
        "DELETE FROM records WHERE seq = 3",
        "UPDATE records SET seq = 1000 WHERE seq = 3",
        "DELETE FROM records",
    ],
)
def test_verify_sees_tampering(call, log, statement):
    tamper(log, statement)
    done = call("audit", "verify")
    assert (done.returncode, done.stdout) == (1, "")


def test_a_cut_tail_shows_against_a_saved_head(call, log):
    head = call("audit", "verify").stdout.strip()
    assert call("audit", "verify", "--head", head).returncode == 0
    tamper(log, "DELETE FROM records WHERE seq > 4")
    assert (call("audit", "verify").returncode, call("audit", "verify", "--head", head).returncode) == (0, 1)


def test_prune_leaves_a_checkpoint_that_verifies(call, log):
    assert "Removed 0 " in call("audit", "prune", "--older-than", "30d").stdout
    call("audit", "prune", "--before", next(log.records(kinds=["command"])).time)
    (row,) = json.loads(call("audit", "list", "--json", "--sandbox", "nightly").stdout)
    assert "exit 3" in call("audit", "show", row["id"]).stdout
    assert "through_hash" in call("audit", "show", next(log.records(kinds=["checkpoint"])).id).stdout
    assert call("audit", "verify").returncode == 0


@pytest.mark.parametrize(
    ("words", "status"), [(["list"], 0), (["export"], 0), (["prune", "--before", "now"], 0), (["verify"], 1)]
)
def test_a_missing_log_is_explained_and_does_not_verify(call, audit_log, words, status):
    done = call("audit", *words)
    assert (done.returncode, done.stdout) == (status, "")
    assert "no audit log" in done.stderr


def test_times_as_people_type_them():
    today = date.today()
    assert parse_day("--on", f"{today:%A}")[0].date() == today
    assert parse_day("--on", f"last {today:%a}")[0].date() == today - timedelta(days=7)
    assert parse_day("--on", "yesterday")[1] == parse_moment("--since", "today")
    assert parse_moment("--since", "2026-03-10 14:30") == datetime(2026, 3, 10, 14, 30).astimezone()
    assert parse_moment("--since", "2026-03-10T14:30+02:00") == datetime(2026, 3, 10, 12, 30, tzinfo=UTC)
    assert round((parse_moment("--since", "2 hours ago") - parse_moment("--since", "1d")) / timedelta(hours=1)) == 22


def test_a_rotated_file_is_read_and_verified_with_the_new_one(call, log):
    head = call("audit", "verify").stdout.strip()
    old = call("audit", "rotate").stdout.strip()
    assert "nightly-report" not in call("audit", "list").stdout
    assert "nightly-report" in call("audit", "list", "--file", old).stdout
    assert "first-approver" in call("audit", "show", "nightly-report", "--file", old).stdout
    assert "The chain is whole" in call("audit", "verify", "--head", head).stderr
    assert "The chain is whole" in call("audit", "verify", "--file", old).stderr
    assert "no such file" in call("audit", "verify", "--file", f"{old}.typo").stderr
