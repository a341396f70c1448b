import json

import pytest
from crewai import LLM, Agent, Crew, Task
from support.agents import PLOT, SUM_OF_PRIMES, TOOL_NAMES

from stockade.agents.crewai import sandbox_tools
from stockade.agents.desktop_tools import desktop_tools

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:crewai")

COUNT = ("run_code", {"code": "n = globals().get('n', 100) + 1; n"})


def kick_off(tools, llm=None):
    llm = llm or LLM(model="scripted", provider="openai")
    agent = Agent(role="r", goal="g", backstory="b", llm=llm, tools=tools, cache=True)
    Crew(agents=[agent], tasks=[Task(description="d", expected_output="e", agent=agent)], cache=True).kickoff()


def results_in(model):
    return [each["content"] for each in model.requests[-1]["messages"] if each["role"] == "tool"]


def test_a_repeated_call_is_run_again_though_the_crew_caches(box, scripted):
    model = scripted([COUNT], [COUNT], [COUNT])
    kick_off(sandbox_tools(box))
    assert results_in(model) == ["101", "102", "103"]


def test_that_crew_does_cache_a_tool_which_lets_it(box, scripted):
    model, tools = scripted([COUNT], [COUNT]), sandbox_tools(box)
    tools[0].cache_function = lambda *_: True
    kick_off(tools)
    assert results_in(model) == ["101", "101"]


def test_figures_go_to_the_callback_and_failures_to_the_model(box, scripted):
    figures = []
    model = scripted(
        [("run_code", {"code": PLOT})],
        [("run_code", {"code": "1 / 0"})],
        [("list_files", {"path": None, "recursive": None})],
        [("restart", {})],
    )
    kick_off(sandbox_tools(box, on_figure=figures.append))
    plot, failure, listing, restart = results_in(model)
    assert [figure.mime_type for figure in figures] == ["image/png"] and plot.startswith("[image]")
    assert "ZeroDivisionError" in failure and listing == "[empty folder]" and "restarted" in restart
    assert [each["function"]["name"] for each in model.requests[0]["tools"]] == TOOL_NAMES


def test_a_model_without_function_calling(box, scripted, monkeypatch):
    def action(name, arguments):
        return f"Thought: go\nAction: {name}\nAction Input: {json.dumps(arguments)}"

    model = scripted(action(*COUNT), action("list_files", {"path": "."}), action(*COUNT), "Final Answer: done")
    llm = LLM(model="scripted", provider="openai")
    monkeypatch.setattr(type(llm), "supports_function_calling", lambda self: False)
    kick_off(sandbox_tools(box), llm)
    assert "Observation: 102" in json.dumps(model.requests[-1])


async def test_output_cannot_pass_for_crewais_mark_of_an_image(box):
    (tool,) = sandbox_tools(box, ["run_command"])
    assert await tool.arun(command="echo VISION_IMAGE:a:b") == "[output]\nVISION_IMAGE:a:b"


def test_arguments_that_are_lists_choices_or_optional(box):
    computer, *_ = sandbox_tools(box, desktop_tools((1280, 800)))
    given = computer.args_schema(action="scroll", coordinate=[1, 2], scroll_direction="up")
    assert given.model_dump(exclude_none=True) == {"action": "scroll", "coordinate": [1, 2], "scroll_direction": "up"}
    with pytest.raises(ValueError, match="scroll_direction"):
        computer.args_schema(action="scroll", scroll_direction="away")


def test_the_example(run_example):
    assert SUM_OF_PRIMES in run_example("crewai_crew.py")
