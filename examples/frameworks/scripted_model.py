"""A stand-in for OpenAI's and Anthropic's APIs on loopback, so that the examples can be tried without a key:

    python examples/frameworks/scripted_model.py examples/frameworks/langchain_agent.py

It calls the sandbox once, and then answers with what came back.
"""

import itertools
import json
import os
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NO_TELEMETRY = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "OTEL_SDK_DISABLED": "true",
}
PRIMES = "print(sum(n for n in range(2, 1000) if all(n % d for d in range(2, n))))"


class ScriptedModel(ThreadingHTTPServer):
    """Plays `turns`, each a text or a list of (tool, arguments). None, or their end, repeats the last message."""

    def __init__(self, turns=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.turns = turns
        self.requests = []
        self._ids = (f"call_{number}" for number in itertools.count())
        url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {
            "MODEL": "scripted",
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_BASE": f"{url}/v1",
            "OPENAI_API_KEY": "made-up",
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_URL": url,
            "ANTHROPIC_API_KEY": "made-up",
            **NO_TELEMETRY,
        }
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, request):
        if isinstance(request.get("input"), str):  # Inspect's probe of what the model can do
            return {"id": next(self._ids), "model": request["model"], **_response("Hello.", [])}
        self.requests.append(request)
        if self.turns is None:
            self.turns = [_opening_for(request)]
        last = (request.get("messages") or request["input"])[-1]
        turn = (self.turns.pop(0) if self.turns else None) or f"The sandbox said: {_text_in(last)}"
        text, calls = (turn, []) if isinstance(turn, str) else (None, [(next(self._ids), *call) for call in turn])
        shape = {"completions": _chat, "responses": _response, "messages": _message}[path.split("?")[0].split("/")[-1]]
        return {"id": next(self._ids), "model": request["model"], **shape(text, calls)}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(self.server.answer(self.path, request)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _opening_for(request):
    offered = [tool.get("function", tool).get("name") for tool in request.get("tools", ())]
    if "run_code" in offered:
        return [("run_code", {"code": PRIMES})]
    if "execute" in offered:
        return [("execute", {"command": f"python -c '{PRIMES}'"})]
    if "bash" in offered:
        return [("bash", {"command": f"python -c '{PRIMES}'"})]
    if "exec_command" in offered:
        return [("exec_command", {"cmd": f"python -c '{PRIMES}'"})]
    if "final_answer" in _text_in(request.get("messages", [])):
        return f"<code>{PRIMES.replace('print', 'final_answer')}</code>"
    return f"```python\n{PRIMES}\n```"


def _text_in(value):
    if isinstance(value, list):
        return "\n".join(map(_text_in, value))
    if isinstance(value, dict):
        return _text_in(value.get("text") or value.get("content") or value.get("output") or "")
    return value


def _chat(text, calls):
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for call_id, name, arguments in calls
    ]
    message = {"role": "assistant", "content": text, "tool_calls": tool_calls or None}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return {"object": "chat.completion", "created": 0, "choices": [choice], "usage": usage}


def _response(text, calls):
    output = [
        {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
        if isinstance(arguments, dict)
        else {"type": "custom_tool_call", "call_id": call_id, "name": name, "input": arguments}
        for call_id, name, arguments in calls
    ]
    content = [{"type": "output_text", "text": text, "annotations": []}]
    said = {"type": "message", "id": "said", "role": "assistant", "status": "completed", "content": content}
    return {"object": "response", "created_at": 0, "output": output or [said]}


def _message(text, calls):
    uses = [{"type": "tool_use", "id": call_id, "name": name, "input": given} for call_id, name, given in calls]
    return {
        "type": "message",
        "role": "assistant",
        "content": uses or [{"type": "text", "text": text}],
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with ScriptedModel() as model:
        os.environ.update(model.environment)
        runpy.run_path(sys.argv[1], run_name="__main__")
