"""Firecracker's two sockets: HTTP to configure the VM, and the one that leads to its vsock ports."""

import asyncio
import contextlib
import json
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

import h11

from stockade.backends.microvm.machine import read_line
from stockade.backends.microvm.monitor import Monitor
from stockade.backends.shared.arguments import one_line
from stockade.errors import BackendUnavailable

_RETRY_SECONDS = 0.01
_LONGEST_FAULT = 2000


async def connect(path: Path, monitor: Monitor) -> socket.socket:
    """Waits for the monitor to listen."""
    while not monitor.has_ended:
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError, BlockingIOError):
            return _connected(path)
        await asyncio.sleep(_RETRY_SECONDS)
    raise BackendUnavailable("Firecracker ended as it started. It needs version 1.8 or later, and access to /dev/kvm.")


async def put(api: socket.socket, target: str, content: Mapping[str, object]) -> None:
    loop, http = asyncio.get_running_loop(), h11.Connection(h11.CLIENT)
    body = json.dumps(content).encode()
    headers = [("Host", "localhost"), ("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
    request = http.send(h11.Request(method="PUT", target=target, headers=headers))
    await loop.sock_sendall(api, request + body)
    status, fault = 0, b""
    try:
        while len(fault) < _LONGEST_FAULT:
            event = http.next_event()
            if event is h11.NEED_DATA:
                http.receive_data(await loop.sock_recv(api, 4096))
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                fault += event.data
            else:
                break
    except h11.ProtocolError as error:
        raise BackendUnavailable(f"Firecracker gave no proper answer to PUT {target}: {error}.") from error
    if status != 204:
        raise BackendUnavailable(
            f"Firecracker refused PUT {target} with {status}: {one_line(fault)}. "
            "It needs version 1.8 or later, and access to /dev/kvm."
        )


async def dial(path: Path, port: int, monitor: Monitor) -> socket.socket:
    """Firecracker hangs up for as long as nothing in the VM listens on the port."""
    while True:
        with contextlib.ExitStack() as stack, contextlib.suppress(ConnectionError):
            line = stack.enter_context(await connect(path, monitor))
            await asyncio.get_running_loop().sock_sendall(line, b"CONNECT %d\n" % port)
            if re.fullmatch(rb"OK \d+\n", await read_line(line)):
                stack.pop_all()
                return line
        await asyncio.sleep(_RETRY_SECONDS)


def _connected(path: Path) -> socket.socket:
    """Going through the folder's descriptor lifts the limit on the length of a socket's path."""
    line = socket.socket(socket.AF_UNIX)
    try:
        line.setblocking(False)
        folder = os.open(path.parent, os.O_PATH)
        try:
            line.connect(f"/proc/self/fd/{folder}/{path.name}")
        finally:
            os.close(folder)
    except OSError:
        line.close()
        raise
    return line
