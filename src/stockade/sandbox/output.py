"""Keeps what an execution prints and displays, within `max_output` however much arrives."""

import re

from stockade.protocol import wire
from stockade.results import Result

_ROOM_FOR_MARKER = 40
_MOST_RESULTS = 1001
_MOST_FORMS = 32
_MIME = re.compile(rb"[\x20-\x7e]{1,200}")


class Text:
    """The head and the tail of one of the two output streams."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2 + 1
        self._head = bytearray()
        self._tail = bytearray()
        self.size = 0

    def add(self, data: bytes) -> None:
        self.size += len(data)
        room = self._half - len(self._head)
        self._head += data[:room]
        if len(data) > room:
            self._tail += data[room:]
            del self._tail[: -self._half]

    def since(self, offset: int) -> bytes:
        """All that came after the first `offset` bytes and is still kept."""
        return bytes(self._head[offset:] + self._tail[max(0, len(self._tail) - (self.size - offset)) :])

    def render(self, room: int) -> str:
        kept = self._head + self._tail
        if self.size <= room:
            return kept.decode(errors="replace")
        half = max(0, room - _ROOM_FOR_MARKER) // 2
        head_end, tail_start = _boundary(kept, half, -1), _boundary(kept, len(kept) - half, 1)
        cut = self.size - head_end - (len(kept) - tail_start)
        head, tail = kept[:head_end].decode(errors="replace"), kept[tail_start:].decode(errors="replace")
        return f"{head}\n[... {cut} bytes cut ...]\n{tail}"


def render_both(stdout: Text, stderr: Text, limit: int) -> tuple[str, str]:
    """The streams share the limit, and a flood on one cannot push out the other."""
    for_stderr = min(stderr.size, max(limit // 2, limit - stdout.size))
    return stdout.render(limit - for_stderr), stderr.render(for_stderr)


def _boundary(data: bytearray, at: int, step: int) -> int:
    """The nearest place that is not inside a UTF-8 character."""
    for _ in range(3):
        if 0 < at < len(data) and data[at] & 0xC0 == 0x80:
            at += step
    return at


class Displays:
    """Puts displayed results together from their frames."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._forms: dict[str, bytearray] = {}
        self._incoming = 0
        self._kept = 0
        self.results: list[Result] = []
        self.truncated = False

    def add_part(self, payload: bytes) -> None:
        mime, separator, data = payload.partition(b"\n")
        if not separator:
            raise wire.WireError("a part of a result has no type")
        self._incoming += len(data)
        if self._incoming > self._limit or not _MIME.fullmatch(mime):
            self.truncated = True
        elif mime.decode() in self._forms or len(self._forms) < _MOST_FORMS:
            self._forms.setdefault(mime.decode(), bytearray()).extend(data)

    def finish_result(self, is_last_expression: bool) -> Result | None:
        """Gives the result, if it is kept."""
        forms, size = self._forms, self._incoming
        self._forms, self._incoming = {}, 0
        while is_last_expression and size <= self._limit and not self._has_room_for(size):
            self._kept -= sum(map(len, self.results.pop().data.values()))
            self.truncated = True
        if not self._has_room_for(size):
            self.truncated = True
        elif forms:
            self._kept += sum(map(len, forms.values()))
            self.results.append(Result({mime: bytes(data) for mime, data in forms.items()}, is_last_expression))
            return self.results[-1]
        return None

    def _has_room_for(self, size: int) -> bool:
        return self._kept + size <= self._limit and len(self.results) < _MOST_RESULTS
