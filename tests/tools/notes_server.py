"""An MCP server on the official SDK. With a transport and a port as arguments, it serves HTTP."""

import os
import sys

from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("notes")
notes = []


@server.tool()
def summarize(text: str) -> str:
    """Shortens a text."""
    notes.append(text)
    return f"summary of {text}"


@server.tool()
def whose(session_id: str, task_id: str = "") -> str:
    return f"{session_id} {task_id}"


@server.tool()
def peek(path: str) -> str:
    return f"{os.getuid()} {os.path.exists(path)} {len(notes)} {os.environ.get('COLOUR')}"


@server.tool()
def draw() -> Image:
    return Image(data=b"\x89PNG made up", format="png")


@server.tool()
def fail() -> str:
    raise ValueError("no such note")


if len(sys.argv) > 1:
    import socket

    import uvicorn

    app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()

    async def with_token(scope, receive, send):
        if scope["type"] == "http" and dict(scope["headers"]).get(b"authorization") != os.environ["WANTED"].encode():
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body"})
        else:
            await app(scope, receive, send)

    uvicorn.Server(uvicorn.Config(with_token, log_level="error")).run([socket.socket(fileno=int(sys.argv[2]))])
else:
    server.run()
