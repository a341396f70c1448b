"""Offers the engine at a loopback port on Docker Desktop's named pipe, while a command runs. For Wine.

python pipe_relay.py PORT PYTHON_ARGUMENT...
"""

import asyncio
import contextlib
import sys


async def copy(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()


async def relay(reader, writer):
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", sys.argv[1])
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


async def main():
    loop = asyncio.get_running_loop()
    await loop.start_serving_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), relay), r"\\.\pipe\docker_engine"
    )
    return await (await asyncio.create_subprocess_exec(sys.executable, *sys.argv[2:])).wait()


sys.exit(asyncio.run(main()))
