"""A backend whose guest is a thread that says whatever a test tells it to.

A script maps a request's `op` to a handler, called as `handler(guest, request)`. "start" stands for the greeting.
What a script leaves out is answered as an honest guest would. Add the protocol's new requests to HONEST.
"""

import contextlib
import socket
import stat
import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import ClassVar

from stockade.backends.base import Backend, Instance
from stockade.protocol import messages, wire

ENDING = {"duration": 0.0, "stopped_by": None, "changes": [], "changes_cut": False}
TO_THE_PROXY = wire.encode(messages.Connect("proxy"))
TYPES = {"file": stat.S_IFREG, "dir": stat.S_IFDIR, "link": stat.S_IFLNK, "other": stat.S_IFCHR}
# No flood is really endless: past this, a host that has not stopped it fails the test instead of hanging it.
FLOOD_SECONDS = 30


@dataclass(frozen=True)
class Request:
    stream: int
    fields: dict


class ScriptedGuest(Instance):
    backend = "scripted"

    def __init__(self, script):
        self.stream, self._socket = socket.socketpair()
        self.limits = {}
        self.destroyed = threading.Event()
        self.ran_out = False
        self._handlers = HONEST | script
        self._decoder = wire.Decoder(wire.MAX_FROM_HOST)
        self._frames = deque()
        self._credit = Counter()
        self._cancelled = set()
        self._finished = set()
        self._received = defaultdict(bytes)
        self._last_connection = 0
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    async def destroy(self):
        self.destroyed.set()
        self.hang_up()

    def hang_up(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def send_raw(self, data):
        self._socket.sendall(data)

    def send(self, kind, request, payload=b""):
        self.send_raw(wire.frame(kind, request.stream, payload))

    def end(self, request, reply=None):
        self.send(wire.END, request, wire.dumps({} if reply is None else reply))

    def connect(self, data=b"", service="proxy"):
        """Opens a stream to one of the host's services."""
        self._last_connection += 2
        connection = Request(self._last_connection, {})
        self.send(wire.OPEN, connection, wire.encode(messages.Connect(service)))
        self.send(wire.DATA, connection, data)
        return connection

    def read_to_end(self, connection):
        """It gives no credit, so the answer has to fit in one window."""
        while connection.stream not in self._finished | self._cancelled:
            self._receive()
        self.end(connection)
        return self._received.pop(connection.stream, b"")

    def read_answer(self, connection):
        """Of a call: a length, and then that much."""
        while len(data := self._received[connection.stream]) < 4 or len(data) < 4 + wire.COUNT.unpack_from(data)[0]:
            self._receive()
        self.end(connection)
        return self._received.pop(connection.stream)[4:]

    def converse(self, data):
        connection = self.connect(data)
        self.send(wire.EOF, connection)
        return self.read_to_end(connection)

    def flood(self, kind, request, payload, times=None):
        """Repeats a frame within the host's credit, `times` times or until the host stops it."""
        cost = wire.cost(payload) if kind in (wire.DATA, wire.STDERR) else 0
        frame = wire.frame(kind, request.stream, payload)
        at_once = max(1, min(500, wire.CHUNK // len(frame)))
        too_long = threading.Timer(FLOOD_SECONDS, setattr, (self, "ran_out", True))
        too_long.start()
        try:
            sent = 0
            while sent != times and not self.ran_out and request.stream not in self._cancelled:
                if sent * cost > wire.WINDOW + self._credit[request.stream]:
                    self._receive()
                    continue
                count = at_once if times is None else min(at_once, times - sent)
                self.send_raw(frame * count)
                sent += count
        finally:
            too_long.cancel()

    def _serve(self):
        with self._socket, contextlib.suppress(OSError):
            self._handlers["start"](self, Request(0, {}))
            while True:
                while not self._frames:
                    self._receive()
                request = self._frames.popleft()
                self._handlers[request.fields["op"]](self, request)

    def _receive(self):
        data = self._socket.recv(64 << 10)
        if not data:
            raise ConnectionResetError
        for kind, stream, payload in self._decoder.feed(data):
            if kind == wire.OPEN:
                self._frames.append(Request(stream, wire.loads(payload)))
            elif kind == wire.CREDIT:
                self._credit[stream] += wire.COUNT.unpack(payload)[0]
            elif kind == wire.CONTROL and wire.loads(payload)["op"] == "cancel":
                self._cancelled.add(stream)
            elif kind == wire.CONTROL and wire.loads(payload)["op"] == "finish":
                self._finished.add(stream)
            elif kind == wire.DATA and stream % 2 == 0:
                self._received[stream] += payload


@dataclass(frozen=True)
class ScriptedBackend(Backend):
    name: ClassVar[str] = "scripted"
    spares: int = 0
    script: dict = field(default_factory=dict, compare=False)
    guests: list = field(default_factory=list, compare=False)

    async def start(self, spec):
        self.guests.append(ScriptedGuest(self.script))
        return self.guests[-1]


def entry(name, kind="file", mode=0o644, **fields):
    return {"name": name, "mode": TYPES[kind] | mode, "size": 0, "modified": 0.0, **fields}


def done(guest, request):
    guest.end(request)


def silent(guest, request):
    """Goes on reading, but never answers."""


def deaf(guest, request):
    """Never reads or writes again."""
    guest.destroyed.wait()


def raw(data):
    return lambda guest, request: guest.send_raw(data)


def sends(*frames):
    """Each frame is a kind and a payload, on the request's own stream."""
    return lambda guest, request: guest.send_raw(b"".join(wire.frame(k, request.stream, p) for k, p in frames))


def replies(reply):
    return lambda guest, request: guest.end(request, reply)


def floods(kind, payload, times=None, then=None):
    def handler(guest, request):
        guest.flood(kind, request, payload, times)
        guest.end(request, then)

    return handler


def lists(entries):
    pages = [(wire.DATA, wire.dumps(entries[at : at + 1000])) for at in range(0, len(entries), 1000)]
    return sends(*pages, (wire.END, b"{}"))


def reads_each(content, times=1):
    """Every file of a ReadMany holds `content` that many times."""

    def handler(guest, request):
        file = wire.frame(wire.DATA, 0, content) * times + wire.frame(wire.END, 0)
        guest.flood(wire.DATA, request, file, len(request.fields["names"]))
        guest.end(request)

    return handler


def _echo(guest, request):
    guest.send(wire.DATA, request, request.fields["code"].encode())
    guest.end(request, ENDING)


def _locate(guest, request):
    guest.end(request, {"path": request.fields["path"], "exists": False, "is_folder": False, "holds_content": False})


HONEST = {
    "start": done,
    "configure": done,
    "expire": done,
    "restart": done,
    "cell": _echo,
    "script": replies(ENDING | {"status": 0}),
    "command": replies(ENDING | {"status": 0}),
    "stat": replies(entry("folder", "dir")),
    "locate": _locate,
    "list": lists([]),
    "read": sends((wire.DATA, b"content"), (wire.END, b"{}")),
    "readmany": reads_each(b"content"),
    **dict.fromkeys(("write", "writemany", "mkdir", "move", "remove"), done),
}
