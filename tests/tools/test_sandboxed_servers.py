import dataclasses
import gc
import re
import time
from unittest import mock

import pytest
from gate.logs import records_of, unwritable

from stockade import AuditLog, Context, LocalSandbox, McpServers, Mount, Sandbox, SandboxClosed, ToolImage
from tools.conftest import HERE, call, names, stdio

UNRULY = {"u": stdio("unruly_server")}


async def test_a_server_on_the_real_sdk_runs_inside(backend, tmp_path):
    (tmp_path / "canary").touch()
    config = {"mcpServers": {"notes": {"command": "python", "args": ["-m", "notes_server"], "env": {"COLOUR": "blue"}}}}
    mounts = [Mount(HERE / "notes_server.py", "/workspace/notes_server.py")]
    sandbox = LocalSandbox(timeout=60, mcp_config=config, mounts=mounts)
    context = Context(session_id="s-1", task_id="t-1")
    tools = await sandbox.mcpservers.list_tools(context=context)
    assert tools[0]["type"] == "function"
    function = tools[0]["function"]
    assert (function["name"], function["description"]) == ("notes__summarize", "Shortens a text.")
    assert function["parameters"]["required"] == ["text"]
    actions = [
        {"tool_name": "notes", "action_name": "summarize", "params": {"text": "hi 語"}},
        {"tool_name": "notes", "action_name": "fail"},
        {"tool_name": "notes__whose", "params": '{"session_id": "another\'s"}'},
        {"tool_name": "notes", "action_name": "peek", "params": {"path": str(tmp_path / "canary")}},
        {"tool_name": "notes", "action_name": "draw", "params": None},
    ]
    results = await sandbox.mcpservers.call_tool(action_list=actions, context=context, session_id="s-2")
    summary, failure, whose, peek, drawing = results
    assert (summary.success, summary.content, summary.error) == (True, "summary of hi 語", None)
    assert (failure.success, failure.tool_name, failure.action_name) == (False, "notes", "fail")
    assert failure.error == failure.content != ""
    assert whose.content == "s-2 t-1"
    assert peek.content == "1000 False 1 blue"
    assert drawing.images == [ToolImage(b"\x89PNG made up", "image/png")]
    await sandbox.cleanup()

    assert [each["success"] for each in sandbox.metadata["mcp_metadata"]] == [True, True, False, True, True, True]
    request, response = records_of(sandbox, id=summary.metadata["id"])
    assert (request.kind, request.body["code"]) == ("tool", 'notes__summarize {"text": "hi 語"}')
    assert (request.body["session_id"], response.body["results"]) == ("s-2", "summary of hi 語")
    assert records_of(sandbox, "command")[0].body["code"] == "python -m notes_server"


def test_each_sandbox_keeps_a_server_of_its_own(with_servers):
    first, second = with_servers(UNRULY), with_servers(UNRULY)
    assert [call(box, "u", "count").content for box in (first, first, second)] == ["count 1", "count 2", "count 1"]


def test_a_blocked_tool_is_neither_listed_nor_called(with_servers):
    box = with_servers(UNRULY)
    assert names(box, Context(allowed_tools=["u__s*", "count"], blocked_tools={"stall"})) == ["u__count", "u__slow"]
    assert names(box, Context(allowed_tools=[])) == names(box, Context(blocked_tools=["u"])) == []
    assert "`blocked_tools`" in call(box, "u", "die", Context(blocked_tools=["u__die"])).error
    assert "`allowed_tools`" in call(box, "u__die", None, Context(allowed_tools=["count"])).error
    assert call(box, "u", "count").content == "count 1"
    assert records_of(box, "tool")[0].body["decision"]["rule"] == "blocked_tools"


def test_odd_names_become_distinct_names_that_a_model_api_takes(with_servers):
    box = with_servers({"my server": stdio("unruly_server")})
    listed = names(box)
    assert len(set(listed)) == 10
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in listed)
    assert call(box, *listed[-1].split("__")).content == "odd name/ü 1"
    assert call(box, "my server", "odd.name/ü").content == "odd.name/ü 2"
    assert not call(box, listed[-1], None, Context(blocked_tools=["odd name/ü"])).success


def test_a_death_fails_one_call_and_is_not_retried(with_servers):
    box = with_servers(UNRULY)
    actions = [{"tool_name": "u", "action_name": name} for name in ("count", "die", "count")]
    before, death, after = box.mcpservers.call_tool(actions)
    assert (before.content, after.content) == ("count 1", "count 1")
    assert "exited with code 3" in death.error
    assert "last words" in death.error
    assert box.files.read_text("deaths") == "x"


def test_a_slow_tool_keeps_the_server_and_a_stuck_one_replaces_it(with_servers, monkeypatch):
    box = with_servers(UNRULY)
    names(box)

    def hurried(tool, probe_timeout):
        """Only the call that is to run out of time has a short limit."""
        configs = box._tool_servers._configs
        monkeypatch.setattr("stockade.sandbox.tools.mcp_client._PROBE_TIMEOUT", probe_timeout)
        with mock.patch.dict(configs, u=dataclasses.replace(configs["u"], timeout=1)):
            return call(box, "u", tool)

    assert "time limit of 1 s" in hurried("slow", probe_timeout=30).error
    assert call(box, "u", "count").content == "count 2"
    assert "time limit of 1 s" in hurried("stall", probe_timeout=1).error
    assert call(box, "u", "count").content == "count 1"
    assert box.commands.run("grep -l 'unruly_serve[r]' /proc/[0-9]*/cmdline | wc -l").stdout == "1\n"


def test_the_host_does_nothing_that_a_server_asks(with_servers):
    box = with_servers(UNRULY, max_output="1m")
    assert call(box, "u", "chatter").content == "chatter 1"
    assert "-32601" in call(box, "u", "ask_host").content
    assert call(box, "u", "trap").metadata["structured_content"]["text"].endswith("a!")
    assert "`max_output`" in call(box, "u", "huge").error
    assert call(box, "u", "count").success


def test_a_server_that_cannot_start_costs_only_its_own_tools(with_servers, caplog):
    box = with_servers({"gone": {"command": "python", "args": ["-m", "no_such_server"]}, **UNRULY})
    assert names(box)[0] == "u__count"
    (warning,) = [record for record in caplog.records if record.name == box.logger.name]
    assert "No module named no_such_server" in warning.getMessage()
    assert "No module named no_such_server" in call(box, "gone", "anything").error


def test_the_policy_covers_the_server(with_servers):
    assert "`commands`" in call(with_servers(UNRULY, commands=["ls"]), "u", "count").error
    asked = []
    box = with_servers(
        UNRULY, review="always", approver=lambda request: asked.append(request) or "die" not in request.code
    )
    assert call(box, "u", "count").success
    assert "Denied by" in call(box, "u", "die").error
    assert [request.kind for request in asked] == ["file", "command", "tool", "tool"]


def test_a_call_that_cannot_be_recorded_does_not_happen(with_servers, tmp_path, monkeypatch):
    monkeypatch.setattr("stockade.gate.audit.store.default_path", lambda: str(tmp_path / "audit.db"))
    box = with_servers(UNRULY)
    call(box, "u", "count")
    with unwritable(AuditLog().path):
        assert "did not run" in call(box, "u", "count").error
    assert call(box, "u", "count").content == "count 2"


@pytest.mark.parametrize(
    ("action", "problem"),
    [
        (None, "There is no tool"),
        ({"tool_name": "other", "action_name": "count"}, "['u']"),
        ({"tool_name": "u", "action_name": "cuont"}, "'count'"),
        ({"tool_name": "u__count", "params": "{"}, "not valid JSON"),
        ({"tool_name": "u__count", "params": [1]}, "must be an object"),
        ({"tool_name": "u__count", "params": {"a": float("nan")}}, "not valid JSON"),
        ({"tool_name": "u__count", "params": {"a": "\ud800"}}, "not valid JSON"),
        ({"tool_name": "u__\ud800"}, "has no tool"),
        ({"tool_name": "u__count", "params": {"a": "x" * (5 << 20)}}, "over its limit"),
    ],
)
def test_a_bad_action_loses_no_other(with_servers, action, problem):
    bad, good = with_servers(UNRULY).mcpservers.call_tool([action, {"tool_name": "u__count"}])
    assert problem in bad.error
    assert good.content == "count 1"


def test_the_history_is_bounded(with_servers):
    box = with_servers(UNRULY)
    box.mcpservers.call_tool([{"tool_name": "u__count", "params": {"a": "x" * 5000}}] * 120)
    history = box.metadata["mcp_metadata"]
    assert (len(history), history[-1]["response"], len(history[-1]["params"])) == (100, "count 120", 2000)


async def test_cleanup_lets_a_server_finish_first(backend, tmp_path):
    tmp_path.chmod(0o777)
    sandbox = LocalSandbox(mounts=[Mount(tmp_path, "/workspace/out", writable=True)], review="log")
    servers = McpServers({"mcpServers": {"u": stdio("unruly_server", cwd="out")}}, sandbox)
    assert await servers.list_tools()
    await sandbox.cleanup()
    assert (tmp_path / "finished").exists()
    with pytest.raises(SandboxClosed):
        await servers.list_tools()
    assert "it was closed" in (await servers.call_tool([{"tool_name": "u__count"}]))[0].error


def test_a_running_server_does_not_keep_a_forgotten_sandbox(backend):
    box = Sandbox(mcp_config={"mcpServers": UNRULY})
    assert call(box, "u", "count").success
    session = box._core
    gc.disable()
    try:
        del box
        deadline = time.monotonic() + 30
        while session.status != "closed" and time.monotonic() < deadline:
            time.sleep(0.01)
    finally:
        gc.enable()
    assert session.status == "closed"
