"""The part of VNC's protocol (RFC 6143, with the Tight encoding) that may pass between a sandbox and a browser.

The host greets each side itself and reads every message. Towards the browser go only rectangles of pixels, on a screen
of the size that the host knows: no clipboard, bell, cursor, name or resize, and no JPEG for a native decoder to parse.
"""

import asyncio
import struct
from collections.abc import AsyncIterator, Awaitable, Callable

from stockade.desktop.geometry import Size

_VERSION = b"RFB 003.008\n"
_NO_PASSWORD, _SHARED, _ACCEPTED = b"\1", b"\1", bytes(4)
# 32 bits, 24 of them used, little-endian true colour, with red lowest: what noVNC asks for.
_PIXEL_FORMAT = struct.pack("!BBBBHHHBBB3x", 32, 24, 0, 1, 255, 255, 255, 0, 8, 16)
_RAW, _COPY, _TIGHT, _LAST_RECTANGLE, _LIGHT_COMPRESSION = 0, 1, 7, -224, -255
_ENCODINGS = (_COPY, _TIGHT, _RAW, _LAST_RECTANGLE, _LIGHT_COMPRESSION)
_RECTANGLE = struct.Struct("!HHHHi")
_TIGHT_FILL, _TIGHT_PALETTE, _TIGHT_LEFT_PLAIN = 8, 1, 12
_SCREENS_IN_AN_UPDATE = 4
_LONGEST_CLIPBOARD = 1 << 20

SET_PIXEL_FORMAT, SET_ENCODINGS, UPDATE_REQUEST, KEY, POINTER, CLIPBOARD = 0, 2, 3, 4, 5, 6
_LENGTHS = {SET_PIXEL_FORMAT: 19, SET_ENCODINGS: 3, UPDATE_REQUEST: 9, KEY: 7, POINTER: 5, CLIPBOARD: 7}

Write = Callable[[bytes], Awaitable[None]]


class BadMessage(Exception):
    """One side sent what it should not have."""


class Reader:
    def __init__(self, read: Callable[[], Awaitable[bytes]]) -> None:
        """`read` gives b"" at the end."""
        self._read = read
        self._unread = bytearray()

    async def take(self, count: int) -> bytes:
        while len(self._unread) < count:
            if not (more := await self._read()):
                raise EOFError
            self._unread += more
        taken = bytes(self._unread[:count])
        del self._unread[:count]
        return taken

    async def expect(self, wanted: bytes, what: str) -> None:
        if await self.take(len(wanted)) != wanted:
            raise BadMessage(f"an unexpected {what}")


async def greet_server(server: Reader, write: Write, size: Size) -> None:
    await server.expect(_VERSION, "version")
    await write(_VERSION)
    if _NO_PASSWORD not in await server.take((await server.take(1))[0]):
        raise BadMessage("a demand for a password")
    await write(_NO_PASSWORD)
    await server.expect(_ACCEPTED, "refusal")
    await write(_SHARED)
    await server.expect(struct.pack("!HH", *size), "screen size")
    if (name_length := int.from_bytes((await server.take(20))[16:])) > 1000:
        raise BadMessage("too long a name")
    await server.take(name_length)
    encodings = struct.pack(f"!BxH{len(_ENCODINGS)}i", SET_ENCODINGS, len(_ENCODINGS), *_ENCODINGS)
    await write(struct.pack("!B3x", SET_PIXEL_FORMAT) + _PIXEL_FORMAT + encodings)


async def greet_viewer(viewer: Reader, write: Write, size: Size) -> None:
    await write(_VERSION)
    await viewer.expect(_VERSION, "version")
    await write(b"\1" + _NO_PASSWORD)
    await viewer.expect(_NO_PASSWORD, "kind of security")
    await write(_ACCEPTED)
    await viewer.take(1)  # whether to share, which is not its choice
    await write(struct.pack("!HH16sI", *size, _PIXEL_FORMAT, 8) + b"Stockade")


async def from_viewer(viewer: Reader) -> bytes:
    """The next update request, key or pointer message. Its settings and its clipboard stop here."""
    while True:
        kind = (await viewer.take(1))[0]
        if kind not in _LENGTHS:
            raise BadMessage(f"a message of kind {kind}")
        body = await viewer.take(_LENGTHS[kind])
        if kind in (UPDATE_REQUEST, KEY, POINTER):
            return bytes([kind]) + body
        if kind == SET_PIXEL_FORMAT and body[3:16] != _PIXEL_FORMAT[:13]:
            raise BadMessage("a pixel format other than 32-bit colour")
        if kind == SET_ENCODINGS:
            await viewer.take(4 * int.from_bytes(body[1:]))
        elif kind == CLIPBOARD:
            if (length := int.from_bytes(body[3:])) > _LONGEST_CLIPBOARD:
                raise BadMessage("too much clipboard text")
            await viewer.take(length)


def foreign_key(message: bytes) -> tuple[int, bool] | None:
    """The keysym and whether it goes down, if this is the key of a character outside ASCII."""
    keysym = int.from_bytes(message[4:])
    is_foreign = message[0] == KEY and (0xA0 <= keysym < 0xFD00 or 0x100_0000 <= keysym <= 0x110_FFFF)
    return (keysym, bool(message[1])) if is_foreign else None


async def update_from_server(server: Reader, size: Size) -> bytes:
    """The next update, whole, with the true count of its rectangles."""
    await server.expect(b"\0", "kind of message")
    count, room = int.from_bytes((await server.take(3))[1:]), _SCREENS_IN_AN_UPDATE * size[0] * size[1]
    rectangles = []
    for index in range(count):
        x, y, width, height, encoding = _RECTANGLE.unpack(header := await server.take(_RECTANGLE.size))
        if encoding == _LAST_RECTANGLE:
            break
        _require_on_screen(x, y, width, height, size)
        if (room := room - width * height) < 0:
            raise BadMessage("too large an update")
        if encoding == _RAW:
            body = await server.take(width * height * 4)
        elif encoding == _COPY:
            body = await server.take(4)
            _require_on_screen(int.from_bytes(body[:2]), int.from_bytes(body[2:]), width, height, size)
        elif encoding == _TIGHT:
            body = b"".join([part async for part in _tight(server, width, height)])
        else:
            raise BadMessage(f"the encoding {encoding}")
        room -= max(0, len(body) // 4 - width * height)
        rectangles.append(header + body)
        if index % 256 == 255:
            await asyncio.sleep(0)  # other sandboxes share this thread
    return struct.pack("!BxH", 0, len(rectangles)) + b"".join(rectangles)


async def _tight(server: Reader, width: int, height: int) -> AsyncIterator[bytes]:
    """Finds where the rectangle ends, without inflating it."""
    yield (control := await server.take(1))
    if (method := control[0] >> 4) == _TIGHT_FILL:
        yield await server.take(3)
        return
    if method > _TIGHT_FILL:
        raise BadMessage("a JPEG or PNG image")
    length = width * height * 3
    if method & 4:
        yield (chosen := await server.take(1))
        if chosen[0] == _TIGHT_PALETTE:
            yield (last_colour := await server.take(1))
            yield await server.take(3 * (last_colour[0] + 1))
            length = height * (width if last_colour[0] > 1 else (width + 7) // 8)
        elif chosen[0]:
            raise BadMessage(f"the filter {chosen[0]}")
    if length >= _TIGHT_LEFT_PLAIN:
        length = 0
        for shift in (0, 7, 14):  # seven bits at a time, and then eight
            yield (piece := await server.take(1))
            length |= (piece[0] if shift == 14 else piece[0] & 0x7F) << shift
            if piece[0] < 0x80:
                break
    yield await server.take(length)


def _require_on_screen(x: int, y: int, width: int, height: int, size: Size) -> None:
    if not (width and height and x + width <= size[0] and y + height <= size[1]):
        raise BadMessage("a rectangle that is not on the screen")
