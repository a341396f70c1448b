"""Starts `stockade mcp`, and connects the SDK's own client to it."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from stockade import AuditLog
from support import backends
from support.host import eventually, made_up_secret

COMMAND = [sys.executable, "-m", "stockade", "mcp"]
FLAGGED = "import os; os.system('echo ran >> proof')"


class Person:
    """Gives the answers in turn: a form's content, an action's name, or a coroutine function that gives either."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.asked = []

    async def __call__(self, context, params):
        self.asked.append(params.message)
        answer = self.answers.pop(0)
        if callable(answer):
            answer = await answer(params.message)
        if isinstance(answer, dict):
            return types.ElicitResult(action="accept", content=answer)
        return types.ElicitResult(action=answer) if isinstance(answer, str) else answer


def over_stdio(*flags, **settings):
    backends.require("native")
    server = StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], *map(str, flags)], env=dict(os.environ))
    return Client(server, **settings)


class HttpServer(contextlib.AbstractContextManager):
    def __init__(self, folder, *flags):
        backends.require("native")
        self.token, self._log = made_up_secret(), folder / "stderr"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "--http", "--port", "0", *map(str, flags)],
                stderr=log,
                env={**os.environ, "STOCKADE_MCP_TOKEN": self.token},
            )
        eventually(lambda: "Serving" in self.said or self.process.poll() is not None)
        if not (found := re.search(r"Serving MCP at (\S+)", self.said)):
            self.process.kill()
            raise AssertionError(self.said)
        self.url = found[1]

    @property
    def said(self):
        return self._log.read_text()

    @contextlib.asynccontextmanager
    async def client(self, name="test host", **settings):
        headers = {"Authorization": f"Bearer {self.token}"}
        info = types.Implementation(name=name, version="1")
        async with (
            httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
            Client(streamable_http_client(self.url, http_client=http), client_info=info, **settings) as client,
        ):
            yield client

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()


async def said(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


async def until(check):
    assert await asyncio.to_thread(eventually, check)


def records_of(client_name):
    records = list(AuditLog().records())
    own = {each.sandbox for each in records if each.body.get("metadata", {}).get("mcp_client") == client_name}
    return [each for each in records if each.sandbox in own]
