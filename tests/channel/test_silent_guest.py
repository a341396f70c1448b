"""No call waits for ever on a guest that says nothing, or next to nothing."""

import asyncio
import io
import threading

import pytest
from scripted_guest import ENDING, ScriptedBackend, deaf, sends, silent
from support.effort import allowances
from support.host import TIMEOUT

from stockade import AsyncSandbox, BackendUnavailable, SandboxClosed
from stockade.protocol import wire
from stockade.protocol.channel import Channel

pytestmark = pytest.mark.usefixtures("impatient")


def trickles(kind, payload):
    def handler(guest, request):
        while not guest.destroyed.wait(0.01):
            guest.send(kind, request, payload)

    return handler


def trickles_one_frame(guest, request):
    guest.send_raw(wire.HEADER.pack(wire.END, request.stream, 100_000))
    while not guest.destroyed.wait(0.01):
        guest.send_raw(b" ")


def test_silence_at_the_start(scripted, monkeypatch):
    monkeypatch.setattr(Channel, "timeout", 0.25)
    with pytest.raises(BackendUnavailable, match="unresponsive"):
        scripted({"start": silent})


def test_silence_in_a_cell_is_its_timeout_and_keeps_its_output(scripted):
    for seconds in allowances(0.2):
        box = scripted({"cell": sends((wire.DATA, b"so far"))})
        if (execution := box.run_code("1", timeout=seconds)).stdout:
            break
    assert (execution.outcome, execution.stdout, execution.state_kept) == ("timeout", "so far", False)
    assert box.info().close_reason == "unresponsive"


@pytest.mark.parametrize(
    ("script", "call"),
    [
        pytest.param({"read": silent}, lambda box: box.files.read("a"), id="read"),
        pytest.param({"list": silent}, lambda box: box.files.list(), id="list"),
        pytest.param({"stat": silent}, lambda box: box.files.exists("a"), id="exists"),
        pytest.param({"write": silent}, lambda box: box.files.write("a", "b"), id="write"),
        pytest.param({"restart": silent}, lambda box: box.restart(), id="restart"),
        pytest.param({"expire": silent}, lambda box: box.set_lifetime(60), id="set_lifetime"),
        pytest.param({"command": silent}, lambda box: box.commands.start("true"), id="start"),
        pytest.param(
            {"command": sends((wire.EVENT, b'{"op":"started","pid":2}'))},
            lambda box: box.commands.start("true").kill(),
            id="kill",
        ),
        pytest.param({"read": sends((wire.EOF, b""))}, lambda box: box.files.read("a"), id="no reply after the data"),
        pytest.param({"read": trickles(wire.DATA, b"x")}, lambda box: box.files.read("a"), id="trickle of data"),
        pytest.param({"restart": trickles(wire.CREDIT, bytes(4))}, lambda box: box.restart(), id="trickle of credit"),
        pytest.param({"restart": trickles_one_frame}, lambda box: box.restart(), id="trickle of one frame"),
    ],
)
def test_a_call_left_unanswered_closes_the_sandbox(scripted, script, call):
    with pytest.raises(SandboxClosed) as caught:
        call(scripted(script))
    assert caught.value.reason == "unresponsive"
    assert scripted.guests[-1].destroyed.wait(TIMEOUT)


def test_credit_from_a_guest_that_never_reads_does_not_draw_a_file_into_memory(scripted):
    source = io.BytesIO(bytes(32 << 20))
    with pytest.raises(SandboxClosed, match="stopped answering"):
        scripted({"write": trickles(wire.CREDIT, b"\xff" * 4)}).files.write("a", source)
    assert source.tell() < 4 * wire.WINDOW


def test_a_script_whose_stdin_is_never_read_times_out(scripted):
    stdin = io.BytesIO(bytes(32 << 20))
    assert scripted({"script": deaf}).run_script("1", stdin=stdin, timeout=0.1).outcome == "timeout"
    assert stdin.tell() < 4 * wire.WINDOW


def test_a_large_cell_that_is_never_read_times_out(scripted):
    assert scripted({"configure": deaf}).run_code("#" * (2 << 20), timeout=0.1).outcome == "timeout"


def test_the_lifetime_is_kept_by_the_host(scripted):
    with pytest.raises(SandboxClosed) as caught:
        scripted({"cell": deaf}, lifetime=0.1).run_code("1")
    assert caught.value.reason == "lifetime"


async def test_cancelling_does_not_wait_on_a_silent_guest():
    asked = threading.Event()
    async with AsyncSandbox(backend=ScriptedBackend(script={"cell": lambda *_: asked.set()})) as box:
        waiting = asyncio.create_task(box.run_code("1", timeout=1000))
        assert await asyncio.to_thread(asked.wait, TIMEOUT)
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
        assert box.info().close_reason == "unresponsive"


async def test_others_work_while_a_guest_is_silent_and_closing_frees_its_caller(neighbour):
    asked = threading.Event()
    async with AsyncSandbox(backend=ScriptedBackend(script={"cell": lambda *_: asked.set()})) as box:
        waiting = asyncio.create_task(box.run_code("1"))
        assert await asyncio.to_thread(asked.wait, TIMEOUT)
        assert neighbour.run_code("hello").stdout == "hello"
        assert not waiting.done()
    with pytest.raises(SandboxClosed, match="it was closed"):
        await waiting


def test_a_cell_may_be_quiet_for_longer_than_a_file_call(scripted):
    def slow(guest, request):
        guest.destroyed.wait(0.4)
        guest.end(request, ENDING)

    assert scripted({"cell": slow}).run_code("1").outcome == "ok"
