import asyncio
import base64
import json
import signal
import subprocess

import pytest
from gate.web import GREETING, Site, asking_about
from mcp import types
from mcp.shared.exceptions import MCPError
from support.agents import PLOT, TOOL_NAMES
from support.host import pids_running, unique_sleep
from support.mcp_hosts import COMMAND, FLAGGED, Person, over_stdio, records_of, said, until

YES = {"approve": True}


async def test_a_host_from_start_to_end(tmp_path):
    (tmp_path / "in.txt").write_text("given")
    sleep = unique_sleep()
    async with over_stdio("--timeout", 77, "--review", "ask", "--upload", tmp_path / "in.txt") as client:
        assert client.protocol_version == "2026-07-28"
        tools = (await client.list_tools()).tools
        assert [tool.name for tool in tools] == [*TOOL_NAMES, "share_file"]
        assert "77 s" in tools[0].description and "no network" in tools[0].description
        only_reading = [tool.name for tool in tools if tool.annotations.read_only_hint]
        assert only_reading == ["read_file", "list_files", "search_files", "read_job", "share_file"]

        await said(client, "write_file", path="out.txt", content="written")
        assert await said(client, "run_command", command="cat in.txt out.txt") == "givenwritten"
        assert await said(client, "list_files") == "in.txt (5 B)\nout.txt (7 B)"
        assert await said(client, "read_file", path="in.txt") == "given"
        await said(client, "run_code", code="x = 6")
        assert await said(client, "run_code", code="x * 7") == "42"

        _, image = (await client.call_tool("run_code", {"code": PLOT})).content
        assert image.mime_type == "image/png" and base64.b64decode(image.data).startswith(b"\x89PNG")

        assert "lacks elicitation" in await said(client, "run_code", code=FLAGGED)
        assert "No such file" in await said(client, "read_file", path="proof")
        result = await client.call_tool("run_code", {"code": "1", "timeout": 999})
        assert result.is_error and "unknown field" in result.content[0].text
        with pytest.raises(MCPError, match="Choose from"):
            await client.call_tool("set_policy", {})

        stuck = asyncio.create_task(said(client, "run_command", command=" ".join(sleep)))
        await until(lambda: pids_running(sleep))
        await said(client, "restart")
        assert "NameError" in await said(client, "run_code", code="x")
        stuck.cancel()
        await until(lambda: not pids_running(sleep))

        await said(client, "run_command", command=f"{' '.join(sleep)} &")
        await until(lambda: pids_running(sleep))
    await until(lambda: not pids_running(sleep))


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_asking_about_everything_spares_the_operators_uploads(mode, tmp_path):
    (tmp_path / "in.txt").write_text("given")
    person = Person(YES, "decline")
    flags = ["--review", "always", "--upload", tmp_path / "in.txt", "--tool", "read_file"]
    async with over_stdio(*flags, mode=mode, elicitation_callback=person) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["read_file"]
        assert await said(client, "read_file", path="in.txt") == "given"
        assert "Denied by" in await said(client, "read_file", path="in.txt")
        with pytest.raises(MCPError, match="no tool"):
            await client.call_tool("run_code", {"code": "1"})
    assert len(person.asked) == 2 and "read in.txt" in person.asked[0]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_unlisted_host_is_put_to_the_person_in_whichever_call_runs(mode, tmp_path, monkeypatch):
    person = Person("decline", {**YES, "remember": True})
    with Site() as site:
        async with over_stdio(
            *asking_about(site, tmp_path, monkeypatch), "--review", "log", mode=mode, elicitation_callback=person
        ) as client:
            await said(client, "run_code", code="1")
            answers = [await said(client, "run_command", command=f"curl -s site.test:{site.port}") for _ in range(3)]
    assert "not approved" in answers[0] and answers[1:] == [GREETING] * 2
    assert len(person.asked) == 2 and f"connect to site.test:{site.port}" in person.asked[0]


async def test_with_nobody_to_ask_no_host_is_approved(tmp_path, monkeypatch):
    with Site() as site:
        async with over_stdio(*asking_about(site, tmp_path, monkeypatch), "--review", "log") as client:
            assert "list the host" in await said(client, "run_command", command=f"curl -s site.test:{site.port}")
    assert site.connections == 0


async def test_an_answer_counts_once_for_its_own_call_and_in_time(tmp_path):
    async def call(code, ticket=None, answered=True):
        answers = {"approval": types.ElicitResult(action="accept", content=YES)} if answered else None
        return await client.session.call_tool(
            "run_code", {"code": code}, request_state=ticket, input_responses=answers, allow_input_required=True
        )

    async with over_stdio(elicitation_callback=Person()) as client:
        ticket = (await call(FLAGGED)).request_state  # an answer that comes before the question is none
        assert (await call(FLAGGED, "made-up")).is_error
        assert (await call(f"{FLAGGED}; 2", ticket)).is_error
        assert not (await call(FLAGGED, ticket)).is_error
        assert (await call(FLAGGED, ticket)).is_error
        assert (await call(FLAGGED, (await call(FLAGGED)).request_state, answered=False)).is_error
        assert await said(client, "read_file", path="proof") == "ran\n"

    (tmp_path / "p.toml").write_text("approval_timeout = 1")
    async with over_stdio("--policy", tmp_path / "p.toml", elicitation_callback=Person()) as client:
        late = (await call(FLAGGED)).request_state
        await said(client, "run_code", code="1")  # waits its turn, until that question has expired
        assert "expired" in (await call(FLAGGED, late)).content[0].text
        assert await said(client, "list_files") == "[empty folder]"


def test_stdout_holds_only_messages_and_sigterm_closes_the_sandbox(backend):
    hello = {
        "protocolVersion": "2024-11-05",
        "capabilities": {},
        "clientInfo": {"name": "old\x1b host", "version": "1"},
    }
    call = {"name": "run_command", "arguments": {"command": "echo hi"}}
    with subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline()) if "id" in message else None

        assert send(id=1, method="initialize", params=hello)["result"]["serverInfo"]["name"] == "stockade"
        send(method="notifications/initialized")
        assert send(id=2, method="tools/call", params=call)["result"]["content"] == [{"type": "text", "text": "hi"}]
        server.terminate()
        assert (server.wait(30), server.stdout.read()) == (-signal.SIGTERM, "")
    assert "closed" in [record.kind for record in records_of("old host")]
