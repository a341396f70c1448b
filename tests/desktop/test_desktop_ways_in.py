"""The example loop, the page's example, `stockade mcp --desktop` and the benchmark's rows."""

import base64
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from support.host import eventually
from support.mcp_hosts import COMMAND, HttpServer

from desktop import pages
from desktop.pages import BUTTON, FIELD, GREEN, MARGIN, picture
from stockade import Policy
from stockade.backends.shared import desktops
from stockade.bench import workloads as bench
from stockade.bench.report import Scale

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.usefixtures("desktop")  # which skips where there can be none


class ScriptedModel(BaseHTTPRequestHandler):
    """Stands in for the Messages API."""

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        calls = self.server.turns.pop(0)
        content = [
            {"type": "tool_use", "id": f"call_{index}", "toolset_name": "computer", "name": name, "input": given}
            for index, (name, given) in enumerate(calls)
        ]
        body = json.dumps({"role": "assistant", "content": content or [{"type": "text", "text": "Sent."}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_the_example_loop(site):
    with HTTPServer(("127.0.0.1", 0), ScriptedModel) as model:
        model.requests, model.turns = [], [
            [("screenshot", {}), ("left_click", {"coordinate": [9999, 0]}), ("type", {"text": "never"})],
            [("left_click", {"coordinate": FIELD}), ("type", {"text": "é語"}), ("key", {"text": "Tab Return"})],
            [("wait", {"duration": 0}), ("screenshot", {})],
            [],
        ]  # fmt: skip
        threading.Thread(target=model.serve_forever, args=[0.02], daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("ANTHROPIC_")}
        env |= {"ANTHROPIC_API_KEY": "made-up", "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{model.server_port}"}
        command = [sys.executable, ROOT / "examples/computer_use.py", "Send it", f"{site.url}/form", site.target]
        done = subprocess.run(command, env={**env, "no_proxy": "*"}, capture_output=True, text=True)
        model.shutdown()
    assert done.stdout.startswith("Watch, or take control: http://127.0.0.1:"), done.stderr
    assert done.stdout.endswith("Sent.\n"), done.stderr
    seen, refused, skipped = model.requests[1]["messages"][-1]["content"]
    assert picture(base64.b64decode(seen["content"][1]["source"]["data"])).getpixel(MARGIN) == GREEN
    assert "on the screen" in refused["content"] and refused["is_error"] and skipped["is_error"]
    assert eventually(lambda: pages.submissions(site)[-1:] == ["é語"])


def test_the_pages_example_runs_and_its_install_command_is_current():
    page = (ROOT / "docs/desktop.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    done = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
    assert "Crème brûlée 日本語 - Chromium" in done.stdout, done.stderr
    assert desktops.INSTALL in page


async def test_mcp(site, tmp_path):
    with HttpServer(tmp_path, "--desktop", "--size", "1280x900", "--watch", "--allow-domain", site.target) as server:
        async with server.client() as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert {"computer", "open_url", "launch", "run_code"} <= tools.keys()
            assert len(tools["computer"].input_schema["properties"]["action"]["enum"]) == 17
            assert "1278x899" in tools["computer"].description and "2 GiB" in tools["run_code"].description

            results = [await client.call_tool("open_url", {"url": f"{site.url}/form"})]
            for action in (
                {"action": "left_click", "coordinate": FIELD},
                {"action": "type", "text": "by MCP ü語"},
                {"action": "left_click", "coordinate": BUTTON, "text": None},
            ):
                results.append(await client.call_tool("computer", action))
            screens = [picture(base64.b64decode(each.content[1].data)) for each in results]
            assert {each.size for each in screens} == {(1278, 899)} and screens[0].getpixel(MARGIN) == GREEN
            assert eventually(lambda: pages.submissions(site)[-1:] == ["by MCP ü語"])

            refused = await client.call_tool("computer", {"action": "mouse_move", "coordinate": [1278, 0]})
            assert refused.is_error and "x from 0 to 1277" in refused.content[0].text
            assert "not found" in (await client.call_tool("launch", {"command": "no-such-program"})).content[0].text
        (token,) = re.findall(r"http://127\.0\.0\.1:\d+/([\w-]{43})/", server.said)
        assert token not in str(results)


@pytest.mark.parametrize(
    ("flags", "message"), [(["--watch"], "only with --desktop"), (["--desktop", "--size", "big"], "WIDTHxHEIGHT")]
)
def test_bad_mcp_flags(flags, message):
    done = subprocess.run([*COMMAND, *flags], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode and message in done.stderr


def test_the_benchmark_measures_actions_that_really_happen():
    scale = Scale(rounds=1, batch_seconds=0, open_sandboxes=0, file_mebibytes=0)
    measured = bench.per_action(Policy(), scale)
    assert measured.figure > 0 and measured.peers[0].name == "xdotool" and "a screenshot" in measured.note
