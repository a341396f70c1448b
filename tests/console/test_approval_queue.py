"""The queue, with the official SDK as the agent."""

import asyncio
import json

import pytest
from e2b import Sandbox, SandboxException
from gate.web import GREETING, Site, asking_about
from support.console import PASSWORD, Operator
from support.host import TIMEOUT, eventually
from support.served import serving

from stockade.gate.approval import ApprovalRequest
from stockade.server.console.approvals import MOST_FOR_ONE_SANDBOX, ApprovalQueue

FLAGGED = "open('/tmp/ran', 'w').close()\nprint(eval('6 * 7'))"


def refusal_of(call):
    """The SDK raises some refusals, and gives others as the cell's error."""
    try:
        return call.result(TIMEOUT).error.value
    except SandboxException as error:
        return str(error)


def test_code_waits_for_an_operator_whose_name_is_recorded(served, ada, create, in_background):
    box = create("asks")
    running = in_background(box.run_code, FLAGGED)
    request = ada.next_request(box)
    assert (request["summary"], request["key"]) == ("print(eval('6 * 7'))", "environment")
    with served.client() as agent:
        assert agent.post(f"/console/api/approvals/{request['id']}", json={"allow": True}).status_code == 401
    assert not box.files.exists("/tmp/ran")
    assert ada.post(f"approvals/{request['id']}", json={"allow": True}).status_code == 200
    assert ada.post(f"approvals/{request['id']}", json={"allow": False}).status_code == 404
    assert running.result(TIMEOUT).logs.stdout == ["42\n"]
    (row,) = ada.trail_of(box, by_a_person=True)
    assert (row["id"], row["decided_by"], row["decision"]["scope"]) == (request["id"], "ada", "once")


def test_an_approval_for_a_sandbox_covers_no_other(ada, create, in_background):
    box, other = create("asks"), create("asks")
    running = in_background(box.run_code, FLAGGED)
    ada.post(f"approvals/{ada.next_request(box)['id']}", json={"allow": True, "scope": "sandbox"})
    assert running.result(TIMEOUT).logs.stdout == box.run_code(FLAGGED).logs.stdout == ["42\n"]
    running = in_background(other.run_code, FLAGGED)
    ada.post(f"approvals/{ada.next_request(other)['id']}", json={"allow": False, "reason": "not here"})
    assert "Denied by ada: not here" in refusal_of(running)
    assert not other.files.exists("/tmp/ran")


def test_an_unlisted_host_waits_for_an_operator_and_flagged_code_does_not(in_background, tmp_path, monkeypatch):
    with Site() as site:
        entries = asking_about(site, tmp_path, monkeypatch)[1::2]
        config = f"[templates.base]\nstrict_limits = false\nallowed_domains = {entries}"
        with serving(tmp_path, config, "--backend=native") as served:
            served.stockade("operators", "add", "ada", input=PASSWORD)
            with Operator(served.url, "ada") as ada:
                box, fetch = Sandbox.create("base", **served.sdk), f"curl -s site.test:{site.port}"
                running = in_background(box.commands.run, fetch)
                request = ada.next_request(box)
                assert (request["kind"], request["summary"]) == ("connection", f"connect to site.test:{site.port}")
                ada.post(f"approvals/{request['id']}", json={"allow": True, "scope": "sandbox"})
                assert running.result(TIMEOUT).stdout == box.commands.run(fetch).stdout == GREETING


def test_a_request_leaves_the_queue_when_nobody_waits_for_it(served, ada, create, in_background):
    impatient, killed, abandoned = create("impatient"), create("asks"), create("asks")
    assert "nobody answered" in refusal_of(in_background(impatient.run_code, "1"))
    in_background(killed.run_code, FLAGGED)
    ada.next_request(killed)
    killed.kill()
    with pytest.raises(SandboxException):
        abandoned.run_code(FLAGGED, timeout=1, request_timeout=1)
    assert eventually(lambda: not any(map(ada.waiting_in, (impatient, killed, abandoned))))
    assert not abandoned.files.exists("/tmp/ran")


async def test_one_sandbox_cannot_flood_the_queue():
    queue = ApprovalQueue()

    def ask(number, sandbox_id):
        request = ApprovalRequest(id=str(number), kind="code", code="", findings=[], sandbox_id=sandbox_id, metadata={})
        return asyncio.create_task(queue.ask(request))

    asked = [ask(-1, "quiet"), *(ask(number, "loud") for number in range(MOST_FOR_ONE_SANDBOX + 1))]
    assert not (await asked.pop()).allow
    assert len(queue.waiting()) == len(asked)
    for each in asked:
        each.cancel()
    await asyncio.wait(asked)
    assert queue.waiting() == []


def test_the_approvals_command(served, ada, create, in_background, monkeypatch):
    monkeypatch.setenv("STOCKADE_URL", served.url)
    monkeypatch.setenv("STOCKADE_OPERATOR", "ada")
    box = create("asks")
    running = in_background(box.run_code, f"{FLAGGED}  # \x1b[2J")
    name = ada.next_request(box)["id"][:8]
    assert name in served.stockade("approvals", input=PASSWORD).stdout
    shown = served.stockade("approvals", "show", name, input=PASSWORD).stdout
    assert "> 2 | print(eval('6 * 7'))  # \\x1b[2J" in shown
    refused = served.stockade("approvals", "approve", name, input=served.key)
    assert (refused.returncode, refused.stderr) == (125, "stockade: The name or the password is wrong.\n")
    assert served.stockade("approvals", "approve", name, input=PASSWORD).returncode == 0
    assert running.result(TIMEOUT).logs.stdout == ["42\n"]

    monkeypatch.setenv("STOCKADE_OPERATOR_PASSWORD", PASSWORD)
    running = in_background(box.run_code, FLAGGED)
    assert served.stockade("approvals", "deny", ada.next_request(box)["id"], "--reason", "twice").returncode == 0
    assert "Denied by ada: twice" in refusal_of(running)
    listed = served.stockade("audit", "list", "--by", "ada", "--sandbox", box.sandbox_id, "--json").stdout
    assert [row["decision"]["allow"] for row in json.loads(listed)] == [True, False]
