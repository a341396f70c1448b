"""A scripted node that breaks the node agent's protocol."""

import asyncio
import socket

import pytest

from stockade import BackendUnavailable, Policy, runtime
from stockade.backends.shared.node_agent.caller import NodeAgent
from stockade.backends.shared.node_agent.protocol import Started
from stockade.errors import CannotIsolate
from stockade.protocol import wire
from stockade.sandbox.lifecycle import spec_for
from stockade.sandbox.record import Record

STARTED = wire.frame(wire.EVENT, 1, wire.dumps({"op": "started", "limits": {"memory": "watchdog"}}))


def refusal(kind, message):
    return wire.frame(wire.FAIL, 1, wire.dumps({"kind": kind, "problem": message}))


async def start_against(answer, greeting=wire.frame(wire.END, 0)):  # noqa: B008
    """Gives the node agent's ending, once the node has sent `answer` to the request for a sandbox."""
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=theirs)

    async def node():
        await reader.readexactly(wire.COUNT.unpack(await reader.readexactly(4))[0])
        writer.write(greeting)
        decoder = wire.Decoder(1 << 20)
        while data := await reader.read(65536):
            if any(kind == wire.OPEN for kind, _, _ in decoder.feed(data)):
                writer.write(answer)

    acting = asyncio.create_task(node())
    try:
        agent = await NodeAgent.over(*await asyncio.open_connection(sock=ours), backend="far")
        instance = await agent.start(spec_for(Record(sandbox_id="a", policy=Policy(), backend="any")))
        with instance.stream:
            await agent.ended
            return instance.ending
    finally:
        acting.cancel()
        writer.transport.abort()


@pytest.mark.parametrize(
    ("lie", "complaint"),
    [
        (b"\xff" * 9, "unknown kind"),
        (wire.HEADER.pack(wire.DATA, 1, 1 << 30), "over the limit"),
        (wire.frame(wire.DATA, 2, b"x"), "not open"),
        (wire.frame(wire.DATA, 0, b"x"), "not open"),
        (wire.frame(wire.OPEN, 1), "not expected"),
        (wire.frame(wire.CREDIT, 1, b"x"), "not expected"),
        (wire.frame(wire.EVENT, 1, b'{"op":"killed","kills":-1}'), "wrong shape"),
        (wire.frame(wire.EVENT, 1, b'{"op":"started","limits":{"memory":"\\u001b[2J"}}'), "wrong shape"),
        (wire.frame(wire.EVENT, 1, wire.dumps({"op": "started", "limits": {"x" * 61: ""}})), "wrong shape"),
        (wire.frame(wire.EVENT, 1, wire.encode(Started({str(n): "" for n in range(21)}))), "wrong shape"),
        (wire.frame(wire.EVENT, 1, wire.encode(Started({}, root="/tmp/\x1b[2J"))), "wrong shape"),
        (refusal("other", "x" * 5001), "wrong shape"),
        (wire.frame(wire.EVENT, 1, b"[" * 100_000), "not valid JSON"),
        (refusal("os.system", ""), "wrong shape"),
        (wire.frame(wire.DATA, 1, bytes(wire.CHUNK)) * 16, "credit"),
        (wire.frame(wire.DATA, 1, b"x") * 200_000, "credit"),
    ],
    ids=range(16),
)
def test_a_lie_ends_the_node_agent(lie, complaint):
    ending = runtime.run_blocking(start_against(STARTED + lie))
    assert ending.reason == "protocol"
    assert complaint in ending.detail


def test_a_refusal_keeps_its_kind_and_loses_its_control_characters():
    with pytest.raises(CannotIsolate) as caught:
        runtime.run_blocking(start_against(refusal("isolation", "no\x1b[2J\nnamespaces")))
    assert str(caught.value) == "On the node: no [2J namespaces"


def test_something_other_than_a_node_agent_is_named():
    with pytest.raises(BackendUnavailable, match="Python did not start on the node"):
        runtime.run_blocking(start_against(b"", greeting=b"Welcome to the cluster!\n"))
