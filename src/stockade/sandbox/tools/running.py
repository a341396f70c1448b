"""Starts a set's servers on demand, and carries admitted requests to them within their time limits."""

import asyncio
import functools
import importlib
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from stockade import runtime
from stockade.gate.gate import Permit
from stockade.sandbox.session import Session
from stockade.sandbox.tools.config import ServerConfig
from stockade.sandbox.tools.masking import Secrets
from stockade.sandbox.tools.model import Server, ToolFailure, describe

T = TypeVar("T")

_DENIALS_TOLD = 5


class RunningServers:
    def __init__(self, session: Session, configs: Mapping[str, ServerConfig], secrets: Secrets) -> None:
        self._session = session
        self._configs = configs
        self._secrets = secrets
        self._connected: dict[str, Server] = {}
        # Out of the session's reach: a function may refer to the sandbox, which could then never be collected.
        self._functions: dict[str, Server] = {}
        self.close = functools.partial(_close_all, self._connected)
        if configs:
            session.dependants.append(self.close)

    async def ask(self, name: str, permit: Permit, request: Callable[[Server], Awaitable[T]]) -> T:
        config = self._configs[name]
        kept = self._functions if config.kind == "function_tool" else self._connected
        limit = config.timeout or self._session.policy.timeout
        deadline = asyncio.timeout(None)
        server = None
        try:
            server = kept.get(name) or kept.setdefault(name, await self._make(config))
            await server.connect()
            await self._session.gate()  # nothing is sent in the name of a sandbox that has ended
            if kept.get(name) is not server:
                raise ToolFailure("The servers were closed.")
            async with deadline:
                deadline.reschedule(asyncio.get_running_loop().time() + limit)
                return await request(server)
        except Exception as error:
            if server and deadline.expired():
                server.missed_deadline()
                problem = f"{name} did not answer within its time limit of {limit:g} s."
            else:
                await self._session.gate()  # if the sandbox has ended, that is the cause
                problem = describe(error)
            raise ToolFailure(self._secrets.masked(problem + self.refusals(name, permit))) from None
        finally:
            if server and kept.get(name) is not server:  # it may have connected since it was closed
                runtime.current().spawn(server.close())

    def refusals(self, name: str, permit: Permit) -> str:
        """Lines about the connections that were refused meanwhile, which a server may not own up to."""
        denials = permit.denials if self._configs[name].kind == "stdio" else []
        return "".join(f"\n[refused] {denial}" for denial in denials[:_DENIALS_TOLD])

    async def _make(self, config: ServerConfig) -> Server:
        # The SDK takes about a second to import, which no other sandbox should wait for.
        kinds = await runtime.in_thread(lambda: importlib.import_module("stockade.sandbox.tools.kinds"))
        await self._session.gate()  # if the sandbox has ended, nobody would close it
        server: Server = kinds.make(self._session, config)
        return server


async def _close_all(servers: dict[str, Server]) -> None:
    closing = [server.close() for server in servers.values()]
    servers.clear()
    await asyncio.gather(*closing)
