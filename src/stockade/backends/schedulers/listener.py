"""Listens for a job's nodes until they have connected. It admits only a token whose hash the job has printed."""

import asyncio
import contextlib
import errno
import functools
import hashlib
import re
import socket
import ssl
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stockade.backends.shared.streams import keep_from_forks
from stockade.errors import BackendUnavailable
from stockade.protocol import wire

VOUCHER = re.compile(r"stockade-voucher ([0-9a-f]{64}) ([1-9][0-9]{0,6})$", re.MULTILINE)
_TOKEN_SIZE = 32
_MOST_UNVERIFIED = 64
_VERIFY_TIMEOUT = 10


class Identity(NamedTuple):
    context: ssl.SSLContext
    fingerprint: str


class NodeConnection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    share: int  # how many sandboxes its node has room for


@functools.cache
def identity() -> Identity:
    """A key for this process alone. Python's `ssl` cannot make one, and loads one only from a file."""
    kind = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-subj", "/CN=stockade")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    try:
        with tempfile.TemporaryDirectory(prefix="stockade-") as folder:
            command = ["openssl", "req", "-x509", *kind, "-keyout", f"{folder}/key", "-out", f"{folder}/certificate"]
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True)
            context.load_cert_chain(f"{folder}/certificate", f"{folder}/key")
            with open(f"{folder}/certificate") as file:
                return Identity(context, hashlib.sha256(ssl.PEM_cert_to_DER_cert(file.read())).hexdigest())
    except (OSError, subprocess.SubprocessError) as error:
        raise BackendUnavailable(
            f"Cannot make a key for the job's connection: {error}. Check that the `openssl` program is installed."
        ) from error


class JobListener:
    def __init__(
        self, context: ssl.SSLContext, address: str | None, ports: Sequence[int] | None, output: Callable[[], str]
    ) -> None:
        """`output` gives what the job has printed so far."""
        self._context = context
        self._output = output
        self._socket = _listen(address, ports)
        self.port: int = self._socket.getsockname()[1]
        self.nodes: dict[str, NodeConnection] = {}
        self.changed = asyncio.Event()
        self._verifying: set[asyncio.Task[None]] = set()
        self._accepting = asyncio.create_task(self._accept())

    async def close(self) -> None:
        """The nodes that were admitted stay connected."""
        tasks = [self._accepting, *self._verifying]
        for task in tasks:
            task.cancel()
        try:
            await asyncio.wait(tasks)
        finally:
            self._socket.close()

    async def _accept(self) -> None:
        while True:
            if len(self._verifying) >= _MOST_UNVERIFIED:
                await asyncio.wait(self._verifying, return_when=asyncio.FIRST_COMPLETED)
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError:  # it hung up, or we are out of descriptors for the moment
                await asyncio.sleep(0.1)
                continue
            task = asyncio.create_task(self._verify(connection))
            self._verifying.add(task)
            task.add_done_callback(self._verifying.discard)

    async def _verify(self, connection: socket.socket) -> None:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(wire.WINDOW)
        with contextlib.suppress(OSError, EOFError), contextlib.ExitStack() as unless_vouched:
            unless_vouched.callback(connection.close)
            async with asyncio.timeout(_VERIFY_TIMEOUT):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                transport, protocol = await loop.connect_accepted_socket(
                    lambda: asyncio.StreamReaderProtocol(reader), connection, ssl=self._context
                )
                unless_vouched.pop_all()
                unless_vouched.callback(transport.abort)
                digest = hashlib.sha256(await reader.readexactly(_TOKEN_SIZE)).hexdigest()
                pause = 0.002
                while not (share := dict(VOUCHER.findall(self._output())).get(digest)):
                    await asyncio.sleep(pause := min(pause * 2, 0.5))
            if digest not in self.nodes:
                self.nodes[digest] = NodeConnection(
                    reader, asyncio.StreamWriter(transport, protocol, reader, loop), int(share)
                )
                unless_vouched.pop_all()
                self.changed.set()


def _listen(address: str | None, ports: Sequence[int] | None) -> socket.socket:
    both = address is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in (address or "") else socket.AF_INET
    for port in ports or (0,):
        try:
            listener = socket.create_server((address or "", port), family=family, backlog=1024, dualstack_ipv6=both)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                continue
            raise BackendUnavailable(
                f"Cannot listen for the job: {error.strerror}. `address` must be one of this machine's own."
            ) from error
        listener.setblocking(False)
        keep_from_forks(listener)
        return listener
    raise BackendUnavailable("Every port in `ports` is in use. Each job needs one until it has started.")
