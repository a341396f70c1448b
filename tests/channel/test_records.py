"""What a sandbox's record holds, and what happens to it when the instance is replaced."""

import asyncio
import datetime
import json

import pytest
from scripted_guest import ENDING, ScriptedBackend
from support.host import eventually

from stockade import BackendUnavailable, Decision, Mount, Policy, StockadeError, runtime
from stockade.sandbox.record import Record

FLAGGED = "import shutil; shutil.rmtree('absent')"


def replace_instance(box):
    runtime.run_blocking(box._core.replace_instance())


def connects(guest, request):
    guest.converse(b"GET http://refused.invalid/ HTTP/1.1\r\nHost: refused.invalid\r\n\r\n")
    guest.end(request, ENDING)


def test_a_record_comes_back_whole_from_json_and_holds_no_value_of_env(scripted, tmp_path):
    box = scripted(
        {"cell": connects},
        policy=Policy.load("web_researcher").replace(mounts=[Mount(tmp_path, "/mnt/in")], modules=None),
        env={"TOKEN": "made-up-value"},
        metadata={"agent": "reporter"},
        approver=lambda request: Decision(True, "operator-1", "expected", "sandbox"),
    )
    box.run_code(FLAGGED)
    text = box._core.record.to_json()
    record = Record.from_json(text)
    assert record == box._core.record
    assert (record.sandbox_id, record.policy, record.expires_at) == (box.sandbox_id, box.policy, box.info().expires_at)
    assert record.policy.profile == "web_researcher"
    assert record.grants == {"delete": Decision(True, "operator-1", "expected", "sandbox")}
    assert record.spent.connections == 1
    assert "made-up-value" not in text


def test_metadata_that_json_lacks_becomes_its_text():
    record = Record(sandbox_id="a", policy=Policy(), backend="native", metadata={"on": datetime.date(2026, 1, 2)})
    assert Record.from_json(record.to_json()).metadata == {"on": "2026-01-02"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "format 2, not 1"),
        ({"spent": {"transfer": "much"}}, "transfer"),
        ({"policy": 5}, "cannot be used"),
    ],
)
def test_a_record_that_cannot_be_read_says_why(change, cause):
    stored = json.loads(Record(sandbox_id="a", policy=Policy(), backend="native").to_json())
    with pytest.raises(StockadeError, match=cause):
        Record.from_json(json.dumps(stored | change))


def test_a_stored_mount_does_not_follow_a_link_that_took_its_place(tmp_path):
    text = Record(sandbox_id="a", policy=Policy(mounts=[Mount(tmp_path / "in", "in")]), backend="native").to_json()
    (tmp_path / "in").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(StockadeError, match="has become a link"):
        Record.from_json(text)


def test_a_new_instance_gets_no_new_budget(scripted):
    box = scripted({"cell": connects}, max_connections=1)
    assert [denial.rule for denial in box.run_code("1").denials] == ["allowed_domains"]
    replace_instance(box)
    assert [denial.rule for denial in box.run_code("1").denials] == ["max_connections"]


def test_a_new_instance_gets_what_is_left_of_the_lifetime_and_ends_with_it(scripted):
    told = []
    box = scripted({"configure": lambda guest, request: told.append(request.fields["lifetime"]) or guest.end(request)})
    box.set_lifetime(600)
    replace_instance(box)
    box.set_lifetime(0.01)
    assert eventually(lambda: box.info().close_reason) == "lifetime"
    assert told[0] == 3600
    assert 0 < told[1] < 600


def test_the_old_instance_runs_on_if_no_other_starts(scripted, monkeypatch):
    async def refuse(backend, spec):
        raise BackendUnavailable("no room")

    box = scripted({})
    with monkeypatch.context() as patch, pytest.raises(BackendUnavailable):
        patch.setattr(ScriptedBackend, "start", refuse)
        replace_instance(box)
    assert box.run_code("still here").stdout == "still here"


def test_a_sandbox_that_closes_meanwhile_leaves_no_new_instance(scripted, monkeypatch):
    box, start, closing = scripted({}), ScriptedBackend.start, []

    async def start_too_late(backend, spec):
        closing.append(asyncio.create_task(box._core.close()))
        return await start(backend, spec)

    monkeypatch.setattr(ScriptedBackend, "start", start_too_late)
    with pytest.raises(StockadeError, match="it was closed"):
        replace_instance(box)
    assert eventually(lambda: [guest.destroyed.is_set() for guest in scripted.guests] == [True, True])
