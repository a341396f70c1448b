"""An interpreter's line to the supervisor: orders come in; results, denials and a report go out."""

import os
import socket
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from stockade import wire
from stockade.guest import descriptors

_MOST_RESULTS = 1000


class Reporter:
    def __init__(self) -> None:
        self._descriptor = -1
        self._pid = 0
        self._lock = threading.RLock()
        self._sending = False
        self._interrupt_waiting = False
        self._shown = 0
        self._room = 0
        self.max_output = 0
        self.truncated = False
        self.interruptible = False

    def connect(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pid = os.getpid()
        self.send(wire.EVENT, b"%d" % self._pid)

    @property
    def in_own_process(self) -> bool:
        """False in a process that the agent's code forked, which must keep off the line."""
        return os.getpid() == self._pid

    def orders(self) -> Iterator[dict[str, Any]]:
        decoder = wire.Decoder(wire.MAX_FROM_HOST)
        data = self._first_read()
        while data:
            for kind, _, payload in decoder.feed(data):
                if kind == wire.OPEN:
                    yield wire.loads(payload)
            data = os.read(self._descriptor, 65536)

    def _first_read(self) -> bytes:
        """A script that takes an unused kernel's place brings its own standard streams."""
        line = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fileno=self._descriptor)
        data, stdio = descriptors.receive(line)
        line.detach()
        for number, descriptor in enumerate(stdio):
            os.dup2(descriptor, number)
        descriptors.close_all(stdio)
        return data

    def begin(self) -> None:
        self._shown, self._room, self.truncated = 0, self.max_output, False

    def on_sigint(self, number: int, frame: FrameType | None) -> None:
        if not self.interruptible:
            return
        if self._sending:  # half a frame would garble the line
            self._interrupt_waiting = True
            return
        raise KeyboardInterrupt

    def show(self, forms: dict[str, bytes], last_expression: bool = False) -> None:
        """Sends one displayed result. The last expression always has room: the host drops others for it."""
        room = self.max_output if last_expression else self._room * (self._shown < _MOST_RESULTS)
        if sum(map(len, forms.values())) > room:
            self.truncated = True
            if not last_expression:
                return
            forms = {"text/plain": _without_middle(forms.get("text/plain", b""), room)}
        self._shown += 1
        self._room -= sum(map(len, forms.values()))
        frames = [
            wire.frame(wire.PART, 0, b"%s\n%s" % (mime.encode("ascii", "replace"), data[at : at + wire.CHUNK]))
            for mime, data in forms.items()
            for at in range(0, len(data) or 1, wire.CHUNK)
        ]
        self._write(b"".join(frames) + wire.frame(wire.SHOWN, 0, b"last" if last_expression else b""))

    def send(self, kind: int, payload: bytes) -> None:
        self._write(wire.frame(kind, 0, payload))

    def _write(self, data: bytes) -> None:
        if not self.in_own_process:
            return
        on_main_thread = threading.get_ident() == threading.main_thread().ident
        with self._lock:
            self._sending = on_main_thread
            try:
                rest = memoryview(data)
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
            finally:
                self._sending = False
        if on_main_thread and self._interrupt_waiting:
            self._interrupt_waiting = False
            raise KeyboardInterrupt


def _without_middle(text: bytes, room: int) -> bytes:
    if len(text) <= room:
        return text
    half = max(0, room - 5) // 2
    return text[:half] + b" ... " + text[len(text) - half :]
