"""Fuzz targets for the proxy and the server. Both ends of every connection are in memory."""

import asyncio
import contextlib
import gzip
import ssl
from unittest import mock

import h11
from fuzz_frames import pieces, run
from starlette.requests import Request

from stockade import Policy
from stockade.gate.network import Spent, proxy, routes, tls
from stockade.gate.network.access import Access, Lineage
from stockade.gate.network.endpoints import Refused
from stockade.policy import domains
from stockade.protocol import messages, wire
from stockade.protocol.channel import Channel
from stockade.server.api import files, streaming
from stockade.server.api.commands import Start, StreamInput
from stockade.server.bodies import BoundedBodies
from stockade.server.problems import Problem

POLICY = Policy(allowed_domains=["a.test"])
OPENSSL = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


def handshake(context, data, **side):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    incoming.write(data)
    with contextlib.suppress(ssl.SSLError):
        context.wrap_bio(incoming, outgoing, **side).do_handshake()
    return outgoing.read()


def hello(data):
    """A server must never read another name than the one that we checked."""
    try:
        name = tls.server_name(data)
    except tls.Incomplete as incomplete:
        assert len(data) < incomplete.needed <= tls.LONGEST_HELLO
    except ValueError:
        pass
    else:
        seen = []
        OPENSSL.sni_callback = lambda _, theirs, __: seen.append(theirs)
        handshake(OPENSSL, data, server_side=True)
        assert seen[:1] in ([], [name])


class World:
    """Stands for the routes, the audit log and the one allowed server."""

    def __init__(self, answer):
        self.answer, self.heard, self.metadata, self.transport = answer, b"", {}, self

    async def find_route(self, allowed, target, scheme, is_registry):
        if not (entry := domains.matching_entry(allowed, target)):
            raise Refused(target, "it is not allowed")
        return routes.Route(target, entry, [], None)

    async def connect(self, route, tunnel):
        assert route.target.host == "a.test"
        reader = asyncio.StreamReader()
        reader.feed_data(self.answer)
        reader.feed_eof()
        return reader, self

    def write(self, data):
        self.heard += data

    def can_write_eof(self):
        return False

    async def drain(self, *_):
        pass

    abort = can_write_eof
    record = record_outcome = dial_inside = drain


async def connection(data):
    request, _, answer = data.partition(b"<>")
    world, stream = World(answer), Channel().open(b"{}", may_idle=True)
    for piece in pieces(request, 20 + len(data) % 200):
        stream.deliver(wire.DATA, piece)
    stream.deliver(wire.EOF, b"")
    with mock.patch.object(proxy, "routes", world):
        access = Access(POLICY, Lineage())
        owner = proxy.Proxy(POLICY, access, world, Spent(), lambda denial: None, world.dial_inside, ask=None)
        await proxy._ProxiedConnection(owner, stream, messages.Connect("proxy")).run()
    if world.heard[:1] == bytes([tls.HANDSHAKE]):
        assert domains.normal_host(tls.server_name(world.heard)) == "a.test"
    elif world.heard:
        rest, may_go_on = world.heard, True
        while rest:
            assert may_go_on, "a second request was smuggled"
            server = h11.Connection(h11.SERVER)
            server.receive_data(rest)
            headers = dict(server.next_event().headers)
            assert domains.parse_target(headers[b"host"].decode(), 80).host == "a.test"
            while isinstance(server.next_event(), h11.Data):
                pass
            rest = b"" if b"upgrade" in headers else server.trailing_data[0]
            may_go_on = request.startswith(b"CONNECT")


async def posted(parts, headers, read):
    """What `read` makes of the body, or the status of its refusal."""
    events = iter([*({"body": part, "more_body": True} for part in parts), {}])
    found = []

    async def receive():
        return {"type": "http.request", **next(events)}

    async def app(scope, receive, send):
        try:
            found.append(await read(Request(scope, receive)))
        except Problem as problem:
            assert problem.response().status_code in (400, 413)
            streaming.last_frame(problem)
            found.append(None)

    await BoundedBodies(app)({"type": "http", "headers": headers}, receive, None)
    return found[0]


async def envelopes(data):
    async def read_all(request):
        return [message async for message in streaming.stream_of(request, StreamInput)]

    headers = [(b"content-type", streaming.CONTENT_TYPE.encode())]
    # As they are, and as the contents of well-formed envelopes.
    for body in (data, b"".join(b"\0" + len(line).to_bytes(4) + line for line in data.split(b"\n"))):
        for read in (read_all, lambda request: streaming.only_message(request, Start)):
            assert await posted([body], headers, read) == await posted(pieces(body, 29), headers, read)


async def upload(data):
    async def read(request):
        form = files.Multipart("multipart/form-data; boundary=b", files.content_of(request, 4096))
        size = 0
        while await form.next_file() is not None:
            while piece := await form.pull():
                size += len(piece)
        assert size <= 4096

    await posted(pieces(data, 61), [(b"content-encoding", b"gzip")] * data.startswith(b"\x1f"), read)


HELLO = handshake(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), b"", server_hostname="a.test")
CONNECT = b"CONNECT a.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nA: b\r\n\r\n"
START = {"process": {"cmd": "sh", "args": ["-c"], "envs": {"A": "b"}}, "pty": {"size": {"cols": 80, "rows": 24}}}
FORM = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a%22"\r\nA: b\r\n\r\nhi\r\n--b--\r\n'
TARGETS = {
    "hello": (hello, [HELLO]),
    "proxy": (
        lambda data: run(connection(data)),
        [
            b"GET http://a.test/?y HTTP/1.1\r\nHost: a.test:80\r\n\r\n<>HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi",
            b"POST http://a.test HTTP/1.1\r\nHost: a.test\r\nExpect: 100-continue\r\nContent-Length: 1\r\n"
            + (CHUNKED + b"<>HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 200 OK\r\n" + CHUNKED),
            CONNECT + HELLO + b"<>answer",
            CONNECT + b"GET / HTTP/1.0\r\nHost: a.test\r\nUpgrade: x\r\n\r\n<>HTTP/1.0 204 None\r\n\r\n",
            b"CONNECT [::1]:80 HTTP/1.1\r\nHost: localhost\r\n\r\n",
        ],
    ),
    "envelopes": (
        lambda data: run(envelopes(data)),
        [
            streaming.frame(START),
            streaming.frame(START)[5:],
            b'{"start":{"process":{"pid":1}}}\n{"data":{"input":{"pty":"aGk="}}}',
        ],
    ),
    "upload": (lambda data: run(upload(data)), [FORM, gzip.compress(FORM, mtime=0)]),
}
