import asyncio
import gc
import time

from gate.logs import records_of
from support.effort import allowances

from stockade import Context, LocalSandbox, Sandbox
from tools.conftest import call, names, stdio


def offering(*tools):
    return stdio("odd_server", args=["-m", "odd_server", *tools])


def test_a_tool_is_not_allowed_for_being_named_after_another(with_servers):
    box = with_servers({"safe": offering("read"), "other": offering("safe", "safe__read")})
    for allowed in ("safe", "safe__read", "safe__*"):
        context = Context(allowed_tools=[allowed])
        assert names(box, context) == ["safe__read"]
        assert not any(call(box, "other", tool, context).success for tool in ("safe", "safe__read"))
    assert names(box, Context(allowed_tools=["other__safe__read"])) == ["other__safe__read"]


def test_a_blocked_server_is_not_started(with_servers):
    box, context = with_servers({"o": offering("a")}), Context(blocked_tools=["o"])
    assert names(box, context) == []
    assert "`blocked_tools`" in call(box, "o", "a", context).error
    assert not records_of(box, "command")


def test_each_name_is_listed_once_and_reaches_its_own_server(with_servers):
    box = with_servers({"a": offering("_x", "_x"), "a_": offering("x")})
    assert len(names(box)) == 2
    assert [call(box, *each).tool_name for each in (("a", "_x"), ("a_", "x"))] == ["a", "a_"]


def test_a_refused_connection_is_told_though_the_server_hides_it(with_servers):
    target = "site.test:8000"  # made up, and not allowed, so never looked up
    content = call(with_servers({"o": offering()}), "o", "fetch", url=f"http://{target}/").content
    assert content.startswith("done\n[refused] ") and target in content


def test_an_images_type_is_not_believed(with_servers):
    result = call(with_servers({"o": offering()}), "o", "picture")
    assert result.success and result.images == []


def test_bad_params_are_on_record(with_servers):
    box = with_servers({"o": offering()})
    box.mcpservers.call_tool([{"tool_name": "o__colour", "params": "{"}])
    (record,) = records_of(box, "tool")
    assert record.body["code"] == "o__colour" and "not valid JSON" in record.body["decision"]["reason"]


def test_a_server_that_never_speaks_is_quoted(with_servers, monkeypatch):
    monkeypatch.setattr("stockade.sandbox.tools.mcp_client._LEAST_TIME_TO_START", 0)
    mute = {"command": "sh", "args": ["-c", "echo retrying >&2; exec sleep 600"]}
    for seconds in allowances(1):
        if "retrying" in (error := call(with_servers({"o": {**mute, "timeout": seconds}}), "o", "any").error):
            break
    assert all(part in error for part in (f"within {seconds} s", "retrying", "`upload`"))


async def test_a_server_that_starts_after_close_is_stopped(backend):
    asked, answer = asyncio.Event(), asyncio.Event()

    async def approver(request):
        if request.kind == "command" and not asked.is_set():
            asked.set()
            await answer.wait()
        return True

    async with LocalSandbox(mcp_config={"mcpServers": {"o": offering()}}, review="always", approver=approver) as box:
        calling = asyncio.create_task(box.mcpservers.call_tool([{"tool_name": "o__colour"}]))
        await asked.wait()
        await box.mcpservers.close()
        answer.set()
        assert (await calling)[0].error == "The servers were closed."
        gone = "while grep -qs 'odd_serve[r]' /proc/[0-9]*/cmdline; do sleep 0.05; done"
        assert (await box.commands.run(gone, timeout=30)).exit_code == 0


async def test_a_function_that_cancels_itself_loses_no_other_result(backend):
    async def give_up():
        raise asyncio.CancelledError

    async with LocalSandbox(mcp_config={"mcpServers": {"f": {"type": "function_tool", "tools": [give_up]}}}) as box:
        results = await box.mcpservers.call_tool([{"tool_name": "f__give_up"}] * 2)
    assert [each.error for each in results] == ["The function was cancelled."] * 2


def test_a_function_of_the_sandboxs_owner_does_not_keep_it(backend):
    class Agent:
        def __init__(self):
            self.box = Sandbox(mcp_config={"mcpServers": {"f": {"type": "function_tool", "tools": [self.greet]}}})

        def greet(self):
            return "hello"

    agent = Agent()
    assert call(agent.box, "f", "greet").content == "hello"
    session, deadline = agent.box._core, time.monotonic() + 30
    del agent
    while session.status != "closed" and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    assert session.status == "closed"
