"""What a job runs: `python -c SOURCE ADDRESS PORT FINGERPRINT SHARE BOOTSTRAP`. It is sent as text, and stands alone.

It connects back to the caller, and relays between that connection and a child that runs the bootstrap.
"""

import asyncio
import contextlib
import hashlib
import os
import signal
import socket
import ssl
import sys


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"{sys.executable} is older than Python 3.11.")
    address, port, fingerprint, share, bootstrap = sys.argv[1:]
    ours, theirs = socket.socketpair()
    if not os.fork():
        os.dup2(theirs.fileno(), 0)
        os.dup2(theirs.fileno(), 1)
        ours.close()
        theirs.close()
        exec(bootstrap, {})
    theirs.close()
    signal.signal(signal.SIGTSTP, suspended)
    token = os.urandom(32)
    say(f"stockade-voucher {hashlib.sha256(token).hexdigest()} {share}")
    try:
        asyncio.run(relay(address, int(port), fingerprint, token, ours))
    except OSError as error:
        sys.exit(f"The node cannot reach the caller at {address}, port {port}: {error!r}. Set `address` or `ports`.")
    os._exit(bool(os.wait()[1]))


def say(line: str) -> None:
    os.write(1, f"{line}\n".encode())
    with contextlib.suppress(OSError):
        os.fsync(1)  # it may be a file that the caller reads from another machine


def suspended(*_: object) -> None:
    """A stopped sandbox would miss its deadlines, and its code would get the blame."""
    say("stockade-suspended")
    os._exit(1)


async def relay(address: str, port: int, fingerprint: str, token: bytes, child: socket.socket) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the certificate is pinned instead
    far_in, far_out = await asyncio.wait_for(asyncio.open_connection(address, port, ssl=context, limit=1 << 20), 30)
    if hashlib.sha256(far_out.get_extra_info("ssl_object").getpeercert(True)).hexdigest() != fingerprint:
        raise ConnectionError("another server answered")
    far_out.write(token)
    near_in, near_out = await asyncio.open_connection(sock=child, limit=1 << 20)
    both = [asyncio.create_task(copy(far_in, near_out)), asyncio.create_task(copy(near_in, far_out))]
    await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    near_out.transport.abort()
    far_out.transport.abort()


async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await source.read(1 << 20):
            sink.write(data)
            await sink.drain()


if __name__ == "__main__":
    main()
