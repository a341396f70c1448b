"""The frames that host and guest exchange. Both sides import this, so it uses the standard library alone.

A frame is a kind (1 byte), a stream id (4), a payload length (4) and the payload. The host opens odd streams
and the guest even ones. Only the guest ends a stream, with END or FAIL, and it sends nothing on it afterwards.
Stream 0 is open from the start: its END says that the guest is ready, and a FAIL on it, at any time, why it died.
"""

import json
import struct
from collections.abc import Callable, Iterator
from typing import Any

OPEN = 1  # JSON: a request
DATA = 2  # bytes: stdin, stdout, a file or a connection
STDERR = 3  # bytes
EOF = 4  # the sender has no more DATA
CREDIT = 5  # 4 bytes: the sender has room for this much more
CONTROL = 6  # JSON: cancel, signal or resize
EVENT = 7  # JSON: a process id or a denial
PART = 8  # a MIME type, a newline, and the next bytes of that form of a displayed result
SHOWN = 9  # the parts so far make one result
END = 10  # JSON: the reply
FAIL = 11  # JSON: an errno and a message

HEADER = struct.Struct("!BII")
COUNT = struct.Struct("!I")

CHUNK = 256 << 10
MAX_FROM_GUEST = 1 << 20
MAX_FROM_HOST = 64 << 20
# How much DATA and STDERR one stream may have in flight.
WINDOW = 1 << 20
# What a finished process left in its pipes is sent at once, without waiting for credit.
OVERDRAFT = 3 << 20
# The guest's end of the proxy: above the ephemeral ports, where no program of the agent's expects to listen.
PROXY_PORT = 61080
MOST_CONNECTIONS = 64
# Seconds between interrupting a cell and killing its kernel.
GRACE = 1.0

_decode_json = json.JSONDecoder().raw_decode


class WireError(ValueError):
    """The other side broke the wire format."""


def cost(payload: bytes) -> int:
    """What a frame takes from the window. The surcharge keeps tiny frames from being free to store."""
    return len(payload) + 128


def frame(kind: int, stream: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, stream, len(payload)) + payload


def json_writer(comma: str = ",", colon: str = ":") -> Callable[[object], str]:
    """Gives what json.dumps does, which spends most of its time on building an encoder for each call."""
    make, as_string = json.encoder.c_make_encoder, json.encoder.encode_basestring_ascii  # type: ignore[attr-defined]
    pieces = make(None, json.JSONEncoder().default, as_string, None, colon, comma, False, False, True)
    return lambda value: "".join(pieces(value, 0))


_encode_json = json_writer()


def dumps(message: object) -> bytes:
    return _encode_json(message).encode("ascii")


def loads(payload: bytes) -> Any:
    try:
        text = payload.strip(b" \t\r\n").decode("ascii")
        message, end = _decode_json(text)
    except (ValueError, RecursionError) as error:
        raise WireError("a message is not valid JSON") from error
    if end < len(text):
        raise WireError("a message is not valid JSON")
    return message


class Decoder:
    """Cuts a byte stream into frames. It refuses an oversized frame by its header, before storing it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> Iterator[tuple[int, int, bytes]]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= HEADER.size:
            kind, stream, length = HEADER.unpack_from(buffer)
            if not OPEN <= kind <= FAIL:
                raise WireError(f"a frame has the unknown kind {kind}")
            if length > self._limit:
                raise WireError(f"a frame of {length} bytes is over the limit of {self._limit}")
            end = HEADER.size + length
            if len(buffer) < end:
                return
            payload = bytes(memoryview(buffer)[HEADER.size : end])
            del buffer[:end]
            yield kind, stream, payload
