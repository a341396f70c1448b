import datetime
import os

import pytest
from smolagents import CodeAgent, FinalAnswerTool, OpenAIModel, ToolCallingAgent, tool
from smolagents.local_python_executor import InterpreterError
from support.agents import SUM_OF_PRIMES

from stockade.agents.smolagents import SandboxExecutor

asked = []


@tool
def get_rate(currency: str) -> float:
    """Dollars for one unit.

    Args:
        currency: Its code.
    """
    asked.append((currency, os.getpid()))
    return {"EUR": 1.25}[currency]


@pytest.fixture
def executor():
    asked.clear()
    with SandboxExecutor() as made:
        made.send_tools({"get_rate": get_rate, "final_answer": FinalAnswerTool()})
        yield made


def agent_for(executor, **keys):
    return CodeAgent([get_rate], OpenAIModel("scripted"), executor=executor, verbosity_level=-1, **keys)


def steps(*codes):
    return [f"<code>{code}</code>" for code in codes]


def test_the_code_runs_in_the_sandbox_and_the_tools_on_the_host(executor, scripted, tmp_path):
    first = "total = get_rate('EUR') * amount; open('made', 'w').write('x'); print('so far', total); get_rate('XXX')"
    model = scripted(*steps(first, "total + 1", "final_answer({'total': total}); get_rate('late')"))
    assert agent_for(executor).run("Convert.", additional_args={"amount": 8}) == {"total": 10}
    assert asked == [("EUR", os.getpid()), ("XXX", os.getpid())]
    assert executor.sandbox.files.exists("made") and not (tmp_path / "made").exists()
    told = str(model.requests[-1]["messages"][2:])
    assert "so far 10.0" in told and "KeyError" in told and "11.0" in told


def test_a_managed_agent_is_a_tool_with_only_its_declared_arguments(executor, scripted):
    code = "final_answer(helper(task='Ask.'))"
    model = scripted(*steps("helper('Ask.', max_steps=999)", code), [("final_answer", {"answer": "forty-two"})])
    helper = ToolCallingAgent([], OpenAIModel("scripted"), name="helper", description="Helps.", verbosity_level=-1)
    assert "forty-two" in agent_for(executor, managed_agents=[helper]).run("Go.")
    assert "max_steps is not in" in str(model.requests[1])


@pytest.mark.parametrize(
    "call",
    [
        "get_rate(5)",
        "get_rate()",
        "get_rate('EUR', 1)",
        "get_rate('EUR', currency='EUR')",
        "get_rate('EUR', sanitize_inputs_outputs=True)",
        "call_tool('cleanup')",
    ],
)
def test_a_call_that_does_not_fit_never_reaches_the_tool(executor, call):
    with pytest.raises(InterpreterError, match=r"TypeError|ValueError|NameError"):
        executor(call)
    assert asked == []


def test_an_answer_is_plain_data_and_no_handler_swallows_it(executor):
    answer = "final_answer([numpy.arange(2), numpy.float32(0.5), {1: {2}}, float('nan'), range(3), b'x'])"
    done = executor(f"import numpy\ntry:\n    {answer}\nexcept Exception:\n    get_rate('late')")
    assert done.is_final_answer and done.output == [[0, 1], 0.5, {"1": [2]}, "nan", "range(0, 3)", b"x"]
    assert asked == [] and not executor("1").is_final_answer


def test_tools_and_variables_come_back_after_a_crash(executor):
    executor.send_variables({"day": datetime.date(2030, 1, 2)})
    with pytest.raises(InterpreterError, match="kernel restarted"):
        executor("import os; os._exit(1)")
    assert executor("day.day * get_rate('EUR')").output == "2.5"


def test_it_works_under_strict_rules_and_the_agent_closes_it(scripted):
    model = scripted(*steps("import subprocess", "final_answer(get_rate(code))"))
    executor = SandboxExecutor(review="block", modules=[], commands=[])
    with agent_for(executor) as agent:
        assert agent.run("Go.", additional_args={"code": "EUR"}) == 1.25
    assert "`modules`" in str(model.requests[-1]) and executor.sandbox.status == "closed"


def test_the_example(run_example):
    assert run_example("smolagents_agent.py").split()[-1] == SUM_OF_PRIMES
