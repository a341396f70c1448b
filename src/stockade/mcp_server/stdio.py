"""Serves the one client that started this process."""

import asyncio
import contextlib
import signal

from mcp.server.stdio import stdio_server

from stockade.mcp_server.clients import Clients
from stockade.mcp_server.offer import Offer
from stockade.mcp_server.server import make_server


async def serve(offer: Offer) -> None:
    clients, loop = Clients(offer), asyncio.get_running_loop()
    server = make_server(clients, lambda _: "stdio")
    endings = []

    async def end_by(number: signal.Signals) -> None:
        # The SDK reads stdin on a thread that cannot be cancelled, so the signal itself has to end the process.
        signal.signal(number, signal.SIG_DFL)
        await clients.close()
        signal.raise_signal(number)

    def on_signal(number: signal.Signals) -> None:
        endings.append(loop.create_task(end_by(number)))

    with contextlib.suppress(NotImplementedError):  # Windows
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, on_signal, number)
    try:
        async with stdio_server() as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())
    except* BrokenPipeError:
        pass  # the client has gone
    finally:
        await clients.close()
