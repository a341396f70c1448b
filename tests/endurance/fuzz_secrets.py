"""Fuzz targets for allowlists, secrets and host functions. Both ends of every connection are in memory."""

import asyncio
import base64
import contextlib
import gzip
import json
import os
import posixpath
import unicodedata
import zlib
from types import SimpleNamespace
from typing import Literal
from unittest import mock
from urllib.parse import unquote, urlsplit

import h11
from fuzz_frames import pieces, run
from fuzz_projects import scratch
from wsproto.frame_protocol import FrameProtocol, Opcode

from stockade import Policy, PolicyError, Secret
from stockade.gate.network import Spent, credentials, proxy, registries, routes
from stockade.gate.network.access import Access, Lineage
from stockade.gate.network.endpoints import Refused, Unsafe
from stockade.gate.network.http import BadRequest, Exchange
from stockade.policy import domains, secrets
from stockade.protocol import calls, messages, wire
from stockade.sandbox.functions import serving
from stockade.sandbox.functions.signatures import HostFunction

VALUE, PLACEHOLDER = b"made-up/Token+42", secrets.placeholder("TOKEN").encode()
SECRETS = {"TOKEN": Secret(VALUE.decode(), hosts=["a.test"])}
POLICY = Policy(secrets=SECRETS, allowed_domains=["GET,POST a.test/open/*"])
TARGET = domains.Target("a.test", 443)


def entry(data):
    try:
        text = domains.read_entry(data.decode(errors="surrogateescape"))
    except ValueError:
        return
    assert text.isascii() and text.isprintable() and domains.read_entry(text) == text
    parsed = domains.parse_entry(text)
    if parsed.path:
        assert parsed.allows((*parsed.methods, "GET")[0], parsed.path.replace("*", "x"))
    if not parsed.host.startswith(("*", "@")):
        target = domains.Target(parsed.host, parsed.ports[0])
        assert domains.parse_target(str(target), 1) == target and domains.matching_entry([text], target) == text


def path(data):
    """However a server decodes and tidies a plain path, it has the same segments."""
    text = read = "/" + data.decode("latin-1")
    for _ in range(3) if domains.is_plain_path(text) else ():
        read = unicodedata.normalize("NFKC", unquote(read)).replace("\\", "/")
        tidied = posixpath.normpath("/".join(each.partition(";")[0].strip(" \t") for each in read.split("/")))
        assert tidied.rstrip("/").count("/") == text.rstrip("/").count("/") and read.isprintable()


async def basic(data):
    """Whatever the guest puts around the placeholder, an echo of the header does not give the value back."""
    login, host = data[1:].replace(b"@", PLACEHOLDER), credentials.HostSecrets(SECRETS, {})
    text = b"Basic " + base64.b64encode(login) if sum(data[:1]) % 2 else login
    ((_, sent), other), used = await host.swap([(b"Authorization", text), (b"X-Note", text)], ["TOKEN"])
    assert other == (b"X-Note", text) and bool(used) == (sent != text)
    echoed = host.scrubber().whole(sent)
    assert VALUE not in echoed
    if used and sent[:6].lower() == b"basic " and VALUE not in sent:
        assert VALUE[2:-2] not in base64.b64decode(echoed[6:].replace(b"*", b"A")) or VALUE[2:-2] in login


def scrubber(data):
    *forms, text = data[1:].split(b"\n", 3)
    forms = [each for each in forms if len(each) >= 4]
    expected = bytearray(text)
    for form, at in ((form, at) for form in forms for at in range(len(text)) if text.startswith(form, at)):
        expected[at : at + len(form)] = b"*" * len(form)
    split = credentials.Scrubber(forms)
    found = b"".join(map(split.feed, pieces(text, 1 + sum(data[:1]) % 20))) + split.feed(b"", is_last=True)
    assert found == expected == credentials.Scrubber(forms).whole(text)


def inflater(data):
    def inflate(parts):
        stream = credentials.Inflater(b"gzip")
        with contextlib.suppress(Unsafe):
            found = [piece for part in parts for piece in stream.feed(part)]
            stream.finish()
            assert max(map(len, found), default=0) <= 50
            return b"".join(found)

    size = 1 + len(data) % 13
    with mock.patch.object(credentials, "_PIECE", 50):
        assert inflate([data]) == inflate(pieces(data, size))
        packed = gzip.compress(data * 3, mtime=0) + zlib.compress(data)
        assert inflate([packed]) == inflate(pieces(packed, size)) == data * 4


class Line:
    def __init__(self, data=b"", size=1):
        self.waiting, self.heard = pieces(data, size), b""

    async def read(self):
        return self.waiting.pop(0) if self.waiting else b""

    async def write(self, data):
        self.heard += data

    def close(self):
        pass

    write_eof = close


async def websocket(data):
    server = Line(data, 1 + len(data) % 23)
    frames = credentials.ScrubbedFrames(server, credentials.HostSecrets(SECRETS, {}), b"")
    client, message = FrameProtocol(client=True, extensions=[]), b""
    while passed_on := await frames.read():
        client.receive_bytes(passed_on)
        for frame in client.received_frames():
            payload = frame.payload[1] if frame.opcode == Opcode.CLOSE else frame.payload
            payload = payload.encode() if isinstance(payload, str) else bytes(payload)
            if not frame.opcode.iscontrol():
                payload, message = message + payload, b"" if frame.message_finished else message + payload
            assert VALUE not in payload
    assert len(frames._reader._frame_decoder.buffer) < 200, "what follows the last frame piles up"


class Server(Line):
    """It checks each request's head, and gives the next answer with that request's credential for each @."""

    def __init__(self, answers):
        super().__init__()
        self.answers, self.records, self.requests, self.metadata = answers, 0, 0, {}
        self.parser, self.is_switched = h11.Connection(h11.SERVER, 1 << 20), False

    async def record(self, *_):
        self.records += 1

    async def write(self, data):
        if self.is_switched or not data:
            return
        if self.parser.their_state is not h11.SEND_BODY:
            assert not self.parser.trailing_data[0], "a second request was smuggled"
            self.parser = h11.Connection(h11.SERVER, 1 << 20)
        self.parser.receive_data(data)
        while (event := self.parser.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
            if isinstance(event, h11.Request):
                self.requests += 1
                headers, asked = dict(event.headers), event.target.partition(b"?")[0].decode()
                assert self.records == self.requests and domains.parse_target(headers[b"host"].decode(), 443) == TARGET
                assert event.method in (b"GET", b"HEAD", b"POST")
                assert posixpath.normpath(unquote(asked) + "x").startswith("/open/")
                others = [each for name, each in event.headers if name.decode() not in secrets.CREDENTIAL_HEADERS]
                assert VALUE not in b" ".join([event.target, *others])
                answer = self.answers.pop(0).replace(b"@", headers.get(b"authorization", b"")) if self.answers else b""
                self.waiting += pieces(answer, 7)
                self.is_switched = b"upgrade" in headers and b" 101" in answer

    async def read(self):
        for _ in range(0 if self.waiting else 20):
            await asyncio.sleep(0)
        return await super().read()


async def kept(data):
    requests, *answers = data.replace(VALUE, b"").split(b"<>")
    client, server = Line(requests.replace(b"@", PLACEHOLDER), 20 + len(data) % 200), Server(answers)
    owner = proxy.Proxy(POLICY, Access(POLICY, Lineage()), server, Spent(), None, None, None)
    connection = proxy._ProxiedConnection(owner, None, messages.Connect("proxy"))
    connection._target, connection._mode = TARGET, "opened"

    async def connect(route, what, secrets):
        await connection._record(connection._about(route, what, secrets))
        return server

    connection._connect, connection._verified = connect, lambda server, target: asyncio.sleep(0, server)
    try:
        await (exchange := Exchange(client)).read_target(tunnel=TARGET)
        await connection._converse(exchange, routes.Route(TARGET, "a.test", [], None), is_tls=True)
    except (Refused, BadRequest, OSError, EOFError) as error:
        assert VALUE.decode() not in str(error)
    except h11.ProtocolError:
        pass
    assert VALUE not in client.heard
    return server.requests


def store(rows: list[dict[str, int]], /, mode: Literal["a", "w"] = "a", *more: float, body: str | bytes = "", **rest):
    assert all(type(count) is int for row in rows for count in row.values()) and mode in ("a", "w")
    assert all(type(each) is float for each in more) and type(body) in (str, bytes)
    return [rows, more, body, rest]


OFFER = mock.Mock(functions={"store": HostFunction(store)}, servers=[])


def call(data):
    try:
        _, text, work = serving._checked(bytearray(data), OFFER)
    except serving._BadCall as bad:
        text, answer = bad.text, serving._failure(bad.error)
        assert str(bad.error).isprintable()
    else:
        answer, value = serving._success(work()), calls.unpack(data)
        assert calls.unpack(calls.pack(value, calls.LONGEST_ANSWER)[wire.COUNT.size :]) == value
    assert text.isprintable() and len(calls.unpack(answer.data[wire.COUNT.size :])) in (1, 3)
    json.dumps(answer.outcome)


ASKED = b"GET /open/a?b HTTP/1.1\r\nHost: a.test\r\nAuthorization: Bearer @\r\nX-Note: @\r\n"
KEPT = (
    ASKED
    + b"\r\nPOST /open/ HTTP/1.1\r\nHost: a.test:443\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n"
    + b"<>HTTP/1.1 200 @\r\nX: @\r\nContent-Length: 23\r\n\r\n@<>HTTP/1.1 100 Go\r\n\r\nHTTP/1.0 200 OK\r\n\r\nend"
)


def npmrc(data):
    with scratch() as top:
        (top / "npmrc").write_bytes(data)
        bare = SimpleNamespace(environ={"npm_config_userconfig": f"{top}/npmrc"}, sep=os.sep, path=os.path)
        alone = mock.patch.multiple(registries, os=bare, _ask=lambda _: None, _add_roots=lambda *_: None)
        with alone, contextlib.suppress(PolicyError):
            found = registries.read([domains.NPM])
            held = [secrets.placeholder(name) for name in found.secrets]
            held += [f'"{base64.b64encode(f"{each}:".encode()).decode()}"' for each in held]
            for line in found.files[registries._NPMRC].decode().split("\n")[:-1]:
                if line.startswith("//"):
                    assert line.endswith(tuple(f"={each}" for each in held))
                else:
                    assert "@" not in urlsplit(line.partition("=")[2]).netloc


FRAMES = b"\x01\x06" + VALUE[:6] + b"\x89\x10" + VALUE + b"\x80\x0c" + VALUE[6:] + b"\xc3\xa9\x82\x10" + VALUE
TARGETS = {
    "entry": (entry, [b"get, POST *.B\xc3\xbccher.test:8443/a/*/b%20*", b"tcp://[::1]:5432", b"10.0.0.1:80", b"@ask"]),
    "path": (path, [b"a/b.c/%41%2e/%ef%bc%8e%ef%bc%8e/", b"a/%252e%252e/;x/%2f", b"repos/acme/%C3%A9%20x"]),
    "basic": (lambda data: run(basic(data)), [b"1user:@", b"1@:@x", b"0Bearer @", b"0basic  dXNlcjpwdw=="]),
    "scrubber": (scrubber, [b"\2abab\nbabc1\nabab-longer\nxababab babc1 abab-longe\naba"]),
    "inflater": (inflater, [gzip.compress(b"a" * 500, mtime=0) + zlib.compress(b"text")]),
    "websocket": (
        lambda data: run(websocket(data)),
        [FRAMES + b"\x88\x12\x03\xe8" + VALUE, b"\x81\0\x88\0" + bytes(300), b"\x81\0\xff\0" + bytes(300)],
    ),
    "kept": (
        lambda data: run(kept(data)),
        [
            KEPT,
            ASKED + b"\r\n" + ASKED.replace(b"/a?", b"/../a?") + b"\r\n<>HTTP/1.1 204 None\r\n\r\n",
            ASKED + b"\r\n<>HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(VALUE * 2, mtime=0),
            ASKED + b"Upgrade: websocket\r\n\r\nhi<>HTTP/1.1 101 Go\r\nUpgrade: websocket\r\n\r\n\x81\x17@",
        ],
    ),
    "npmrc": (
        npmrc,
        [
            b"registry=https://a.test/b/\n//a.test/:_authToken='made-up${A?}'\n@c:registry=https://u:pw%40@c.test # d",
            b"registry = https://a.test:8443\n//a.test:8443/:username=u\n//a.test:8443/:_password=bWFkZS11cA==",
        ],
    ),
    "call": (call, [b'["store",[[{"a":1}],"w",1,2.5e3],{"body":{"$":"aGk="},"x":{"$$":[null,"\\u00e9"]}}]']),
}
