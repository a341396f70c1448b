import asyncio

import pytest
from autogen_agentchat.agents import CodeExecutorAgent
from autogen_agentchat.messages import CodeExecutionEvent, TextMessage
from autogen_core import CancellationToken
from autogen_core.code_executor import CodeBlock
from autogen_ext.models.replay import ReplayChatCompletionClient
from support.agents import PLOT, SUM_OF_PRIMES
from support.host import eventually, pids_running, unique_sleep

from stockade.agents.autogen import SandboxCodeExecutor

pytestmark = pytest.mark.filterwarnings("ignore:No approval function")


def execute(executor, *blocks, token=None):
    blocks = [CodeBlock(code, language) for language, code in blocks]
    return executor.execute_code_blocks(blocks, token or CancellationToken())


async def test_an_agent_runs_what_its_model_writes(box):
    model = ReplayChatCompletionClient(["```python\nx = 6\n```\n```sh\necho $((6 * 7))\n```", "It is 42."])
    events = CodeExecutorAgent("a", SandboxCodeExecutor(box), model_client=model).run_stream(task="Go.")
    (ran,) = [each.result async for each in events if isinstance(each, CodeExecutionEvent)]
    assert ran.exit_code == 0 and ran.output.endswith("42")
    assert "42" in model.create_calls[-1]["messages"][-1].content
    assert box.run_code("x").text == "6"


async def test_blocks_stop_at_the_first_failure_and_a_plot_comes_once(make_box):
    executor = SandboxCodeExecutor(make_box(review="block"))
    result = await execute(executor, ("Python", PLOT), ("bash", "exit 7"), ("sh", "touch late"))
    assert (result.exit_code, len(result.figures)) == (7, 1)
    assert not executor.sandbox.files.exists("late")
    assert (await execute(executor, ("python", "1 / 0"))).exit_code == 1
    assert (await execute(executor, ("python", "import os; os.system('true')"))).exit_code == 126
    assert "Use python or sh" in (await execute(executor, ("cobol", "STOP RUN."))).output


async def test_a_token_cancelled_from_another_thread_stops_the_code(box):
    executor, token, sleep = SandboxCodeExecutor(box), CancellationToken(), unique_sleep()
    message = TextMessage(source="user", content=f"```python\nx = 1\n!sleep {sleep[1]}\n```\n```sh\ntouch late\n```")
    running = asyncio.create_task(CodeExecutorAgent("a", executor).on_messages([message], token))
    assert await asyncio.to_thread(eventually, lambda: pids_running(sleep))
    await asyncio.to_thread(token.cancel)
    assert "[cancelled]" in (await running).chat_message.content
    assert eventually(lambda: not pids_running(sleep))
    assert (await execute(executor, ("sh", "touch late"), token=token)).exit_code == 125
    assert not box.files.exists("late")
    assert (await execute(executor, ("python", "x"))).output == "1"


async def test_cancelling_the_task_is_not_swallowed(box):
    sleep = unique_sleep()
    running = asyncio.create_task(execute(SandboxCodeExecutor(box), ("sh", " ".join(sleep))))
    assert await asyncio.to_thread(eventually, lambda: pids_running(sleep))
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert not pids_running(sleep)


async def test_it_closes_only_a_sandbox_of_its_own(box):
    async with SandboxCodeExecutor(box) as executor:
        await execute(executor, ("python", "x = 1"))
        await executor.restart()
    assert box.run_code("x").error.name == "NameError"
    executor = SandboxCodeExecutor()
    for _ in range(2):
        async with executor:
            own = executor.sandbox
            assert own.status == "running"
        assert own.status == "closed"


def test_the_example(run_example):
    assert SUM_OF_PRIMES in run_example("autogen_team.py")
