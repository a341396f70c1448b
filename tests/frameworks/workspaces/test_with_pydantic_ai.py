import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.exceptions import UserError
from pydantic_ai.workspaces import Workspace, WorkspaceOutputLimitError, WorkspaceTimeoutError
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite
from support.agents import SUM_OF_PRIMES

from stockade import AsyncSandbox
from stockade.agents.pydantic_ai import SandboxWorkspace, SandboxWorkspaceBackend


class TestTheSuite(WorkspaceBackendSuite):
    @pytest.fixture
    async def made(self):
        boxes = {}
        yield boxes
        for box in boxes.values():
            await box.close()

    @pytest.fixture
    def fresh_backend(self, made, walls):
        def make():
            box = AsyncSandbox(backend=walls)
            made[box.sandbox_id] = box
            return SandboxWorkspaceBackend(box)

        return make

    @pytest.fixture
    def backend(self, fresh_backend):
        return fresh_backend()

    @pytest.fixture
    def attach_backend(self, made):
        return lambda ref: SandboxWorkspace(made[ref.id]).get_workspace(None, ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return lambda backend: backend.sandbox.close()


async def execute(ctx: RunContext, command: str) -> str:
    result = await ctx.workspace.run(command, shell=True)
    return f"{result.exit_code}: {result.stdout}{result.stderr}"


async def test_a_conversation_goes_on_in_its_own_sandbox_only(make_box, scripted):
    model = scripted([("execute", {"command": "echo 42 >a"})], "Done.", [("execute", {"command": "cat a"})])
    box = make_box(timeout=17)
    agent = Agent("openai:scripted", tools=[execute], capabilities=[SandboxWorkspace(box)])
    history = (await agent.run("Write.")).all_messages()
    assert "17 s a call" in str(model.requests[0]) and box.files.read_text("a") == "42\n"
    assert "0: 42" in (await agent.run("Read.", message_history=history)).output
    other = Agent("openai:scripted", capabilities=[SandboxWorkspace(make_box())])
    with pytest.raises(UserError):
        await other.run("Read.", message_history=history)


async def test_the_policy_bounds_time_and_output(make_box):
    with pytest.raises(WorkspaceTimeoutError, match=r"0\.2 s"):
        await SandboxWorkspaceBackend(make_box(timeout=0.2)).run(["sleep", "1000"], timeout=500)
    with pytest.raises(WorkspaceOutputLimitError) as raised:
        await SandboxWorkspaceBackend(make_box(max_output=1000)).run(["seq", "10000"])
    assert raised.value.stdout.startswith("1\n2\n")


async def test_a_refusal_is_a_result_or_a_permission_error(make_box):
    workspace = Workspace(SandboxWorkspaceBackend(make_box(commands=["ls"])))
    refused = await workspace.run(["touch", "a"])
    assert refused.exit_code == 126 and "`commands`" in refused.stderr
    await workspace.write_text("a/b", "text")
    assert (await workspace.run(["ls"], cwd="a")).stdout == "b\n"
    await workspace.remove("a")
    assert await workspace.list_dir(".") == []
    with pytest.raises(PermissionError):
        await SandboxWorkspaceBackend(make_box(review="always", approver=lambda _: False)).write_bytes("a", b"")


async def test_no_other_name_removes_the_working_folder(make_box):
    workspace = Workspace(SandboxWorkspaceBackend(make_box(workdir="/workspace/a/b")))
    await workspace.run(["ln", "-s", "../..", "up"])
    for path in ("up/a", "up/a/b", "/workspace/a"):
        with pytest.raises(ValueError, match="working folder"):
            await workspace.remove(path)
    await workspace.write_text("a", "")
    await workspace.remove("a")
    await workspace.remove("up")
    assert await workspace.list_dir(".") == []


def test_the_example(run_example):
    assert SUM_OF_PRIMES in run_example("pydantic_ai_agent.py")
