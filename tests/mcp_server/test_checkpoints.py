import asyncio

from support.mcp_hosts import FLAGGED, over_stdio, records_of, said, until

from stockade import AsyncSandbox, Sandbox
from stockade.agents import Toolbox
from stockade.agents.checkpoints import MOST_CHECKPOINTS
from stockade.agents.tools import TOOLS
from stockade.errors import CloseReason
from stockade.mcp_server.clients import Clients, Offer


async def test_a_model_goes_back_and_is_told_the_truth_about_its_jobs():
    async with over_stdio() as client:
        await said(client, "run_code", code="x = 1")
        await said(client, "start_job", command="echo begun; sleep 99", wait=0)
        assert "sleep" in await said(client, "checkpoint", name="good")
        await said(client, "run_code", code="x = 2; open('new', 'w')")
        waiting = asyncio.ensure_future(said(client, "run_command", command="touch begun; sleep 20"))
        while "begun" not in await said(client, "list_files"):
            pass
        assert "as at the checkpoint 'good'" in await said(client, "rollback")
        assert "rollback cut this call short" in await waiting
        assert (await said(client, "stop_job", job=1)).endswith("[job 1 was ended by a rollback]")
        assert await said(client, "run_code", code="x") == "1"
        assert await said(client, "list_files") == "[empty folder]"


def test_checkpoints_are_bounded_and_never_those_on_disk(make_box, monkeypatch, tmp_path):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    tools = Toolbox(box := make_box())
    box.snapshot().save("saved")
    assert "no such checkpoint" in tools.call("rollback", {"name": "saved"}).text
    texts = [tools.call("checkpoint").text for _ in range(MOST_CHECKPOINTS + 1)]
    assert ["is gone" in each for each in texts] == [False] * MOST_CHECKPOINTS + [True]
    assert [tools.call("rollback", {"name": name}).is_error for name in "12"] == [True, False]
    assert [each.name for each in (tmp_path / "snapshots").iterdir()] == ["saved.snapshot"]
    monkeypatch.setenv("STOCKADE_SNAPSHOT_MEMORY", "1k")
    box.run_code("x = 1")
    assert "STOCKADE_SNAPSHOT_MEMORY" in tools.call("checkpoint").text


async def test_a_crashed_sandbox_waits_one_call_for_a_rollback(backend):
    async def start(approver, labels):
        boxes.append(await AsyncSandbox(backend=backend).__aenter__())
        return boxes[-1]

    async def call(name, **arguments):
        return (await client.begin(name, arguments).task).text

    async def crash():
        core = boxes[0]._core
        core._runtime.loop.call_soon_threadsafe(core.guest.channel.close, CloseReason.CRASHED)
        assert "call rollback next" in await call("list_files")

    boxes, unused = [], dict.fromkeys(["word_question", "unattended"])
    clients = Clients(Offer(policy=AsyncSandbox().policy, tools=TOOLS, start=start, after_close=id, **unused))
    client = clients.of("one", "host")
    try:
        await call("run_code", code="x = 1")
        await call("checkpoint")
        await crash()
        await call("rollback")
        assert await call("run_code", code="x") == "1"
        await crash()
        assert "NameError" in await call("run_code", code="x")
    finally:
        await clients.close()


async def test_clients_start_from_a_snapshot_whose_env_is_at_stake(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    with Sandbox(env={"KEY": "made-up"}) as box:
        box.run_code("x = 42")
        box.snapshot().save("ready")
    async with over_stdio("--snapshot", "ready", "--idle-pause", 0.1) as client:
        assert await said(client, "run_code", code="x") == "42"
        assert "may be secrets" in await said(client, "run_code", code=FLAGGED)


async def test_idleness_closes_a_sandbox_over_stdio_too():
    async with over_stdio("--idle-timeout", 0.2, "--metadata", "mcp_client=stdio idler") as client:
        await said(client, "list_files")
        await until(lambda: "closed" in [record.kind for record in records_of("stdio idler")])
        assert "0.2 s without a call" in await said(client, "list_files")
