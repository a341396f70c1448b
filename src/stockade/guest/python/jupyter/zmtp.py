"""The client's end of one ZeroMQ connection (ZMTP 3.0, with no security), since an image need not have pyzmq."""

import socket

_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_MORE, _LONG, _COMMAND = 1, 2, 4


class Peer:
    def __init__(self, connection: socket.socket, kind: bytes) -> None:
        """`kind` is DEALER, or SUB for all that is published."""
        self._connection = connection
        connection.sendall(_GREETING)
        self._read(len(_GREETING))
        connection.sendall(_frame(_COMMAND, b"\x05READY\x0bSocket-Type" + len(kind).to_bytes(4) + kind))
        self._next_frame()
        if kind == b"SUB":
            self.send([b"\x01"])

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, parts: list[bytes]) -> None:
        self._connection.sendall(b"".join(_frame(_MORE, each) for each in parts[:-1]) + _frame(0, parts[-1]))

    def receive(self) -> list[bytes]:
        """One message's parts, or none for a command."""
        flags, parts = _MORE, []
        while flags & _MORE:
            flags, part = self._next_frame()
            parts.append(part)
        return [] if flags & _COMMAND else parts

    def _next_frame(self) -> tuple[int, bytes]:
        flags = self._read(1)[0]
        return flags, self._read(int.from_bytes(self._read(8 if flags & _LONG else 1)))

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (piece := self._connection.recv(min(size - len(data), 1 << 20))):
                raise ConnectionResetError("the kernel hung up")
            data += piece
        return bytes(data)


def _frame(flags: int, part: bytes) -> bytes:
    is_long = len(part) > 255
    return bytes([flags | _LONG * is_long]) + len(part).to_bytes(8 if is_long else 1) + part
