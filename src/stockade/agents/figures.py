"""Images on their way to a model. One that its API rejects would fail every later turn of the conversation."""

import base64
import struct

from stockade.sandbox.tools.model import ToolImage

LARGEST = 3 << 20  # 4 MiB in base64
LONGEST_SIDE = 8000
LIMITS = f"a whole PNG or JPEG of at most {LARGEST >> 20} MiB and {LONGEST_SIDE} pixels a side"

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_END = b"IEND\xaeB`\x82"
_JPEG_START = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_JPEG_SEGMENTS = 1000


class Figure(ToolImage):
    """An image within LIMITS."""

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{self.base64}"


def looks_like_image(data: bytes) -> bool:
    return data.startswith((_PNG_START, _JPEG_START))


def as_figure(data: bytes) -> Figure | None:
    """None if it is outside LIMITS. The type comes from the bytes, whatever the guest calls them; none is decoded."""
    if len(data) > LARGEST:
        return None
    try:
        if data.startswith(_PNG_START) and data.endswith(_PNG_END):
            mime, sides = "image/png", struct.unpack_from(">II", data, len(_PNG_START))
        elif data.startswith(_JPEG_START) and _JPEG_END in data:
            mime, sides = "image/jpeg", _jpeg_sides(data)
        else:
            return None
    except struct.error:
        return None
    return Figure(data, mime) if all(0 < side <= LONGEST_SIDE for side in sides) else None


def _jpeg_sides(data: bytes) -> tuple[int, ...]:
    position = 2
    for _ in range(_MOST_JPEG_SEGMENTS):
        marker, length = struct.unpack_from(">xBH", data, position)
        if marker in _JPEG_FRAMES:
            return struct.unpack_from(">HH", data, position + 5)
        position += 2 + length
    return 0, 0
