from pathlib import Path

import pytest

HERE = Path(__file__).parent


def stdio(name, **keys):
    return {"command": "python", "args": ["-m", name], "upload": [str(HERE / f"{name}.py")], **keys}


def call(box, server, tool, context=None, **params):
    (result,) = box.mcpservers.call_tool([{"tool_name": server, "action_name": tool, "params": params}], context)
    return result


def names(box, context=None):
    return [each["function"]["name"] for each in box.mcpservers.list_tools(context)]


@pytest.fixture
def with_servers(make_box):
    return lambda servers, **keys: make_box(mcp_config={"mcpServers": servers}, **keys)
