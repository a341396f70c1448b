"""Finds the server name in a TLS ClientHello (RFC 8446, 6066). Anything irregular is a ValueError.

OpenSSL could do it, but these bytes come from the sandbox and are better kept away from C.
"""

HANDSHAKE = 0x16
LONGEST_HELLO = 1 << 16


class Incomplete(Exception):
    """More bytes are needed."""


class _Fields:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, count: int) -> bytes:
        self._at += count
        if self._at > len(self._data):
            raise ValueError("a field runs past the end")
        return self._data[self._at - count : self._at]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width))

    def sized(self, width: int) -> bytes:
        return self.take(self.number(width))


def server_name(data: bytes) -> str | None:
    hello = _Fields(_client_hello(data))
    hello.take(2 + 32)  # version and random
    for width in (1, 2, 1):  # session, cipher suites, compression
        hello.sized(width)
    extensions = _Fields(hello.sized(2) if hello else b"")
    names = []
    while extensions:
        kind, content = extensions.number(2), _Fields(extensions.sized(2))
        if kind == 0:
            listed = _Fields(content.sized(2))
            if content:
                raise ValueError("something follows the list of names")
            while listed:
                names.append((listed.number(1), listed.sized(2)))
    # With two names, we and the server might each read a different one.
    if hello or len(names) > 1 or any(kind for kind, _ in names):
        raise ValueError("the hello is irregular")
    return names[0][1].decode("ascii") if names else None


def _client_hello(data: bytes) -> bytes:
    """The message may be spread over many records."""
    message, at = bytearray(), 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        header = data[at : at + 5]
        length = int.from_bytes(header[3:])
        if len(header) == 5 and (header[0] != HANDSHAKE or not length):
            raise ValueError("not a handshake")
        at += 5 + length
        if at > LONGEST_HELLO:
            raise ValueError("the hello is too long")
        if at > len(data):
            raise Incomplete
        message += data[at - length : at]
    if message[0] != 1 or len(message) != 4 + int.from_bytes(message[1:4]):
        raise ValueError("not one ClientHello")
    return bytes(message[4:])
