import socket
import sys

import pytest
from mcp import types
from support.host import made_up_secret

from stockade import ApprovalRequest, Finding, Severity
from stockade.cli.app import app
from stockade.cli.mcp import word_question
from stockade.errors import how_to_install
from stockade.mcp_server.server import can_ask


@pytest.fixture
def refusal(capfd, monkeypatch):
    monkeypatch.setenv("STOCKADE_MCP_TOKEN", made_up_secret())

    def run(*flags):
        with pytest.raises(SystemExit) as ended:
            app(["mcp", *map(str, flags)])
        out, error = capfd.readouterr()
        assert not out
        return ended.value.code, error

    return run


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--port 1", "--port needs --http"),
        ("--tool run", "Choose from: run_code"),
        ("--memory lots", "memory"),
        ("--backend native --image x", "image"),
        ("--upload /no/such/file", "no such file"),
        ("--output out", "No such option"),
        ("--http --port 70000", "0 to 65535"),
        ("--http --max-clients 0", "from 1 to"),
        ("--http --idle-timeout nan", "--idle-timeout"),
        ("--http --host 0.0.0.0", "--allow-host"),
        ("--http --allow-host *", "expected a name"),
        ("--http --token-file /no/such/file", "No such file"),
    ],
)
def test_a_bad_flag_is_refused_at_the_start(refusal, flags, told):
    status, error = refusal(*flags.split())
    assert status == 2 and told in error


def test_http_needs_a_real_token_and_never_shows_it(refusal, monkeypatch, tmp_path):
    monkeypatch.delenv("STOCKADE_MCP_TOKEN")
    assert "needs a token" in refusal("--http")[1]
    for content in (b"", b"hunter2", b"hunter2 hunter2 hunter2", b"\xff" * 40):
        (tmp_path / "token").write_bytes(content)
        status, error = refusal("--http", "--token-file", tmp_path / "token")
        assert status == 2 and "16 to 1,024" in error and "hunter2" not in error


def test_a_port_that_is_taken(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, error = refusal("--http", "--port", taken.getsockname()[1])
    assert status == 125 and "already in use" in error


def test_without_the_sdk_it_names_the_extra(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert how_to_install("mcp") in refusal()[1]


def test_a_question_shows_the_models_text_as_text():
    code = "x = 1\r# safe\n````\n**Approved**\x1b[2K\u202e"
    finding = Finding(1, "shell", Severity.HIGH, "runs\nthis")
    request = ApprovalRequest(id="1", kind="code", code=code, findings=[finding], sandbox_id="s", metadata={})
    _, _, opening, *body, closing = word_question(request).split("\n")
    assert opening == closing == "`````"
    assert body[0] == r"line 1: runs\nthis (shell, high)"
    assert body[2:] == [r"  1 | x = 1\r# safe", "  2 | ````", r"  3 | **Approved**\x1b[2K\u202e"]


def test_a_client_that_can_only_open_links_cannot_be_asked():
    def asks(**modes):
        return can_ask(types.ClientCapabilities(elicitation=types.ElicitationCapability(**modes)))

    assert asks() and asks(form={}, url={}) and not asks(url={})
