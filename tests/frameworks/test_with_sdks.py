"""The real SDKs send each request, to a scripted model. Their own types say what the APIs take."""

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from anthropic.types import MessageParam, ToolParam
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam
from openai.types.responses import FunctionToolParam
from openai.types.responses.response_input_param import FunctionCallOutput
from support import backends
from support.agents import PLOT, SUM_OF_PRIMES, TOOL_NAMES, png, pngs_in, showing

from stockade import InvalidArgument, Sandbox
from stockade.agents.anthropic import MessagesTools
from stockade.agents.openai import ChatTools, ResponsesTools

TURN = [("run_code", {"code": PLOT}), ("run_code", {"code": "1 / 0"}), ("list_files", {})]
ASKED = [{"role": "user", "content": "Go."}]


@pytest.fixture(scope="module")
def box():
    with Sandbox(backend=backends.require("native")) as box:
        yield box


def assert_fits(kind, values):
    """Validation drops a key that the type lacks, so the comparison finds those too."""

    def unrolled(value):
        if isinstance(value, dict):
            return {key: unrolled(each) for key, each in value.items()}
        return value if isinstance(value, str) or not hasattr(value, "__iter__") else [unrolled(each) for each in value]

    adapter = pydantic.TypeAdapter(kind)
    assert [unrolled(adapter.validate_python(value)) for value in values] == values


def test_chat_completions(box, scripted):
    model, client, tools = scripted(TURN), openai.OpenAI(), ChatTools(box)
    message = client.chat.completions.create(model="m", messages=ASKED, tools=tools.schemas).choices[0].message
    results = tools.dispatch(message.tool_calls)
    last = client.chat.completions.create(model="m", messages=[*ASKED, message, *results], tools=tools.schemas)

    assert_fits(ChatCompletionFunctionToolParam, model.requests[0]["tools"])
    assert_fits(ChatCompletionMessageParam, results)
    assert [each.get("tool_call_id") for each in results] == [*(call.id for call in message.tool_calls), None]
    assert "ZeroDivisionError" in results[1]["content"]
    assert len(pngs_in(model.requests[1])) == len(pngs_in(results[-1])) == 1
    assert tools.dispatch(last.choices[0].message.tool_calls) == []
    with pytest.raises(InvalidArgument, match=r"message\.tool_calls"):
        tools.dispatch(message)


async def test_responses(box, scripted):
    model, tools = scripted(TURN), ResponsesTools(box)
    async with openai.AsyncOpenAI() as client:
        response = await client.responses.create(model="m", input=ASKED, tools=tools.schemas)
        results = await tools.adispatch(response.output)
        last = await client.responses.create(model="m", input=[*ASKED, *response.output, *results])

    assert_fits(FunctionToolParam, model.requests[0]["tools"])
    assert_fits(FunctionCallOutput, results)
    assert [each["call_id"] for each in results] == [call.call_id for call in response.output]
    assert len(pngs_in(model.requests[1])) == len(pngs_in(results[0])) == 1
    assert await tools.adispatch(last.output) == []


def test_anthropic_messages(box, scripted):
    model, client, tools = scripted(TURN), anthropic.Anthropic(), MessagesTools(box)
    message = client.messages.create(model="m", max_tokens=9, messages=ASKED, tools=tools.schemas)
    results = tools.dispatch(message.content)
    said = {"role": "assistant", "content": message.content}
    last = client.messages.create(model="m", max_tokens=9, messages=[*ASKED, said, *results])

    assert_fits(ToolParam, model.requests[0]["tools"])
    assert_fits(MessageParam, results)
    (blocks,) = [each["content"] for each in results]
    assert [each["tool_use_id"] for each in blocks] == [use.id for use in message.content]
    assert [each["is_error"] for each in blocks] == [False, True, False]
    assert len(pngs_in(model.requests[1])) == len(pngs_in(blocks[0])) == 1
    assert tools.dispatch(last.content) == []


def test_a_failure_keeps_its_image_unless_figures_are_off(box):
    uses = [{"type": "tool_use", "id": "a", "name": "run_code", "input": {"code": f"{showing(png())}\n1 / 0"}}]
    (result,) = MessagesTools(box).dispatch(uses)[0]["content"]
    assert pngs_in(result) == [png()] and not result["is_error"] and "[error]" in result["content"][0]["text"]
    (result,) = MessagesTools(box, figures=False).dispatch(uses)[0]["content"]
    assert pngs_in(result) == [] and result["is_error"]


def test_the_schemas_are_closed_json_schemas(box):
    schemas = {each["name"]: each["input_schema"] for each in MessagesTools(box).schemas}
    assert list(schemas) == TOOL_NAMES
    for schema in schemas.values():
        jsonschema.Draft202012Validator.check_schema(schema)
        assert schema["type"] == "object" and schema["additionalProperties"] is False
        assert "env" not in schema["properties"]


@pytest.mark.parametrize("name", ["openai_chat.py", "openai_responses.py", "anthropic_messages.py"])
def test_the_examples(run_example, name):
    assert SUM_OF_PRIMES in run_example(name)
