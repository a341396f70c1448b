import asyncio
import io
import json
import tarfile
import urllib.request
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig, errors
from agents.sandbox.entries import File, LocalDir
from agents.sandbox.manifest import Environment
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.sandbox.types import User
from support.agents import SUM_OF_PRIMES, png, pngs_in
from support.host import pids_running, unique_sleep

from stockade import InvalidArgument, Mount
from stockade.agents.openai_agents import SandboxClient

PATCH = """*** Begin Patch
*** Update File: answer.py
@@
-print(6 * 6)
+print(6 * 7)
*** Add File: notes/done.txt
+fixed
*** End Patch"""


@pytest.fixture
def stored(tmp_path):
    return LocalSnapshotSpec(base_path=tmp_path / "snapshots")


async def run(**sandbox):
    config = RunConfig(sandbox=SandboxRunConfig(**sandbox))
    return await Runner.run(SandboxAgent(name="coder", model="scripted"), "Go.", run_config=config)


async def test_an_agent_edits_and_runs_a_file_and_resumes_from_a_snapshot(scripted, stored):
    command = [("exec_command", {"cmd": "python answer.py; echo $(cat notes/done.txt) $COLOUR"})]
    scripted([("apply_patch", PATCH)], command, None, command)
    environment = Environment(value={"COLOUR": "teal"})
    manifest = Manifest(entries={"answer.py": File(content=b"print(6 * 6)\n")}, environment=environment)
    first = await run(client=SandboxClient(), manifest=manifest, snapshot=stored)
    assert "42\nfixed teal" in first.final_output
    saved = json.loads(json.dumps(first.to_state().to_json()))["sandbox"]["session_state"]
    client = SandboxClient()  # as in another process
    second = await run(client=client, session_state=client.deserialize_session_state(saved))
    assert "42\nfixed teal" in second.final_output


async def test_the_model_hears_of_a_refusal(scripted, stored):
    scripted([("exec_command", {"cmd": "echo ZWNobw== | base64 -d | sh"})])
    said = (await run(client=SandboxClient(review="block"), snapshot=stored)).final_output
    assert "exited with code 126" in said and "[refused]" in said


async def test_a_snapshot_keeps_modes_and_links_and_leaves_the_users_folders_alone(stored, tmp_path):
    for name in ("shared", "given"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "canary").write_text("old")
    (tmp_path / "given/canary").chmod(0o755)
    client = SandboxClient(mounts=[Mount(tmp_path / "shared", "/workspace/out", writable=True)], review="log")
    entries = {"given": LocalDir(src=Path("given")), "token": File(content=b"made-up", ephemeral=True)}
    async with await client.create(snapshot=stored, manifest=Manifest(entries=entries)) as session:
        assert (await session.exec("ln -s /usr/bin/env link; mkdir empty; printf '\\377' >raw")).ok()
        with tarfile.open(fileobj=await session.persist_workspace()) as archive:
            assert sorted(archive.getnames()) == [".", "./empty", "./given", "./given/canary", "./link", "./raw"]
        first = client.sandbox_of(session)
    assert first.status == "closed"
    (tmp_path / "shared/canary").write_text("new")
    async with await client.resume(session.state) as session:
        check = "test -x given/canary && test -d empty && readlink link && cat raw token out/canary"
        assert (await session.exec(check)).stdout == b"/usr/bin/env\n\xffmade-upnew"
    assert (tmp_path / "shared/canary").read_text() == "new"


async def test_a_project_is_the_root_and_stays_out_of_snapshots(stored, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "a").write_text("old")
    client = SandboxClient(project=project)
    async with await client.create(snapshot=stored) as session:
        await session.write(Path("a"), io.BytesIO(b"new"))
        assert [each.path for each in await client.sandbox_of(session).changes()] == ["a"]
    async with await client.resume(session.state) as session:
        assert (await session.exec("pwd")).stdout.decode().strip() == session.state.manifest.root
        assert (await session.exec("cat a")).stdout == b"old"


async def test_resuming_finds_a_sandbox_that_still_runs(stored):
    client = SandboxClient()
    session = await client.create(snapshot=stored, manifest=Manifest(root="/workspace/app"))
    await session.start()
    await session.stop()
    await session.write(Path("later"), io.BytesIO(b"kept"))
    again = await client.resume(client.deserialize_session_state(client.serialize_session_state(session.state)))
    await again.start()
    assert (await again.exec("cat later")).stdout == b"kept"
    assert await client.sandbox_of(again).files.exists("/workspace/app/later")
    await client.delete(again)
    assert not await session.running()


async def test_a_long_command_goes_on_and_a_terminal_takes_input():
    sleep = unique_sleep()
    async with await SandboxClient().create() as session:
        waiting = await session.pty_exec_start(*sleep, shell=False, yield_time_s=0)
        assert waiting.exit_code is None and pids_running(sleep)
        with pytest.raises(RuntimeError, match="stdin is not available"):
            await session.pty_write_stdin(session_id=waiting.process_id, chars="x")
        asking = await session.pty_exec_start("read n; echo $((n * 7)); exit 3", tty=True, yield_time_s=0)
        done = await session.pty_write_stdin(session_id=asking.process_id, chars="6\n", yield_time_s=30)
        assert (done.process_id, done.exit_code) == (None, 3) and b"42" in done.output
        await session.stop()
        assert not pids_running(sleep)


async def test_only_a_named_port_is_exposed():
    async with await SandboxClient(exposed_ports=[8123], review="log").create() as session:
        await session.write(Path("page"), io.BytesIO(b"hello"))
        update = await session.pty_exec_start("python -m http.server 8123", yield_time_s=0)
        number = update.process_id
        while b"Serving" not in update.output:
            update = await session.pty_write_stdin(session_id=number, chars="")
        url = (await session.resolve_exposed_port(8123)).url_for("http")
        assert (await asyncio.to_thread(urllib.request.urlopen, f"{url}page")).read() == b"hello"
        with pytest.raises(errors.ExposedPortUnavailableError):
            await session.resolve_exposed_port(8124)


async def test_errors_are_the_sdks_or_name_the_cure():
    client = SandboxClient(timeout=3)
    with pytest.raises(InvalidArgument, match="one user"):
        await client.create(manifest=Manifest(users=[User(name="other")]))
    async with await client.create() as session:
        with pytest.raises(errors.ExecTimeoutError):
            await session.exec("sleep 1000", timeout=500)
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("missing"))
        with pytest.raises(errors.InvalidManifestPathError):
            await session.read(Path("../outside"))
        with pytest.raises(errors.ExecNonZeroError, match="tar"):
            await session.hydrate_workspace(io.BytesIO(b"not an archive"))


def test_the_example(run_example):
    assert SUM_OF_PRIMES in run_example("openai_sandbox_agent.py")


async def test_the_programs_that_the_docs_name_are_enough_under_a_commands_rule(scripted, stored):
    deletion = "*** Begin Patch\n*** Delete File: spare\n*** End Patch"
    scripted(
        [("apply_patch", PATCH)],
        [("apply_patch", deletion)],
        [("exec_command", {"cmd": "cat answer.py notes/* spare"})],
    )
    manifest = Manifest(entries={"answer.py": File(content=b"print(6 * 6)\n"), "spare": File(content=b"")})
    client = SandboxClient(commands=["sh", "mkdir", "chmod", "rm", "tar", "cat"])
    said = (await run(client=client, manifest=manifest, snapshot=stored)).final_output
    assert "6 * 7" in said and "fixed" in said and "spare: No such file" in said


async def test_the_model_sees_an_image(scripted, stored):
    model = scripted([("view_image", {"path": "a.png"})], "Seen.")
    await run(client=SandboxClient(), manifest=Manifest(entries={"a.png": File(content=png())}), snapshot=stored)
    assert pngs_in(model.requests[-1]) == [png()]
