"""Swaps placeholders for secrets in a request, and keeps the secrets out of whatever comes back."""

import asyncio
import base64
import binascii
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from urllib.parse import quote

from stockade import runtime
from stockade.gate.network.endpoints import Endpoint, Unsafe
from stockade.policy import secrets
from stockade.policy.secrets import HeaderRule, Secret

Headers = list[tuple[bytes, bytes]]

_VALUE_TIMEOUT = 30
_MOST_REMEMBERED = 1000
# What may be the start of a secret is held back until more has come. The delay shows whether a guess was right, so only
# this many characters decide it.
_TELLING = 3
_PIECE = 256 << 10
_BASIC = re.compile(rb"(basic +)(\S+)", re.IGNORECASE)


class HostSecrets:
    """The secrets of one host."""

    def __init__(self, given: Mapping[str, Secret], sent: dict[bytes, None]) -> None:
        self.secrets = given
        self._sent = sent
        for value in filter(None, map(Secret.at_hand, given.values())):  # another sandbox may have sent it
            self._remember(_forms(value.encode()))

    async def swap(self, headers: Headers, usable: Iterable[str]) -> tuple[Headers, list[str]]:
        """Also gives the names of those that it used. Anywhere else a placeholder is text like any other."""
        used = []
        for name in usable:
            secret, placeholder, value = self.secrets[name], secrets.placeholder(name).encode(), b""
            for index, (header, text) in enumerate(headers):
                if (lower := header.lower().decode()) not in secrets.CREDENTIAL_HEADERS and lower not in secret.headers:
                    continue
                scheme, login = _basic(text)
                if placeholder not in (login or text):
                    continue
                value = value or await self._value_of(name, secret)
                is_whole_login = login == placeholder + b":" and b":" in value
                text = value if is_whole_login else (login or text).replace(placeholder, value, 1)
                if login:
                    self._remember(_in_base64(value))
                headers[index] = header, scheme + base64.b64encode(text) if login else text
            used += [name] * bool(value)
        return headers, used

    def scrubber(self) -> "Scrubber":
        return Scrubber(self._sent)

    async def _value_of(self, name: str, secret: Secret) -> bytes:
        source = secret.source()
        try:
            async with asyncio.timeout(_VALUE_TIMEOUT):
                given = secret.at_hand() or (await runtime.call_apart(source) if callable(source) else source)
            value = secrets.checked(given).encode()
        except Exception as error:  # its message may hold the value
            raise Unsafe(f"the secret {name} could not be had ({type(error).__name__})") from None
        self._remember(_forms(value))
        return value

    def _remember(self, forms: Iterable[bytes]) -> None:
        for form in forms:
            self._sent[form] = self._sent.pop(form, None)
        while len(self._sent) > _MOST_REMEMBERED:
            del self._sent[next(iter(self._sent))]


class HostRules(HostSecrets):
    """The headers that are set for one host."""

    def __init__(self, given: Mapping[str, HeaderRule], sent: dict[bytes, None]) -> None:
        super().__init__(given, sent)
        self._rules = {name: (rule, rule.fill()) for name, rule in given.items()}
        for _, filled in self._rules.values():
            for value in filled.secrets.values() if filled else ():
                self._remember(_forms(value.encode()))

    async def swap(self, headers: Headers, usable: Iterable[str]) -> tuple[Headers, list[str]]:
        used: list[str] = []
        for rule, filled in map(self._rules.__getitem__, usable):
            name = rule.headers[0].encode()
            sent = [text for header, text in headers if header.lower() == name]
            headers = [each for each in headers if each[0].lower() != name]
            if rule.only_for is None or sent == [rule.only_for.encode()]:
                if filled is None:
                    raise Unsafe(f"the secret for its {rule.headers[0]} header has been deleted")
                headers.append((name, filled.text.encode()))
                used += filled.secrets
        return headers, used


def _basic(text: bytes) -> tuple[bytes, bytes]:
    try:
        return (
            (found[1], base64.b64decode(found[2], validate=True)) if (found := _BASIC.fullmatch(text)) else (b"", b"")
        )
    except binascii.Error:
        return b"", b""


def _forms(value: bytes) -> set[bytes]:
    """As it is, and as JSON or a URL would quote it."""
    in_json = json.dumps(value.decode())[1:-1].encode()
    return {value, in_json, in_json.replace(b"/", b"\\/"), quote(value, safe="").encode()}


def _in_base64(value: bytes) -> set[bytes]:
    """The characters that come from it alone, wherever it starts. The guest chooses what goes around it."""
    cores = {
        base64.b64encode(bytes(lead) + value)[(4 * lead + 2) // 3 : (lead + len(value)) * 4 // 3] for lead in range(3)
    }
    return {form for core in cores for form in _forms(core)}


class Scrubber:
    """Writes stars over the forms. The length stays, so that whatever counts bytes still holds."""

    def __init__(self, forms: Collection[bytes]) -> None:
        """`forms` may grow meanwhile, as a stream that is open can show what a later request sends."""
        self._forms = forms
        self._held = b""
        self._spans: list[tuple[int, int]] = []  # of matches, as far as they lie in what is held

    def whole(self, text: bytes) -> bytes:
        return _starred(text, self._matches(text))

    def feed(self, data: bytes, is_last: bool = False) -> bytes:
        text = self._held + data
        spans = [*self._spans, *self._matches(text)]
        end = len(text) if is_last else self._first_doubt(text)
        self._held = text[end:]
        self._spans = list({(max(0, start - end), stop - end) for start, stop in spans if stop > end})
        return _starred(text, spans)[:end]

    def _matches(self, text: bytes) -> list[tuple[int, int]]:
        found = []
        for form in self._forms:
            at = -1
            while (at := text.find(form, at + 1)) >= 0:
                found.append((at, at + len(form)))
        return found

    def _first_doubt(self, text: bytes) -> int:
        """No form has a line break, so an event or a line is never held back."""
        starts = {form[:_TELLING] for form in self._forms}
        begin = max(0, len(text) - max(map(len, self._forms), default=1) + 1)
        begin = max(begin, text.rfind(b"\n", begin) + 1)
        places = [at for start in starts if (at := text.find(start, begin)) >= 0]
        ends = range(max(begin, len(text) - _TELLING + 1), len(text))
        return min([*places, *(at for at in ends if any(start.startswith(text[at:]) for start in starts)), len(text)])


def _starred(text: bytes, spans: Sequence[tuple[int, int]]) -> bytes:
    if not spans:
        return text
    result = bytearray(text)
    for start, end in spans:
        result[start:end] = b"*" * (end - start)
    return bytes(result)


class Inflater:
    """A server may compress although it was asked not to."""

    def __init__(self, encoding: bytes) -> None:
        if encoding not in (b"gzip", b"x-gzip", b"deflate"):
            raise Unsafe("its answer is in an encoding that cannot be searched for the secret")
        self._stream = zlib.decompressobj(32 + zlib.MAX_WBITS)
        self._has_begun = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        try:
            while True:
                if self._stream.eof and data:  # gzip allows several in a row
                    self._stream = zlib.decompressobj(32 + zlib.MAX_WBITS)
                self._has_begun |= bool(data)
                yield (piece := self._stream.decompress(data, _PIECE))
                data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
                if not data and (len(piece) < _PIECE or self._stream.eof):
                    return
        except zlib.error:
            raise Unsafe("its answer cannot be decompressed") from None

    def finish(self) -> None:
        if self._has_begun and not self._stream.eof:
            raise Unsafe("its compressed answer is cut short")


class ScrubbedFrames:
    """The server's side of a WebSocket, read frame by frame, since a message may be split anywhere."""

    def __init__(self, server: Endpoint, credentials: HostSecrets, waiting: bytes) -> None:
        from wsproto.frame_protocol import FrameProtocol

        self._server, self._credentials, self._waiting = server, credentials, waiting
        self._reader, self._writer = (
            FrameProtocol(client=True, extensions=[]),
            FrameProtocol(client=False, extensions=[]),
        )
        self._scrubber = credentials.scrubber()
        self._is_broken = self._is_closed = False  # wsproto would keep all that came afterwards
        self.write, self.write_eof, self.close = server.write, server.write_eof, server.close

    async def read(self) -> bytes:
        from wsproto.frame_protocol import Opcode, ParseFailed

        output = bytearray()
        while not (output or self._is_broken) and (data := self._waiting or await self._server.read()):
            self._waiting = b""
            if self._is_closed:
                continue
            self._reader.receive_bytes(data)
            try:
                for frame in self._reader.received_frames():
                    payload, scrubber = frame.payload, self._scrubber
                    if isinstance(payload, tuple):
                        self._is_closed = True
                        output += self._writer.close(payload[0], scrubber.whole(payload[1].encode()).decode() or None)
                    elif isinstance(payload, str):
                        output += self._writer.send_data(
                            scrubber.feed(payload.encode(), frame.message_finished).decode(), frame.message_finished
                        )
                    elif frame.opcode in (Opcode.PING, Opcode.PONG):
                        output += (self._writer.ping if frame.opcode == Opcode.PING else self._writer.pong)(
                            scrubber.whole(payload)
                        )
                    else:
                        output += self._writer.send_data(
                            scrubber.feed(payload, frame.message_finished), frame.message_finished
                        )
            except ParseFailed:
                self._is_broken = True
        return bytes(output)
