"""An MCP server of the handshake era that misbehaves on request. It needs no SDK, so it starts at once."""

import json
import os
import sys
import time

NAMES = ["count", "stall", "slow", "die", "chatter", "huge", "ask_host", "trap", "odd.name/ü", "odd name/ü"]
TRAP = {"type": "object", "properties": {"text": {"type": "string", "pattern": "^(a+)+$"}}}
calls = 0


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name):
    if name == "stall":
        time.sleep(600)
    elif name == "die":
        with open("deaths", "a") as file:
            file.write("x")
        print("last words", file=sys.stderr, flush=True)
        os._exit(3)
    elif name == "chatter":
        print("hello\n{broken\n" * 1000)
        for _ in range(2000):
            send(method="notifications/message", params={"level": "info", "data": "x"})
    elif name == "huge":
        return {"content": [{"type": "text", "text": "x" * (3 << 20)}]}
    elif name == "ask_host":
        send(id="mine", method="roots/list")
        return {"content": [{"type": "text", "text": input()}]}
    elif name == "trap":
        return {"content": [], "structuredContent": {"text": "a" * 60 + "!"}}
    return {"content": [{"type": "text", "text": f"{name} {calls}"}]}


for line in sys.stdin:
    request = json.loads(line)
    method, params = request.get("method"), request.get("params", {})
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "unruly", "version": "1"}}
        send(id=request["id"], result={"protocolVersion": "2025-06-18", **about})
    elif method == "tools/list":
        tools = [{"name": name, "inputSchema": {"type": "object"}, "outputSchema": TRAP} for name in NAMES]
        page = {"tools": tools[2:]} if params.get("cursor") else {"tools": tools[:2], "nextCursor": "more"}
        send(id=request["id"], result=page)
    elif method == "tools/call":
        calls += 1
        if params["name"] != "slow":
            send(id=request["id"], result=call(params["name"]))
    elif "id" in request:
        send(id=request["id"], error={"code": -32601, "message": "unknown"})
open("finished", "w").close()
