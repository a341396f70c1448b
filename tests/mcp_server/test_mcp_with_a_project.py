import base64
import re

import pytest
from support.agents import png
from support.mcp_hosts import FLAGGED, HttpServer, over_stdio, records_of, said, until

from stockade import Mount, Policy
from stockade.cli.launch import Launch
from stockade.mcp_server import unattended
from stockade.policy.model import KEYS
from stockade.sandbox import kept


@pytest.fixture
def project(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/prices.py").write_text("VAT = 19\n")
    (tmp_path / "shop/logo.png").write_bytes(png())
    return tmp_path / "shop"


def kept_of(project):
    return [each for each in kept.listed() if each.project == str(project) and not each.is_running]


async def edit(client):
    assert "Edited" in await said(client, "edit_file", path="prices.py", old_text="19", new_text="21")


async def test_a_model_works_on_a_project_and_the_user_applies(project):
    async with over_stdio("--project", project) as client:
        assert "stockade changes" in client.instructions
        assert await said(client, "search_files", pattern="VAT") == "prices.py:1:VAT = 19"
        await edit(client)
        assert await said(client, "read_file", path=f"{project}/prices.py", start_line=1) == "1\tVAT = 21"
        await said(client, "start_job", command="sleep 600", wait=0)
        await said(client, "restart")
        assert "job 1 is running" in await said(client, "read_job", job=1, wait=0)
        assert "was stopped" in await said(client, "stop_job", job=1)
        shown = await said(client, "show_changes")
        assert "+VAT = 21" in shown
    assert (project / "prices.py").read_text() == "VAT = 19\n"
    kept.load(re.search(r"stockade changes show ([\w-]+)", shown)[1]).apply()
    assert (project / "prices.py").read_text() == "VAT = 21\n"


async def test_files_are_handed_over_as_content(project):
    (project / "a b.bin").write_bytes(b"\xff\0")
    async with over_stdio("--project", project) as client:
        text, image, blob = [
            (await client.call_tool("share_file", {"path": path})).content[1]
            for path in ("prices.py", "logo.png", "a b.bin")
        ]
    assert (text.resource.text, text.annotations.audience) == ("VAT = 19\n", ["user"])
    assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", png())
    assert (blob.resource.uri, base64.b64decode(blob.resource.blob)) == ("stockade:///a_b.bin", b"\xff\0")
    assert kept_of(project) == []


async def test_changes_outlast_idleness_and_the_server(project, tmp_path):
    with HttpServer(tmp_path, "--project", project, "--idle-timeout", 0.5) as server:
        async with server.client() as client:
            await edit(client)
            await until(lambda: "stockade changes show" in server.said)
            assert "stockade changes list" in await said(client, "list_files")
            await edit(client)
    found = kept_of(project)
    assert len(found) == 2
    for each in found:
        assert f"stockade changes show {each.id}" in server.said and "+VAT = 21" in kept.load(each.id).patch


async def test_changes_outlast_the_lifetime(project, tmp_path):
    (tmp_path / "p.toml").write_text("lifetime = 3")
    async with over_stdio("--project", project, "--policy", tmp_path / "p.toml") as client:
        told = await said(client, "run_command", command="touch made; sleep 20")
        assert "lifetime ran out" in told and "are kept" in told
    assert [change.path for each in kept_of(project) for change in kept.load(each.id)] == ["made"]


async def test_with_nobody_to_ask_flagged_code_runs_only_if_nothing_is_at_stake(project):
    async with over_stdio("--project", project, "--metadata", "mcp_client=cannot ask") as client:
        assert "created proof" in await said(client, "run_code", code=FLAGGED)
    assert any("reaches nothing outside" in str(record.body) for record in records_of("cannot ask"))
    async with over_stdio("--env", "TOKEN=made-up") as client:
        assert "`--env` values" in await said(client, "run_code", code=FLAGGED)
        assert await said(client, "list_files") == "[empty folder]"


def test_each_reason_to_refuse_is_named(tmp_path):
    for keys, why in [
        ({"mounts": [Mount(tmp_path, "out", writable=True)]}, "a writable mount"),
        ({"allowed_domains": ["example.org"]}, "network access"),
        ({"review": "ask"}, '"ask"'),
        ({"review": "always"}, '"always"'),
    ]:
        decision = unattended.decide(Policy(**keys), {})
        assert not decision.allow and why in decision.reason
    assert unattended.decide(Policy(mounts=[Mount(tmp_path, "in")]), {}).allow


def test_the_server_can_give_nothing_that_at_stake_does_not_weigh():
    """Once it can give one of these, add that to at_stake()."""
    assert not {"functions", "guest_tools", "mcp_config"} & {*KEYS, *Launch._fields}
