import contextlib
import json
import os
import shutil
import sqlite3
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest
from channel.scripted_guest import ENDING
from support.host import made_up_secret, run_client, running_client

from gate.logs import run_sql
from stockade import ApprovalDenied, AuditError, AuditLog, Decision, PolicyViolation
from stockade.gate.audit import store, writer

FLAGGED = "import shutil; shutil.rmtree('canary')"
ECHO_BOX = f"""
sys.path.append({str(Path(__file__).parents[1])!r})
from channel.scripted_guest import ScriptedBackend
def echo_box(**keys):
    return Sandbox(backend=ScriptedBackend(), **keys)
"""
FROZEN_HEAD = "3ece857db315002ed44a409b19063223e864bb07508fe5343d0a708f1ec6d617"


def codes(log, **filters):
    return [record.body["code"] for record in log.records(kinds=["code"], **filters)]


def on_disk(log):
    """Read by another process, since closing the file in this one would drop SQLite's locks."""
    code = "import glob; print(b''.join(open(path, 'rb').read() for path in glob.glob(sys.argv[1] + '*')))"
    return run_client(code, log.path)


@pytest.fixture
def filled(log, make_echo_box):
    """Twelve records: a sandbox, five cells with their outcomes, and its end."""
    with make_echo_box() as box:
        for number in range(5):
            box.run_code(f"cell_{number}")
    return log


def test_a_sandboxs_whole_life_is_recorded(log, make_echo_box):
    began = datetime.now(UTC)
    with make_echo_box(policy="code_assistant", timeout=7, metadata={"agent": "ada"}, sandbox_id="job-1") as box:
        run = box.run_code(FLAGGED)
        box.commands.run("pytest -q")
        box.files.write("project/a", "12345")
    records = list(log.records())
    kinds = ["sandbox", "code", "outcome", "command", "outcome", "file", "outcome", "closed"]
    assert [(each.kind, each.sandbox_id) for each in records] == [(kind, "job-1") for kind in kinds]
    start, cell, outcome, command, _, transfer, transferred, closed = (each.body for each in records)
    assert (start["metadata"], start["policy"]) == ({"agent": "ada"}, box.policy.to_dict())
    assert (start["policy"]["timeout"], start["policy"]["paths"]) == (7, ["project"])
    assert (records[1].id, records[2].id, records[1].decided_by) == (run.id, run.id, "policy")
    assert (cell["code"], cell["decision"]["allow"]) == (FLAGGED, True)
    assert cell["findings"] == run.to_dict()["findings"] != []
    assert (outcome["outcome"], outcome["stdout"], command["code"]) == ("ok", FLAGGED, "pytest -q")
    assert (transfer["paths"], transferred["size"], closed["reason"]) == (["project/a"], 5, "closed")
    assert all(began <= datetime.fromisoformat(each.time) <= datetime.now(UTC) for each in records)
    assert json.dumps([each.to_dict() for each in records], allow_nan=False)


def test_what_was_refused_is_recorded_with_who_refused(log, make_echo_box):
    box = make_echo_box(commands=[], approver=lambda request: Decision(False, by="grace", reason="not today"))
    with pytest.raises(PolicyViolation):
        box.commands.run("ls")
    with pytest.raises(ApprovalDenied):
        box.run_code(FLAGGED)
    command, cell = log.records(kinds=["command", "code"])
    assert (command.decided_by, command.body["decision"]["rule"]) == ("policy", "commands")
    assert (cell.decided_by, cell.body["decision"]["reason"], cell.body["code"]) == ("grace", "not today", FLAGGED)
    assert command.body["decision"]["allow"] is cell.body["decision"]["allow"] is False


def test_a_lifetime_that_cannot_be_had_is_recorded_as_refused(log, make_echo_box):
    with pytest.raises(PolicyViolation):
        make_echo_box(max_lifetime=100).set_lifetime(1000)
    assert [each.body["decision"]["allow"] for each in log.records(kinds=["control"])] == [False]


def test_the_record_is_committed_before_the_guest_hears_of_it(log, make_echo_box):
    seen = []

    def look(guest, request):
        seen.extend(codes(log))
        guest.end(request, ENDING)

    make_echo_box({"cell": look}).run_code("first")
    assert seen == ["first"]


def test_code_is_kept_whole_and_output_is_bounded(log, make_echo_box):
    code = "start = 1\n# " + "語" * 200_000 + "\nend = 1"
    assert make_echo_box().run_code(code).stdout == code
    (outcome,) = log.records(kinds=["outcome"])
    assert codes(log) == [code]
    assert len(outcome.body["stdout"]) < 20_000
    assert outcome.body["stdout"].startswith("start") and outcome.body["stdout"].endswith("end = 1")


def test_odd_text_does_not_break_the_chain(log, make_echo_box):
    box = make_echo_box(metadata={"note": "'); DROP TABLE records; --\n\x00"}, sandbox_id="語 '%")
    box.run_code("'\x1b[2J\u2028'")
    box.run_script(b"# \xff\xfe\x00")
    box.files.write("caf\udce9", "")
    assert len(codes(log, sandbox="語 '%")) == 2
    assert log.verify().records == 7


def test_the_values_of_env_are_masked(log, make_echo_box):
    lasting, passing = made_up_secret(), made_up_secret()
    box = make_echo_box(env={"TOKEN": lasting}, metadata={"note": [lasting], lasting: 1}, approver=lambda _: True)
    assert lasting in box.run_code(f"token = {lasting!r}; {FLAGGED}").stdout
    box.commands.run(["echo", passing], env={"ONCE": passing})
    box.run_script("1", args=[lasting])
    box.files.write(passing, "")
    box.run_code(f"# {'x' * 3980}{lasting}{'x' * 9000}")
    box.close()
    stored = on_disk(log)
    assert "TOKEN" in stored and "token = " in stored
    assert lasting[:16] not in stored and passing[:16] not in stored


@pytest.mark.parametrize(
    "secret", ["made'up-secret", 'made"up\\secret', "made-up\nsecret", "made-up-sécret", "(made+up"]
)
def test_a_value_that_needs_quoting_is_masked_too(log, make_echo_box, secret):
    box = make_echo_box(env={"TOKEN": secret})
    box.commands.run(["echo", secret])
    box.run_code(f"# {secret}")
    assert "made" not in json.dumps([each.body for each in log.records()])


def test_masking_cannot_change_what_a_record_says(log, make_echo_box):
    box = make_echo_box(env={"A": "policy", "B": "code", "C": "closed", "D": "1"})
    box.run_code("x = 1")
    (cell,) = log.records(kinds=["code"])
    assert (cell.decided_by, cell.body["code"]) == ("policy", "x = 1")


def test_the_log_is_private_whatever_the_umask(log, make_echo_box):
    umask = os.umask(0)
    try:
        make_echo_box().run_code("1")
    finally:
        os.umask(umask)
    folder = Path(log.path).parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.glob("audit.db*")} == {0o600}


@pytest.mark.parametrize("obstacle", ["file for a folder", "folder", "not a database", "link"])
def test_a_log_that_cannot_be_made_stops_the_sandbox_and_is_named(log, make_echo_box, tmp_path, obstacle):
    path, other = Path(log.path), tmp_path / "other"
    other.write_text("")
    if obstacle == "file for a folder":
        path.parent.write_text("")
    else:
        path.parent.mkdir()
        spoil = {"folder": path.mkdir, "link": lambda: path.symlink_to(other)}
        spoil.get(obstacle, lambda: path.write_text("words " * 100))()
    with pytest.raises(AuditError) as caught:
        make_echo_box()
    assert log.path in str(caught.value)
    assert other.read_text() == ""


def test_a_locked_log_is_waited_for_but_not_for_ever(log, make_echo_box, monkeypatch):
    box = make_echo_box()
    with contextlib.closing(sqlite3.connect(log.path, isolation_level=None, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        with monkeypatch.context() as patch, pytest.raises(AuditError, match="locked"):
            patch.setattr(writer, "_TIMEOUT", 0.05)
            box.run_code("never")
        threading.Timer(0.1, other.rollback).start()
        box.run_code("waited")
    assert codes(log) == ["waited"]


def test_a_log_that_was_deleted_starts_again(log, make_echo_box):
    box = make_echo_box()
    shutil.rmtree(Path(log.path).parent)
    box.run_code("after")
    assert (codes(log), log.verify().ok) == (["after"], True)


def test_a_missing_log_is_an_error_and_not_an_empty_one(log):
    with pytest.raises(AuditError, match="no audit log"):
        log.verify()


def test_a_newer_format_is_neither_read_nor_written(filled, make_echo_box):
    writer.close_all()
    run_sql(filled.path, "PRAGMA user_version = 999")
    for call in (filled.verify, make_echo_box):
        with pytest.raises(AuditError, match="Upgrade"):
            call()


def test_a_log_of_the_first_format_still_opens_verifies_and_grows(log, make_echo_box):
    Path(log.path).parent.mkdir()
    run_sql(log.path, Path(__file__).with_name("audit_v1.sql").read_text(encoding="utf-8"))
    assert (log.verify().problem, log.verify().head) == (None, FROZEN_HEAD)
    assert codes(log, by="grace", metadata={"agent": "ada"}) == ["import os; os.remove('café.txt')"]
    make_echo_box().run_code("new")
    assert log.verify(FROZEN_HEAD).ok
    assert codes(log)[-1] == "new"


def test_many_processes_write_one_chain(log):
    code = f"""{ECHO_BOX}
print(flush=True), sys.stdin.readline()
with echo_box() as box:
    for number in range(50):
        box.run_code(f"'{{sys.argv[1]}} {{number}}'")
"""
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(running_client(code, name)) for name in "abcd"]
        for client in clients:
            client.stdout.readline()
        for client in clients:
            client.stdin.close()
        assert [client.wait() for client in clients] == [0] * 4
    assert sorted(codes(log)) == sorted(f"'{name} {number}'" for name in "abcd" for number in range(50))
    assert log.verify().records == 4 * 102


def test_a_caller_that_forks_keeps_one_chain(log):
    run_client(f"""{ECHO_BOX}
import warnings; warnings.simplefilter("ignore")
box = echo_box()
box.run_code("before")
child = os.fork()
with echo_box() as own:
    for _ in range(30):
        own.run_code("parent" if child else "child")
if not child:
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
box.run_code("after")
""")
    assert sorted(codes(log)) == ["after", "before", *["child"] * 30, *["parent"] * 30]
    assert log.verify().ok


def test_sigkill_loses_nothing_that_was_acknowledged(log, make_echo_box):
    code = f"{ECHO_BOX}\nbox = echo_box()\nfor _ in range(5000):\n    print(box.run_code('1').id, flush=True)"
    with running_client(code) as client:
        acknowledged = [client.stdout.readline().strip() for _ in range(100)]
        client.kill()
        acknowledged += client.stdout.read().split()
    for kind in ("code", "outcome"):
        assert set(acknowledged) <= {each.id for each in log.records(kinds=[kind])}
    make_echo_box().run_code("next")
    assert log.verify().ok


def test_what_did_this_agent_run_last_tuesday_and_who_approved_it(log, make_echo_box, monkeypatch):
    class Calendar(datetime):
        @classmethod
        def now(cls, zone):
            return today

    monkeypatch.setattr(store, "datetime", Calendar)
    for day, agent, person in [(1, "ada", "grace"), (2, "ada", "linus"), (2, "bob", "grace"), (3, "ada", "grace")]:
        today = datetime(2024, 1, day, 23, 30, tzinfo=UTC)
        yes = Decision(True, by=person)
        with make_echo_box(metadata={"agent": agent}, sandbox_id=f"{agent}{day}", approver=lambda _, y=yes: y) as box:
            box.run_code(f"{FLAGGED} # {agent}{day}")

    def found(**filters):
        return [(each.body["code"][-4:], each.decided_by) for each in log.records(kinds=["code"], **filters)]

    tuesday = {"since": datetime(2024, 1, 2, tzinfo=UTC), "until": datetime(2024, 1, 3, tzinfo=UTC)}
    assert found(metadata={"agent": "ada"}, **tuesday) == [("ada2", "linus")]
    assert found(by="grace", **tuesday) == found(sandbox="bob2") == [("bob2", "grace")]
    assert [name for name, _ in found(by="grace", newest_first=True)] == ["ada3", "bob2", "ada1"]
    further_east = {key: value.replace(tzinfo=timezone(timedelta(hours=2))) for key, value in tuesday.items()}
    assert found(**further_east) == [("ada1", "grace")]
    assert found(by="nobody") == found(sandbox="%") == found(id="%") == []
    assert [each.kind for each in log.records(by="linus")] == ["question", "code", "outcome"]


def test_a_whole_log_verifies_and_gives_its_head(filled):
    verification, last = filled.verify(), list(filled.records())[-1]
    assert (verification.ok, verification.records, verification.head) == (True, 12, last.hash)


COLUMNS = ("time", "kind", "id", "sandbox", "sandbox_id", "decided_by", "body", "hash")
TAMPERING = {
    **{f"edit {each}": (f"UPDATE records SET {each} = {each} || ' ' WHERE seq = 4", 4) for each in COLUMNS},
    "edit the last": ("UPDATE records SET body = '{}' WHERE seq = 12", 12),
    "bytes for text": ("UPDATE records SET body = x'ff' WHERE seq = 4", 4),
    "move text between columns": ("UPDATE records SET kind = 'cod', id = 'e' || id WHERE seq = 4", 4),
    "remove": ("DELETE FROM records WHERE seq = 4", 4),
    "remove the first": ("DELETE FROM records WHERE seq = 1", 1),
    "remove and renumber": ("DELETE FROM records WHERE seq = 4; UPDATE records SET seq = seq - 1 WHERE seq > 4", 4),
    "reorder": (
        "UPDATE records SET seq = -seq WHERE seq IN (4, 6); UPDATE records SET seq = 10 + seq WHERE seq < 0",
        4,
    ),
    "repeat": (f"INSERT INTO records SELECT 13, {', '.join(COLUMNS)} FROM records WHERE seq = 4", 13),
}


@pytest.mark.parametrize("tampering", TAMPERING)
def test_verify_finds_and_names_the_first_bad_record(filled, tampering):
    script, seq = TAMPERING[tampering]
    run_sql(filled.path, script)
    verification = filled.verify()
    assert not verification
    assert f"Record {seq} " in verification.problem


def test_a_log_emptied_of_all_its_records_does_not_verify(filled):
    run_sql(filled.path, "DELETE FROM records")
    assert "no records" in filled.verify().problem


@pytest.mark.parametrize(("kept", "rewritten"), [(0, True), (8, False), (8, True)])
def test_a_cut_or_rewritten_tail_shows_only_against_a_saved_head(filled, make_echo_box, kept, rewritten):
    saved = filled.verify().head
    run_sql(filled.path, f"DELETE FROM records WHERE seq > {kept}")
    for _ in range(6 * rewritten):
        make_echo_box().run_code("innocent")
    assert filled.verify().ok
    assert "saved head" in filled.verify(saved).problem


def test_a_saved_head_stays_good_as_the_log_grows(filled, make_echo_box):
    saved = filled.verify().head
    make_echo_box().run_code("later")
    assert filled.verify(f" {saved.upper()}\n").ok
    assert filled.verify().head != saved


def test_an_empty_saved_head_does_not_pass_for_a_match(filled):
    assert not filled.verify("")


def time_of(log, seq):
    return next(datetime.fromisoformat(each.time) for each in log.records() if each.seq == seq)


def test_prune_leaves_a_checkpoint_that_verifies(filled, make_echo_box):
    saved = filled.verify().head
    assert filled.prune(time_of(filled, 6)) == 5
    assert codes(filled) == ["cell_2", "cell_3", "cell_4"]
    assert len(list(filled.records(kinds=["checkpoint"]))) == 1
    make_echo_box().run_code("later")
    assert filled.prune(time_of(filled, 10)) == 4
    assert (codes(filled), filled.verify(saved).problem) == (["cell_4", "later"], None)


def test_pruning_nothing_or_everything(filled, make_echo_box):
    saved = filled.verify().head
    assert (filled.prune(datetime(2000, 1, 1, tzinfo=UTC)), filled.verify().head) == (0, saved)
    assert filled.prune(datetime.now(UTC)) == 12
    make_echo_box().run_code("later")
    assert (codes(filled), filled.verify(saved).problem) == (["later"], None)


def test_pruned_code_is_gone_from_the_disk(filled):
    assert "cell_0" in on_disk(filled)
    filled.prune(datetime.now(UTC))
    assert "cell_0" not in on_disk(filled)


@pytest.mark.parametrize(
    "script",
    [
        "DELETE FROM records WHERE seq = 6",
        "DELETE FROM records WHERE kind = 'checkpoint'",
        "UPDATE records SET body = 'null' WHERE kind = 'checkpoint'",
        "UPDATE records SET body = json_set(body, '$.through', 6, '$.through_hash', "
        "(SELECT hash FROM records WHERE seq = 6)) WHERE kind = 'checkpoint'; DELETE FROM records WHERE seq = 6",
    ],
    ids=["oldest removed", "checkpoint removed", "checkpoint spoilt", "checkpoint moved on"],
)
def test_a_checkpoint_hides_no_tampering(filled, script):
    filled.prune(time_of(filled, 6))
    run_sql(filled.path, script)
    assert not filled.verify()


def test_prune_does_not_bury_the_evidence(filled):
    run_sql(filled.path, TAMPERING["remove"][0])
    with pytest.raises(AuditError, match="Record 4"):
        filled.prune(datetime.now(UTC))
    assert not filled.verify()


def test_pruning_and_verifying_go_on_beside_a_sandbox(filled, make_echo_box):
    box = make_echo_box()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: [box.run_code("1") for _ in range(200)])
        while not running.done():
            AuditLog(filled.path).prune(datetime.now(UTC))
    assert (len(running.result()), filled.verify().problem) == (200, None)


def test_a_value_is_masked_where_repr_has_escaped_its_apostrophe(make_box):
    box = make_box(env={"TOKEN": "it's-made-up"})
    run = box.run_code("import os; 'say \"' + os.environ['TOKEN']")
    assert "made-up" in run.text
    assert "made-up" not in str(list(AuditLog().records(sandbox=box.sandbox_id)))
