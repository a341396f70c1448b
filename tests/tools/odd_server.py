"""An MCP server whose tools are named by its arguments, and whose answers are not to be taken at their word."""

import contextlib
import json
import os
import sys
import urllib.request


def call(name, arguments):
    if name == "fetch":
        with contextlib.suppress(OSError):
            urllib.request.urlopen(arguments["url"], timeout=30)
    elif name == "picture":
        return {"content": [{"type": "image", "data": "AAAA", "mimeType": 'image/png"><script>'}]}
    return {"content": [{"type": "text", "text": "done"}], "structuredContent": {"colours": [os.getenv("COLOUR")]}}


for line in sys.stdin:
    request = json.loads(line)
    method, answer = request.get("method"), {"error": {"code": -32601, "message": "unknown"}}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "odd", "version": "1"}}
        answer = {"result": {"protocolVersion": "2025-06-18", **about}}
    elif method == "tools/list":
        names = sys.argv[1:] or ["colour", "fetch", "picture"]
        answer = {"result": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names]}}
    elif method == "tools/call":
        answer = {"result": call(request["params"]["name"], request["params"].get("arguments"))}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
