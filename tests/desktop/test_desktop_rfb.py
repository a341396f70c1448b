"""What the host lets through between a sandbox's VNC server and a person's browser."""

import asyncio
import contextlib
import random
import struct

import pytest

from stockade.desktop.view import rfb

SIZE = (200, 100)


def reader(data, piece=7):
    pieces = (data[start : start + piece] for start in range(0, len(data), piece))

    async def read():
        return next(pieces, b"")

    return rfb.Reader(read)


def update(*rectangles, count=None):
    return struct.pack("!BxH", 0, len(rectangles) if count is None else count) + b"".join(rectangles)


def rectangle(encoding, body=b"", place=(0, 0, 16, 16)):
    return struct.pack("!HHHHi", *place, encoding) + body


PIXELS = [
    rectangle(0, bytes(16 * 16 * 4)),
    rectangle(1, struct.pack("!HH", 184, 84)),
    rectangle(7, b"\x80rgb"),
    rectangle(7, b"\x00\x90\x4e" + bytes(10_000)),
    rectangle(7, b"\x00" + bytes(9), (0, 0, 3, 1)),
    rectangle(7, b"\x50\x01\x01" + bytes(6) + bytes(8), (0, 0, 16, 4)),
    rectangle(7, b"\x60\x01\x02" + bytes(9) + b"\x05" + bytes(5)),
]


async def test_pixels_pass_unchanged():
    server = reader(update(*PIXELS) + update(*PIXELS, rectangle(-224), count=0xFFFF))
    assert [await rfb.update_from_server(server, SIZE) for _ in range(2)] == [update(*PIXELS)] * 2


@pytest.mark.parametrize(
    "message",
    [
        pytest.param(b"\2", id="bell"),
        pytest.param(b"\3\0\0\0\0\0\0\2rm", id="clipboard"),
        pytest.param(update(rectangle(-223)), id="resize"),
        pytest.param(update(rectangle(-239, bytes(2000))), id="cursor"),
        pytest.param(update(rectangle(-307, b"\0\0\0\1x")), id="name"),
        pytest.param(update(rectangle(7, b"\x90\3jpg")), id="JPEG"),
        pytest.param(update(rectangle(7, b"\xa0\3png")), id="PNG"),
        pytest.param(update(rectangle(7, b"\x80rgb", (190, 0, 11, 1))), id="off the screen"),
        pytest.param(update(rectangle(1, struct.pack("!HH", 185, 0))), id="copied from off the screen"),
        pytest.param(update(*[rectangle(7, b"\x80rgb", (0, 0, *SIZE))] * 5), id="many screens"),
        pytest.param(update(*[rectangle(7, b"\0\xff\xff\3" + bytes(65535))] * 7), id="many bytes"),
    ],
)
async def test_all_else_is_stopped(message):
    with pytest.raises(rfb.BadMessage):
        await rfb.update_from_server(reader(message, 4096), SIZE)


async def test_damaged_updates_raise_nothing_unexpected():
    chance, whole, passed = random.Random(8), update(*PIXELS[1:3], *PIXELS[4:]), 0
    for _ in range(2000):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        with contextlib.suppress(rfb.BadMessage, EOFError):
            clean = await rfb.update_from_server(reader(bytes(damaged), 100), SIZE)
            assert await rfb.update_from_server(reader(clean, 100), SIZE) == clean
            passed += 1
    assert 0 < passed < 2000


async def test_a_viewers_clipboard_and_settings_never_reach_the_sandbox():
    key = struct.pack("!BBxxI", 4, 1, 0x61)
    viewer = reader(b"\6\0\0\0\0\0\0\6secret" + struct.pack("!BxH2i", 2, 2, -223, -23) + key + b"\xfa\0\1\2")
    assert await rfb.from_viewer(viewer) == key
    with pytest.raises(rfb.BadMessage):
        await rfb.from_viewer(viewer)


async def test_a_server_may_not_choose_the_size_or_ask_for_a_password():
    for rest in (b"\1\2", b"\1\1" + bytes(4) + struct.pack("!HH", 65535, 65535)):
        with pytest.raises(rfb.BadMessage):
            await rfb.greet_server(reader(b"RFB 003.008\n" + rest), lambda data: asyncio.sleep(0), SIZE)
