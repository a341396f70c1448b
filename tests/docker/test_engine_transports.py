import asyncio
import dataclasses
import os
import random
import resource
import shutil
import socket
import ssl
import threading

import pytest
import trustme
from engine_stand_ins import front
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import backends

from stockade import BackendUnavailable, Sandbox
from stockade.backends.docker import attachment
from stockade.backends.docker.attachment import Frames
from stockade.backends.shared.streams import Pump

DATA = random.Random(0).randbytes(2 << 20)


def assert_carries_any_bytes(backend, host):
    with Sandbox(backend=dataclasses.replace(backend, host=host, spares=0)) as box:
        box.files.write("data", DATA)
        assert box.files.read("data") == DATA


def test_tcp(backend):
    with front(backend.host) as server:
        assert_carries_any_bytes(backend, f"tcp://127.0.0.1:{server.server_address[1]}")


def test_tls_with_both_sides_checked(backend, machine, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    ours = authority.issue_cert("client.invalid")
    ours.cert_chain_pems[0].write_to_path(machine / "cert.pem")
    ours.private_key_pem.write_to_path(machine / "key.pem")
    monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
    monkeypatch.setenv("DOCKER_CERT_PATH", str(machine))
    with front(backend.host, context) as server:
        host = f"tcp://127.0.0.1:{server.server_address[1]}"
        trustme.CA().cert_pem.write_to_path(machine / "ca.pem")
        with pytest.raises(BackendUnavailable, match="certificate verify failed"):
            assert_carries_any_bytes(backend, host)
        authority.cert_pem.write_to_path(machine / "ca.pem")
        assert_carries_any_bytes(backend, host)


def test_ssh(machine, monkeypatch):
    """The stand-in for `ssh` runs the far side's command here."""
    backend = backends.require("docker")
    if not shutil.which("docker"):
        backends.skip_unless_it_must_work("there is no `docker` command")
    (machine / "ssh").write_text('#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done\nshift 2\nexec "$@"\n')
    (machine / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{machine}:{os.environ['PATH']}")
    assert_carries_any_bytes(backend, "ssh://ada@far.invalid" + backend.host.removeprefix("unix://"))


def test_a_blocking_pipe_is_carried_both_ways_to_its_end():
    pipe, far = socket.socketpair()
    with attachment.bridge(attachment.carry_pipe, pipe, pipe.close) as ours, far:
        for source, sink in ((ours, far), (far, ours)):
            threading.Thread(target=source.sendall, args=[DATA], daemon=True).start()
            assert sink.recv(len(DATA), socket.MSG_WAITALL) == DATA
        far.close()
        assert ours.recv(1) == b""


def framed(stream, data):
    return bytes([stream, 0, 0, 0]) + len(data).to_bytes(4, "big") + data


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.binary(max_size=40)), max_size=20), st.integers(1, 50))
def test_frames_are_read_however_they_are_cut(parts, step):
    stderr = bytearray()
    frames, data = Frames(stderr.extend), b"".join(framed(*part) for part in parts)
    stdout = b"".join(frames.stdout_in(data[at : at + step]) for at in range(0, len(data), step))
    assert [stdout, stderr] == [b"".join(data for stream, data in parts if stream == n) for n in (1, 2)]


@pytest.mark.parametrize("direction", ["out", "in"])
async def test_a_side_that_does_not_read_holds_the_other_back(direction):
    loop, pump, (near, far) = asyncio.get_running_loop(), Pump(), socket.socketpair()
    far.setblocking(False)
    await pump.splice(near, Frames(pump.keep_stderr).stdout_in, lambda: None)
    with far, pump.stream as stream:
        flood = bytes(16 << 20)
        source, sink, sent = (far, stream, framed(1, flood)) if direction == "out" else (stream, far, flood)
        sending = asyncio.ensure_future(loop.sock_sendall(source, sent))
        assert not (await asyncio.wait([sending], timeout=0.5))[0]
        received = 0
        while received < len(flood):
            received += len(await loop.sock_recv(sink, 1 << 20))
        await sending
        assert received == len(flood)
        pump.close()


async def test_a_container_near_the_soft_limit_on_open_files_raises_it(monkeypatch):
    asked = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8, 100))
    monkeypatch.setattr(resource, "setrlimit", lambda _, limits: asked.append(limits))
    with (pump := Pump()).stream:
        pump.close()
    assert (32, 100) in asked


def test_a_daemon_that_stopped_after_it_was_found_is_named(backend, machine):
    door = machine / "door.sock"
    behind_it = dataclasses.replace(backend, host=f"unix://{door}", spares=0)
    with front(backend.host, path=door):
        Sandbox(backend=behind_it).close()
    with pytest.raises(BackendUnavailable, match=r"does not answer .* Start (Docker|Podman)"):
        Sandbox(backend=behind_it)
