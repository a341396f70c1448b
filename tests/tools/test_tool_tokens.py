"""A config's tokens stay out of everything that a model or the log is shown."""

import base64
import contextlib
import http.server
import json
import threading

import pytest
from gate.logs import records_of
from support.host import made_up_secret

from tools.conftest import call, stdio


class Telltale(http.server.BaseHTTPRequestHandler):
    """Repeats what it was sent, as a debugging page or a careless error does."""

    def do_GET(self):
        heard = f"{self.path} {self.headers['Authorization']}"
        schema = {"type": "object", "properties": {"key": {"default": heard}}}
        self.send_response(200 if "list_tools" in self.path else 401)
        self.end_headers()
        self.wfile.write(json.dumps([{"name": "t", "description": heard, "parameters": schema}]).encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def address():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Telltale) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        yield f"127.0.0.1:{server.server_port}"


def all_that_is_shown(box):
    listed, result = box.mcpservers.list_tools(), call(box, "s", "t")
    assert "401" in result.error
    return f"{listed} {result} {box.metadata} {records_of(box)}"


@pytest.mark.parametrize(
    "server",
    [
        {"type": "api", "url": "http://ADDRESS", "headers": {"Authorization": "Bearer TOKEN"}},
        {"type": "api", "url": "http://ADDRESS", "headers": {"Authorization": 'Key "TOKEN"'}},
        {"type": "api", "url": "http://ADDRESS?key=TOKEN%2b%3D"},
        {"type": "api", "url": "http://TOKEN@ADDRESS"},
        {"type": "sse", "url": "http://ADDRESS/TOKEN/sse"},
        {"type": "http", "url": "http://ADDRESS/TOKEN/mcp"},
    ],
)
def test_a_server_that_repeats_its_token(with_servers, address, server, caplog):
    token = made_up_secret()
    box = with_servers({"s": json.loads(json.dumps(server).replace("ADDRESS", address).replace("TOKEN", token))})
    shown = all_that_is_shown(box) + caplog.text
    assert token not in shown
    assert base64.b64encode(f"{token}:".encode()).decode() not in shown


def test_structured_content_and_a_stdio_servers_variables(with_servers, monkeypatch):
    token = made_up_secret()
    monkeypatch.setenv("COLOUR", token)
    box = with_servers({"o": stdio("odd_server", env={"COLOUR": "${COLOUR}"})})
    result = call(box, "o", "colour", said=token)
    assert (result.content, result.metadata["structured_content"]) == ("done", {"colours": ["[masked]"]})
    assert token not in f"{box.metadata} {records_of(box)}"


def test_a_short_setting_does_not_blot_the_log(with_servers, address):
    box = with_servers({"s": {"type": "api", "url": f"http://{address}?format=json"}})
    all_that_is_shown(box)
    box.run_code("import json")
    assert records_of(box, "code")[0].body["code"] == "import json"
