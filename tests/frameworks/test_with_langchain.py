import asyncio

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from support.agents import PLOT, SUM_OF_PRIMES, TOOL_NAMES, png, pngs_in, showing
from support.host import eventually, pids_running, unique_sleep

from stockade.agents.langchain import sandbox_tools

ASKED = {"messages": [("user", "Go.")]}


def test_an_agent_keeps_state_sees_one_plot_and_is_told_of_failures(make_box, scripted):
    cells = ["x = 6", "x * 7", PLOT, "1 / 0", "import os; os.system('true')"]
    model = scripted(*[[("run_code", {"code": code})] for code in cells], [("restart", {})])
    tools = sandbox_tools(make_box(review="block", timeout=99))
    agent = create_agent("anthropic:scripted", tools, checkpointer=InMemorySaver())
    state = agent.invoke(ASKED, {"configurable": {"thread_id": "1"}})

    results = [message for message in state["messages"] if message.type == "tool"]
    assert [each.status for each in results] == ["success"] * 3 + ["error"] * 2 + ["success"]
    assert results[1].content == results[1].artifact["text"] == "42"
    assert "ZeroDivisionError" in results[3].content and "[refused]" in results[4].content
    assert len(pngs_in(model.requests[-1])) == 1
    assert [each["name"] for each in model.requests[0]["tools"]] == TOOL_NAMES
    assert "99 s" in model.requests[0]["tools"][0]["description"]


async def test_without_figures_the_image_is_only_in_the_artifact(box, scripted):
    model = scripted([("run_code", {"code": showing(png())})])
    state = await create_agent("anthropic:scripted", sandbox_tools(box, figures=False)).ainvoke(ASKED)
    assert pngs_in(model.requests[-1]) == []
    assert pngs_in(state["messages"][2].artifact) == [png()]


async def test_cancelling_the_agent_stops_its_command(box, scripted):
    sleep = unique_sleep()
    scripted([("run_command", {"command": " ".join(sleep)})])
    running = asyncio.create_task(create_agent("anthropic:scripted", sandbox_tools(box)).ainvoke(ASKED))
    assert await asyncio.to_thread(eventually, lambda: pids_running(sleep))
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert not pids_running(sleep)


def test_the_example(run_example):
    assert SUM_OF_PRIMES in run_example("langchain_agent.py")
