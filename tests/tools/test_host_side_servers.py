import asyncio
import functools
import http.server
import json
import socket
import subprocess
import sys
import threading
from datetime import date

import pytest
from gate.logs import records_of
from support.host import made_up_secret

from stockade import Context, LocalSandbox, ToolImage
from tools.conftest import HERE, call, names


@pytest.mark.parametrize(("kind", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
def test_a_remote_server_is_called_from_the_host(with_servers, monkeypatch, kind, path):
    token = made_up_secret()
    monkeypatch.setenv("NOTES_TOKEN", token)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/{path}"
        command = [sys.executable, HERE / "notes_server.py", kind, str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], env={"WANTED": f"Bearer {token}"})
    try:
        headers = {"Authorization": "Bearer ${NOTES_TOKEN}"}
        box = with_servers({"notes": {"url": url, "headers": headers}, "stranger": {"type": kind, "url": url}})
        assert {name.split("__")[0] for name in names(box)} == {"notes"}
        assert call(box, "notes", "whose", Context("s", "t"), session_id="x").content == "s t"
        assert call(box, "notes", "summarize", text=token).content == "summary of [masked]"
        assert token not in box.commands.run("env; cat /proc/*/environ").stdout + str(records_of(box))
    finally:
        server.kill()
        server.wait()
    assert not call(box, "notes", "summarize", text="hi").success
    assert box.run_code("1").text == "1"


class Api(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        listed = [{"name": name} for name in ("broken", "moved", "huge", "chart")]
        schema = {"type": "object", "properties": {"task_id": {"type": "string"}}}
        self.answer(
            200, json.dumps([*listed, {"type": "function", "function": {"name": "echo", "parameters": schema}}])
        )

    def do_POST(self):
        self.server.posts.append(self.path)
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        status, text, *headers = {
            "/v1/echo": (200, body),
            "/v1/broken": (503, f"refused {self.headers['X-Key']}"),
            "/v1/moved": (307, "", ("Location", "/v1/echo")),
            "/v1/huge": (200, "x" * 20_000),
            "/v1/chart": (200, "pixels", ("Content-Type", "image/png")),
        }[self.path]
        self.answer(status, text, *headers)

    def answer(self, status, text, *headers):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def test_a_plain_api(with_servers):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.posts = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1/"
        box = with_servers({"a": {"type": "api", "url": url, "headers": {"X-Key": made_up_secret()}}}, max_output=9000)
        assert json.loads(call(box, "a", "echo", Context("s", "t"), n=1).content) == {"n": 1, "task_id": "t"}
        assert call(box, "a", "broken").error == "HTTP 503: refused [masked]"
        assert call(box, "a", "moved").error == "HTTP 307"
        assert "`max_output`" in call(box, "a", "huge").error
        assert call(box, "a", "chart").images == [ToolImage(b"pixels")]
        assert "has no tool" in call(box, "a", "../admin").error
        server.shutdown()
    assert server.posts == [f"/v1/{name}" for name in ("echo", "broken", "moved", "huge", "chart")]


async def test_host_functions(backend):
    loop, release = asyncio.get_running_loop(), threading.Event()

    def book(day: date, /, nights: int = 1, *, session_id: str, token: str) -> dict:
        """Books a room."""
        return {"day": day, "weekday": day.weekday(), "nights": nights, "for": session_id, "paid": token == "made up"}

    async def where():
        return asyncio.get_running_loop() is loop

    def hang():
        release.wait(60)

    def fail():
        raise KeyError("room")

    def leave():
        sys.exit()

    tools = [functools.partial(book, token="made up"), where, fail, leave]
    servers = {"f": {"tools": tools, "timeout": 30}, "h": {"tools": [hang]}}
    servers = {name: {"type": "function_tool", **keys} for name, keys in servers.items()}
    sandbox = LocalSandbox(timeout=1, mcp_config={"mcpServers": servers})
    function = (await sandbox.mcpservers.list_tools())[0]["function"]
    assert (function["name"], function["description"]) == ("f__book", "Books a room.")
    assert function["parameters"]["required"] == ["day", "session_id"]
    assert function["parameters"]["properties"]["nights"]["type"] == "integer"
    actions = [
        {"tool_name": "f__book", "params": {"day": "2030-01-01", "session_id": "x"}},
        {"tool_name": "f__book", "params": {"day": "soon", "token": "mine"}},
        *({"tool_name": name} for name in ("h__hang", "f__fail", "f__leave", "f__where")),
    ]
    booked, bad, hung, failed, left, found = await sandbox.mcpservers.call_tool(actions, session_id="s")
    release.set()
    await sandbox.cleanup()
    assert json.loads(booked.content) == {"day": "2030-01-01", "weekday": 1, "nights": 1, "for": "s", "paid": True}
    assert "day: " in bad.error
    assert "token: " in bad.error
    assert "time limit" in hung.error
    assert (failed.error, left.success, found.content) == ("KeyError: 'room'", False, "true")
