"""Fuzz targets for what a guest or a node sends."""

import asyncio
import contextlib

from stockade import FileError, SandboxClosed
from stockade.backends.shared.node_agent.caller import NodeAgent, RemoteInstance
from stockade.backends.shared.node_agent.protocol import Multiplexer
from stockade.protocol import messages, wire
from stockade.protocol.channel import Channel, parse
from stockade.sandbox.output import Displays

SHAPES = [each for each in vars(messages).values() if hasattr(each, "_fields")]
run = asyncio.new_event_loop().run_until_complete


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def framed(data):
    """Each line is a kind, a stream and a payload, so that a change to the payload leaves a valid frame."""
    lines = [line for line in data.split(b"\n") if len(line) >= 2]
    return b"".join(wire.frame(line[0] % 16, line[1] % 8, line[2:].replace(b"\r", b"\n")) for line in lines)


def frames(data):
    def decode(parts):
        decoder, found = wire.Decoder(100), []
        with contextlib.suppress(wire.WireError):
            for part in parts:
                for frame in decoder.feed(part):
                    found.append(frame)
        return found

    whole = decode([data])
    assert whole == decode(pieces(data, 1 + len(data) % 13))
    assert data.startswith(b"".join(wire.frame(*frame) for frame in whole))
    assert all(len(payload) <= 100 for *_, payload in whole)


async def channel(data):
    line, displays = Channel(), Displays(200)
    line.services = dict.fromkeys(("proxy", "functions"), lambda stream, request: None)

    def listen(kind, payload):
        if kind == wire.PART:
            displays.add_part(payload)
        elif kind == wire.SHOWN:
            displays.finish_result(bool(payload))
        else:
            parse(payload, messages.Event)

    streams = [line.open(b"{}") for _ in range(3)]
    streams[0].listener = listen
    sent = framed(data)[: wire.CHUNK]
    line.get_buffer(0)[: len(sent)] = sent
    line.buffer_updated(len(sent))
    line.connection_lost(None)
    assert str(line.closed).isprintable()
    assert sum(len(form) for result in displays.results for form in result.data.values()) <= 200
    for stream in streams:
        for shape in SHAPES:
            try:
                await stream.reply(shape)
            except (SandboxClosed, FileError) as error:
                assert str(error).isprintable()


class Nowhere:
    """Stands for a stream's writer."""

    def is_closing(self):
        return True


async def node_agent(data):
    reader = asyncio.StreamReader()
    reader.feed_data(framed(data))
    reader.feed_eof()
    mux = Multiplexer(reader, Nowhere())
    node = NodeAgent(mux, "fuzzed", shares_files=False, explain=None)
    instances = [node._instances.setdefault(number, RemoteInstance(mux, number, "fuzzed")) for number in (1, 2, 3)]
    try:
        await mux.listen(node._deliver)
    except wire.WireError as error:
        assert str(error).isprintable()
    for instance in instances:
        assert instance.memory_kills() >= 0
        if instance._verdict.done():
            said = instance._verdict.result() or "".join([*instance.limits, *instance.limits.values()])
            assert str(said).isprintable()


TARGETS = {
    "frames": (frames, [wire.frame(wire.DATA, 1, b"abc") + wire.frame(wire.END, 1, b"{}")]),
    "channel": (
        lambda data: run(channel(data)),
        [
            b':0{}\n21out\n31err\n51\0\0\1\0\n81text/plain\rhi\n911\n71{"op":"started","pid":5}\n12{"service":"proxy"}\n22x\n42\n:2{}',
            b'71{"op":"denied","rule":"modules","target":"a","message":"b"}\n;3{"errno":"ENOENT","message":"no"}',
            b':1{"duration":1.5,"stopped_by":null,"changes":[["a","created",true]],"changes_cut":false,"status":-9,'
            b'"error":{"name":"E","value":"\\u00e9","traceback":"t"}}\n;0{"errno":"EIO","message":"died"}',
            b':3{"name":"a","kind":"file","size":1,"mode":1,"modified":1e3,"owner":"","group":"","attributes":{"a":""}}',
        ],
    ),
    "node_agent": (
        lambda data: run(node_agent(data)),
        [
            b':0\n71{"op":"started","limits":{"memory":"cgroup v2"}}\n21data\n51\0\0\1\0\n41\n:1',
            b'72{"op":"killed","kills":1}\n;2{"kind":"policy","problem":"\\u001b"}\n;3{"kind":"other","problem":""}',
        ],
    ),
}
