"""For clients that know of no proxy: answers DNS on the loopback, and listens where an answer leads.

The host says which names have an address. It looks none up for that, and judges each connection as it does any other.
"""

import contextlib
import json
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence

from stockade.guest.channel import Channel
from stockade.linux.reactor import Reactor
from stockade.protocol import messages

_HEADER = struct.Struct("!HHHHHH")
_IS_ANSWER, _OPCODE, _WANTS_RECURSION, _HAS_RECURSION = 0x8000, 0x7800, 0x100, 0x80
_FINE, _FAILED, _NO_SUCH_NAME = 0, 2, 3
_IPV4_ADDRESS = struct.pack("!HH", 1, 1)  # a type and a class
_SERVER = "127.0.0.1", 53  # where a client asks if resolv.conf names none
_MOST_LISTENERS = 1024
_MOST_WAITING = 256

Reply = Callable[[int, str | None], None]  # takes a code and an address


def question_in(query: bytes) -> tuple[str, bytes] | None:
    """The name, and the whole question as it was written. None for what is not one plain question."""
    if len(query) < _HEADER.size:
        return None
    _, flags, questions, *_ = _HEADER.unpack_from(query)
    labels, at = [], _HEADER.size
    while at < len(query) and 0 < query[at] < 64:
        labels.append(query[at + 1 : at + 1 + query[at]])
        at += 1 + query[at]
    name = b".".join(labels)
    if flags & (_IS_ANSWER | _OPCODE) or questions != 1 or len(query) < at + 5 or query[at] or len(name) > 253:
        return None
    return name.lower().decode("latin-1"), query[_HEADER.size : at + 5]


def _answer(query: bytes, question: bytes, code: int, address: str | None) -> bytes:
    number, flags, *_ = _HEADER.unpack_from(query)
    flags = _IS_ANSWER | flags & _WANTS_RECURSION | _HAS_RECURSION | code
    # It points at the question's name, and may be kept for no time.
    record = b"\xc0\x0c" + _IPV4_ADDRESS + struct.pack("!IH", 0, 4) + socket.inet_aton(address) if address else b""
    return _HEADER.pack(number, flags, 1, bool(record), 0, 0) + question + record


class Names:
    def __init__(
        self, reactor: Reactor, channel: Channel, watch: Callable[[socket.socket, messages.Connect | None], None]
    ) -> None:
        """`watch` has a listener's connections carried as that request, or with None no longer."""
        self._reactor, self._channel, self._watch = reactor, channel, watch
        self._listeners: dict[tuple[str, int], socket.socket] = {}  # the latest is last
        self._waiting: deque[tuple[str, Reply]] = deque()  # the host is being asked about the first
        self._callers = 0
        with contextlib.suppress(OSError):  # a backend may keep the low ports from us
            try:
                self._server, serve = socket.socket(socket.AF_INET, socket.SOCK_DGRAM), self._read
            except OSError:  # one with no UDP has its clients ask over TCP
                self._server, serve = socket.create_server(_SERVER), self._accept
            else:
                self._server.bind(_SERVER)
            self._server.setblocking(False)
            reactor.on_readable(self._server.fileno(), serve)

    def listens_on(self, address: str, port: int) -> bool:
        return ({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address), port) in self._listeners

    def replace(self, places: Sequence[messages.Place]) -> None:
        for gone in self._listeners.keys() - {(address, port) for address, port, _ in places}:
            self._close(gone)
        for place in places:
            self._listen(*place)

    def _listen(self, address: str, port: int, host: str) -> bool:
        if (listener := self._listeners.pop((address, port), None)) is None:
            try:
                listener = socket.create_server(
                    (address, port),
                    family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                    backlog=1024,
                    # A server that sets this too can still have the port on all other addresses.
                    reuse_port=_stands_for_a_name(address, host),
                )
            except OSError:  # a server of the agent's was there first
                return False
            listener.setblocking(False)
        self._listeners[address, port] = listener
        self._watch(listener, messages.Connect("proxy", host, port))
        if len(self._listeners) > _MOST_LISTENERS:
            self._close(next((key for key in self._listeners if key[0] not in ("127.0.0.1", "::1")), (address, port)))
        return True

    def _close(self, key: tuple[str, int]) -> None:
        with self._listeners.pop(key) as listener:
            self._watch(listener, None)

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            query, client = self._server.recvfrom(512)
            self._serve(query, lambda answer: self._server.sendto(answer, client))

    def _accept(self) -> None:
        try:
            line, unread = self._server.accept()[0], bytearray()
        except OSError:
            return

        def read() -> None:
            try:
                data = line.recv(4096)
            except OSError:
                data = b""
            unread.extend(data)
            while len(unread) >= (end := 2 + int.from_bytes(unread[:2])):
                self._serve(bytes(unread[2:end]), lambda answer: line.send(len(answer).to_bytes(2) + answer))
                del unread[:end]
            if not data:
                self._reactor.on_readable(line.fileno(), None)
                line.close()
                self._callers -= 1

        if self._callers == _MOST_WAITING:
            line.close()
            return
        self._callers += 1
        line.setblocking(False)
        self._reactor.on_readable(line.fileno(), read)

    def _serve(self, query: bytes, send: Callable[[bytes], object]) -> None:
        if not (found := question_in(query)):
            return
        name, question = found

        def reply(code: int, address: str | None) -> None:
            with contextlib.suppress(OSError):
                send(_answer(query, question, code, address))

        if not question.endswith(_IPV4_ADDRESS):
            reply(_FINE, None)
        elif name in ("localhost", socket.gethostname()) or name.endswith(".localhost"):
            reply(_FINE, "127.0.0.1")
        elif len(self._waiting) == _MOST_WAITING:
            reply(_FAILED, None)
        else:
            self._waiting.append((name, reply))
            if len(self._waiting) == 1:
                self._ask_host()

    def _ask_host(self) -> None:
        """One at a time, since the channel has room for one beside the connections."""
        stream, pieces = self._channel.open(messages.Connect("proxy", self._waiting[0][0])), list[bytes]()

        def finish() -> None:
            _, reply = self._waiting.popleft()
            places = json.loads(b"".join(pieces)) if pieces else ()
            if listening := [place for place in places if self._listen(*place)]:
                reply(_FINE, listening[0][0])
            else:  # with its ports taken, an address would lead to the agent's own server
                reply(_FAILED if places else _NO_SUCH_NAME, None)
            if self._waiting:
                self._ask_host()

        stream.on_data, stream.on_control, stream.on_end = pieces.append, lambda message: stream.end(), finish


def _stands_for_a_name(address: str, host: str) -> bool:
    return host not in (address, "localhost")
