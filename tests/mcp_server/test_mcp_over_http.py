import asyncio
import contextlib

import httpx2
import pytest
from mcp import types
from support.agents import PLOT
from support.host import pids_running, unique_sleep
from support.mcp_hosts import FLAGGED, HttpServer, Person, records_of, said, until

YES = {"approve": True}
HELLO = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "raw", "version": "1"}},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with HttpServer(tmp_path_factory.mktemp("mcp"), "--max-clients", 2, "--allow-host", "mcp.example.org") as server:
        yield server
    assert server.token not in server.said and "Traceback" not in server.said


@pytest.fixture(scope="module")
def post(server):
    with httpx2.Client(trust_env=False, timeout=60) as http:

        def post(changes, **request):
            usual = {"Authorization": f"Bearer {server.token}", "Accept": "application/json, text/event-stream"}
            headers = {name: value for name, value in (usual | changes).items() if value is not None}
            return http.post(server.url, headers=headers, **(request or {"json": HELLO}))

        yield post


def test_the_door(server, post):
    assert server.url.startswith("http://127.0.0.1:")
    for wrong in (None, "Bearer", f"Bearer {server.token}x", f"Basic {server.token}", server.token, b"Bearer \xff"):
        assert post({"Authorization": wrong}).status_code == 401
    assert post({"Host": "rebound.example.org"}).status_code == 421
    for origin in ("https://example.org", "null", "http://localhost.example.org"):
        assert post({"Origin": origin}).status_code == 403
    assert post({"Mcp-Session-Id": "made-up"}).status_code == 404
    assert post({"MCP-Protocol-Version": "2026-07-28"}).json()["error"]["data"]["supported"][-1] == "2025-11-25"
    assert post({"Content-Type": "application/json"}, content=b"{").status_code == 400
    assert post({"Content-Type": "application/json"}, content=bytes(17 << 20)).status_code == 413
    session = post({"Host": "mcp.example.org", "Origin": "https://mcp.example.org"}).headers["Mcp-Session-Id"]
    assert post({"Mcp-Session-Id": session, "Authorization": None}).status_code == 401


async def test_each_client_has_its_own_sandbox_up_to_the_limit(server):
    sleep = unique_sleep()
    async with server.client() as first, server.client() as third:
        async with server.client() as second:
            await asyncio.gather(*(said(first, "write_file", path=name, content="") for name in "abc"))
            assert len((await said(first, "list_files")).splitlines()) == 3
            assert await said(second, "list_files") == "[empty folder]"
            await said(second, "run_command", command=f"{' '.join(sleep)} &")
            await until(lambda: pids_running(sleep))
            assert "--max-clients" in await said(third, "list_files")
        assert await said(third, "list_files") == "[empty folder]"
        assert not pids_running(sleep)


async def test_a_plot_is_one_image(server):
    async with server.client() as client:
        assert [each.type for each in (await client.call_tool("run_code", {"code": PLOT})).content] == ["text", "image"]


async def test_only_a_clear_yes_runs_flagged_code(server):
    noes = ["decline", "cancel", {}, {"approve": False}, {"approve": "true"}, types.ErrorData(code=-1, message="no")]
    person = Person(*noes, YES, {**YES, "remember": True}, "decline")
    async with server.client("careful host", elicitation_callback=person) as client:
        for _ in noes:
            assert (await said(client, "run_code", code=FLAGGED)).startswith("[refused]")
        assert "too long" in await said(client, "run_code", code=f"{FLAGGED}  # {'x' * 20_000}")
        for _ in range(3):
            await said(client, "run_code", code=FLAGGED)
        assert await said(client, "read_file", path="proof") == "ran\n" * 3
    assert len(person.asked) == len(noes) + 2 and FLAGGED in person.asked[0]
    assert "the user of careful host" in {record.decided_by for record in records_of("careful host")}
    async with server.client(elicitation_callback=person) as client:
        assert "Denied" in await said(client, "run_code", code=FLAGGED)
    async with server.client() as client:
        await said(client, "run_code", code=FLAGGED)  # nobody can be asked, and nothing is at stake
        assert await said(client, "read_file", path="proof") == "ran\n"


async def test_questions_that_are_open_together_each_get_their_own_answer(server):
    both = asyncio.Barrier(2)

    async def only_wanted(message):
        await both.wait()
        return {"approve": "wanted" in message}

    async with server.client(elicitation_callback=Person(only_wanted, only_wanted)) as client:
        commands = [f"python -c \"import os; os.system('touch {name}')\"" for name in ("other", "wanted")]
        other, _ = await asyncio.gather(*(said(client, "run_command", command=each) for each in commands))
        assert "Denied" in other and await said(client, "list_files") == "wanted (0 B)"


async def test_cancelling_a_call_withdraws_its_question(server):
    asked = asyncio.Event()

    async def never(_):
        asked.set()
        await asyncio.Future()

    async with server.client(elicitation_callback=Person(never)) as client:
        call = asyncio.create_task(said(client, "run_code", code=FLAGGED))
        await asked.wait()
        call.cancel()
        assert await said(client, "run_code", code="import os; os.listdir()") == "[]"


async def test_an_idle_sandbox_is_closed_and_its_client_told_why(tmp_path):
    with HttpServer(tmp_path, "--idle-timeout", 0.5, "--max-clients", 1) as server:
        async with server.client("idler") as idler, server.client("busy") as busy:
            await said(idler, "write_file", path="a", content="")
            await until(lambda: "closed" in [record.kind for record in records_of("idler")])
            # A call that outlasts the idle timeout is not idleness.
            assert await said(busy, "run_code", code="import time; time.sleep(1.5); 6 * 7") == "42"
            await until(lambda: "closed" in [record.kind for record in records_of("busy")])
            assert "0.5 s without a call" in await said(idler, "list_files")
            assert await said(idler, "list_files") == "[empty folder]"


async def test_a_client_is_told_that_its_sandbox_expired(tmp_path):
    (tmp_path / "p.toml").write_text("lifetime = 0.5")
    with HttpServer(tmp_path, "--max-clients", 1, "--policy", tmp_path / "p.toml") as server:
        async with server.client() as first, server.client() as second:
            for client in (first, second):  # the second needs the place of the first
                assert "lifetime ran out" in await said(client, "run_command", command=" ".join(unique_sleep()))


async def test_stopping_the_server_closes_its_sandboxes(tmp_path):
    sleep = unique_sleep()
    with HttpServer(tmp_path) as server, contextlib.suppress(httpx2.TransportError):
        async with server.client("last host") as client:
            await said(client, "run_command", command=f"{' '.join(sleep)} &")
            await until(lambda: pids_running(sleep))
            server.process.terminate()
            await asyncio.to_thread(server.process.wait, 30)
    assert not pids_running(sleep) and "Traceback" not in server.said
    assert "closed" in [record.kind for record in records_of("last host")]
