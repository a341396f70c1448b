"""How frames and messages are written. Both sides import this, so it uses the standard library alone.

A frame is a kind (1 byte), a stream id (4), a payload length (4) and the payload. The host opens odd streams
and the guest even ones. Only the guest ends a stream, with END or FAIL, and it sends nothing on it afterwards.
Stream 0 is open from the start: its END says that the guest is ready, and a FAIL on it, at any time, why it died.
"""

import functools
import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")
Message = tuple[Any, ...]  # a NamedTuple
_Converter = Callable[[Any, Sequence[int]], Any]

OPEN = 1  # a Request, or a Connect from the guest
DATA = 2  # bytes: stdin, stdout, a file or a connection
STDERR = 3  # bytes
EOF = 4  # the sender has no more DATA
CREDIT = 5  # 4 bytes: the sender has room for this much more
CONTROL = 6  # a Control
EVENT = 7  # an Event
PART = 8  # a MIME type, a newline, and the next bytes of that form of a displayed result
SHOWN = 9  # the parts so far make one result
END = 10  # the reply
FAIL = 11  # a Failure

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
OWN_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")  # which a guest reaches without the proxy
VNC_PORT = PROXY_PORT + 1
PORTS_OF_A_KERNEL, MOST_JUPYTER_KERNELS = 5, 32
KERNEL_PORTS = range(61100, 61100 + PORTS_OF_A_KERNEL * MOST_JUPYTER_KERNELS)
# Every TCP port on which Stockade itself listens inside. None can be exposed.
OWN_PORTS = {PROXY_PORT: "proxy", VNC_PORT: "way to the desktop's screen"}
OWN_PORTS |= dict.fromkeys(KERNEL_PORTS, "way to a Jupyter kernel")
MOST_CONNECTIONS = 64
# Seconds between interrupting a cell and killing its kernel.
GRACE = 1.0
GUEST_ID = 1000  # the guest's user and group, as it sees them

# What JSONEncoder builds anew for each call, which takes longer than the encoding.
_encode_json = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, json.JSONEncoder().default, json.encoder.encode_basestring_ascii, None, ":", ",", False, False, True
)
_decode_json = json.JSONDecoder().raw_decode
_NO_DEFAULT = object()
# Most fields are of these, and passing them by saves a call for each.
_AS_THEY_ARE = frozenset({str, int, float, bool, dict, type(None)})


class WireError(ValueError):
    """The other side broke the wire format."""


class Descriptor(int):
    """A field of this type is an open file, which travels beside its message over a Unix socket."""


def cost(payload: bytes) -> int:
    """What a frame takes from the window. The surcharge keeps tiny frames from being free to store."""
    return len(payload) + 128


def frame(kind: int, stream: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, stream, len(payload)) + payload


def file_frames(descriptor: int) -> Iterator[bytes]:
    """One file's part in the data of a ReadMany or a WriteMany."""
    while data := os.read(descriptor, 65536):
        yield frame(DATA, 0, data)
    yield frame(END, 0)


def gathered(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Joins small pieces, since each frame costs both sides a turn."""
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        if len(buffer) >= CHUNK // 2:
            yield bytes(buffer)
            buffer.clear()
    if buffer:
        yield bytes(buffer)


def dumps(message: object) -> bytes:
    return "".join(_encode_json(message, 0)).encode("ascii")


def loads(payload: bytes) -> Any:
    try:
        text = payload.strip(b" \t\r\n").decode("ascii")
        message, end = _decode_json(text)
    except (ValueError, RecursionError) as error:
        raise WireError("a message is not valid JSON") from error
    if end < len(text):
        raise WireError("a message is not valid JSON")
    return message


def encode(message: Message, descriptors: list[int] | None = None) -> bytes:
    """The message's descriptors are added to `descriptors`, in the order of its fields."""
    return dumps({"op": type(message).__name__.lower(), **to_plain(message, descriptors)})


class Reader(Generic[T]):
    """Decodes one kind of message, or a union of them. It checks fields' names but not their values.

    The host reads a guest's messages with `channel.parse`, which checks both.
    """

    def __init__(self, kinds: Any) -> None:
        self._converters: dict[str, Any] = {
            kind.__name__.lower(): _converter(kind) for kind in getattr(kinds, "__args__", [kinds])
        }

    def decode(self, payload: bytes, descriptors: Sequence[int] = ()) -> T:
        fields = loads(payload)
        try:
            return self._converters[fields.pop("op")](fields, descriptors)  # type: ignore[no-any-return]
        except (AttributeError, LookupError, TypeError, RecursionError) as error:
            raise WireError("a message has the wrong shape") from error


def to_plain(value: Any, descriptors: list[int] | None = None) -> Any:
    """A message as dicts and lists, for JSON or marshal. A field that has its default is left out."""
    kind = type(value)
    if kind is list:
        return [to_plain(each, descriptors) for each in value]
    if kind is Descriptor and descriptors is not None:
        descriptors.append(value)
        return len(descriptors) - 1
    if kind is tuple or not isinstance(value, tuple):
        return value
    defaults, fields = kind._field_defaults, zip(kind._fields, value, strict=True)
    return {
        name: each if type(each) in _AS_THEY_ARE else to_plain(each, descriptors)
        for name, each in fields
        if each is not defaults.get(name, _NO_DEFAULT)
    }


def from_plain(shape: type[T], value: Any, descriptors: Sequence[int] = ()) -> T:
    """Undoes to_plain(). A message or a descriptor may be a field, an optional field, or the item of a `list`."""
    convert = _converter(cast(Any, shape))
    return convert(value, descriptors) if convert else value  # type: ignore[no-any-return]


@functools.cache
def _converter(shape: Any) -> _Converter | None:
    """None where the plain value will do. It is made ahead, since a fork copies each page of a type that it reads."""
    kind = getattr(shape, "__args__", [shape])[0]
    if getattr(shape, "__origin__", None) is list:
        item = _converter(kind)
        return item and (lambda value, descriptors: [item(each, descriptors) for each in value])
    if shape is Descriptor:
        return lambda value, descriptors: Descriptor(descriptors[value])
    if shape == Descriptor | None:
        return lambda value, descriptors: None if value is None else Descriptor(descriptors[value])
    if not hasattr(kind, "_fields"):
        return None
    names, defaults = kind._fields, kind._field_defaults
    nested = [(name, each) for name, of in kind.__annotations__.items() if (each := _converter(of))]

    def convert(value: Any, descriptors: Sequence[int]) -> Any:
        if type(value) is not dict:
            return value
        fields = defaults | value
        for name, inner in nested:
            if name in value:
                fields[name] = inner(value[name], descriptors)
        if len(fields) != len(names):
            raise TypeError(f"{kind.__name__} has other fields")
        return tuple.__new__(kind, map(fields.__getitem__, names))

    return convert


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
