"""Waiting on descriptors that asyncio's streams cannot handle: pidfds, and sockets that carry descriptors."""

import asyncio
import socket
from collections.abc import Callable, Sequence

from stockade.guest import descriptors


async def readable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    await _ready(descriptor, loop.add_reader, loop.remove_reader)


async def receive(through: socket.socket, limit: int = 65536) -> tuple[bytes, list[int]]:
    await readable(through.fileno())
    return descriptors.receive(through, limit)


async def send(through: socket.socket, payload: bytes, given: Sequence[int] = ()) -> None:
    """Only one task may wait on a socket at a time."""
    loop = asyncio.get_running_loop()
    while True:
        try:
            return descriptors.send(through, payload, given)
        except BlockingIOError:
            await _ready(through.fileno(), loop.add_writer, loop.remove_writer)


async def _ready(descriptor: int, add: Callable[..., None], remove: Callable[[int], bool]) -> None:
    event = asyncio.Event()
    add(descriptor, event.set)
    try:
        await event.wait()
    finally:
        remove(descriptor)
