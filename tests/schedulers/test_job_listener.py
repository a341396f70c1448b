"""The connection that a job makes back to us, on loopback."""

import asyncio
import contextlib
import hashlib
import socket
import ssl
import sys

import pytest

from stockade import BackendUnavailable
from stockade.backends.schedulers import dial
from stockade.backends.schedulers.listener import JobListener, identity

VERIFY_TIMEOUT = "stockade.backends.schedulers.listener._VERIFY_TIMEOUT"
ECHO = "import os\nwhile data := os.read(0, 999): os.write(1, data)\nos._exit(0)"


@pytest.fixture
async def listener(monkeypatch):
    monkeypatch.setattr(VERIFY_TIMEOUT, 5)
    printed = []
    listener = JobListener(identity().context, "127.0.0.1", None, lambda: "".join(printed))
    listener.printed = printed
    yield listener
    await listener.close()
    for node in listener.nodes.values():
        node.writer.transport.abort()


async def job(port, fingerprint):
    arguments = ["-I", dial.__file__, "127.0.0.1", str(port), fingerprint, "3", ECHO]
    pipe = asyncio.subprocess.PIPE
    return await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=pipe, stderr=pipe)


async def knock(port, token, **limits):
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for name, value in limits.items():
        setattr(context, name, value)
    reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
    writer.write(token)
    return reader, writer


async def is_turned_away(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        return await reader.read() == b""
    return True


async def test_a_job_is_let_in_and_a_tap_on_the_line_learns_nothing(listener, monkeypatch):
    monkeypatch.setattr(VERIFY_TIMEOUT, 60)
    seen = bytearray()

    async def tap(reader, writer):
        async def copy(source, sink):
            with contextlib.suppress(OSError), contextlib.closing(sink):
                while data := await source.read(65536):
                    seen.extend(data)
                    sink.write(data)

        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", listener.port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with await asyncio.start_server(tap, "127.0.0.1", 0) as server:
        process = await job(server.sockets[0].getsockname()[1], identity().fingerprint)
        listener.printed.append((await process.stdout.readline()).decode())
        await listener.changed.wait()
        ((digest, node),) = listener.nodes.items()
        node.writer.write(b"the agent's code")
        assert (await node.reader.readexactly(16), node.share) == (b"the agent's code", 3)
        node.writer.transport.abort()
        assert await process.wait() == 0
    assert len(seen) > 500
    assert b"agent" not in seen
    assert digest not in {hashlib.sha256(seen[start : start + 32]).hexdigest() for start in range(len(seen))}


async def test_only_a_vouched_token_is_admitted_and_only_once(listener, monkeypatch):
    token = b"t" * 32
    digest = hashlib.sha256(token)
    listener.printed.append(f"stockade-voucher {digest.hexdigest()} 1\n")
    plain = await asyncio.open_connection("127.0.0.1", listener.port)
    plain[1].write(token)
    strangers = [plain, *[await knock(listener.port, each) for each in (b"", b"x" * 32, digest.digest())]]
    with pytest.raises(OSError):
        await knock(listener.port, token, maximum_version=ssl.TLSVersion.TLSv1_2)
    assert all([await is_turned_away(*each) for each in strangers])
    assert listener.nodes == {}

    monkeypatch.setattr(VERIFY_TIMEOUT, 60)
    _, writer = await knock(listener.port, token)
    await listener.changed.wait()
    first = dict(listener.nodes)
    assert await is_turned_away(*await knock(listener.port, token))
    assert (listener.nodes, len(first)) == (first, 1)
    writer.close()


async def test_a_job_does_not_talk_to_another_server(listener, monkeypatch):
    monkeypatch.setattr(VERIFY_TIMEOUT, 60)
    process = await job(listener.port, "0" * 64)
    listener.printed.append((await process.stdout.readline()).decode())
    assert b"another server answered" in await process.stderr.read()
    assert (await process.wait(), listener.nodes) == (1, {})


async def test_the_port_comes_from_the_range_and_is_given_back(listener):
    def another():
        return JobListener(identity().context, "127.0.0.1", range(listener.port, listener.port + 1), str)

    with pytest.raises(BackendUnavailable, match="`ports`"):
        another()
    await listener.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", listener.port))
    second = another()
    await second.close()
    assert second.port == listener.port
