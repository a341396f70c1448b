import json

import pytest

from stockade import AsyncSandbox, Context, InvalidArgument
from stockade.sandbox.tools import config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_other_hosts_write_it(tmp_path, encoding):
    servers = {
        "café": {"command": "python", "args": ["notes.py"], "upload": ["notes.py"], "autoApprove": []},
        "off": {"command": "x", "disabled": True},
        "old": {"url": "https://tools.invalid/sse"},
        "new": {"type": "streamableHttp", "url": "https://tools.invalid/${NOT_SET_HERE:-mcp}"},
    }
    text = json.dumps({"theme": "dark", "mcpServers": servers}, ensure_ascii=False)
    (tmp_path / "mcp.json").write_text(text, encoding)
    read = config.read(tmp_path / "mcp.json")
    assert {name: each.kind for name, each in read.items()} == {"café": "stdio", "old": "sse", "new": "http"}
    assert (read["café"].upload, read["new"].url) == ([str(tmp_path / "notes.py")], "https://tools.invalid/mcp")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"mcpServers": {"f": {"type": "function_tool", "tools": ["os.system"]}}}', "only from Python"),
        ('{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' twice"),
        ('{"mcpServers": {"a": {"command": "x",}}}', "line 1 column"),
        ('{"mcpServers": {"a": {"comand": "x"}}}', "command"),
        ('{"mcpServers": {"a": {"command": "x", "args": "-v"}}}', "args must be a list"),
        ('{"mcpServers": {"a__b": {"command": "x"}}}', "Rename"),
        ('{"mcpServers": {"a": {"type": "ws", "url": "ws://tools.invalid"}}}', "type must be one of"),
        ('{"mcpServers": {"a": {"url": "file:///etc/passwd"}}}', "http://"),
        ('{"mcpServers": {"a": {"url": "http://tools.invalid", "headers": {"A": "b\\nC: d"}}}}', "one line"),
        ('{"mcpServers": {"a": {"url": "http://tools.invalid/${NOT_SET_HERE}"}}}', "NOT_SET_HERE is not set"),
        ('{"a": {"command": "x"}}', "mcpServers"),
        pytest.param(" " * (2 << 20), "over 1", id="huge"),
        pytest.param("[" * 100_000, "not a JSON config", id="deep"),
    ],
)
def test_a_bad_file_is_refused_before_anything_starts(tmp_path, text, problem):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(InvalidArgument, match=problem):
        AsyncSandbox(mcp_config=str(tmp_path / "mcp.json"))


def test_a_string_is_not_taken_for_a_list_of_tools():
    with pytest.raises(InvalidArgument, match="blocked_tools"):
        Context(blocked_tools="notes__delete")
