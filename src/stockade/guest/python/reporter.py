"""An interpreter's line to the supervisor: orders come in; results, denials and a summary go out."""

import os
import socket
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

from stockade.guest.interpreters import STANDARD_STREAMS, Order
from stockade.linux import descriptors
from stockade.protocol import wire
from stockade.protocol.bundle import FILENAME_PREFIX
from stockade.protocol.messages import Raised

_MOST_RESULTS = 1000
_LONGEST_VALUE = 4000
_LONGEST_TRACEBACK = 20_000
_NOT_THE_AGENTS = (FILENAME_PREFIX, "<frozen ", sysconfig.get_path("stdlib") + os.sep)
_ORDERS = wire.Reader[Order](Order)


class Reporter:
    _line: socket.socket  # once orders are read

    def __init__(self) -> None:
        self._descriptor = -1
        self._pid = 0
        self._main_thread = threading.get_ident()  # the same in every fork, and after a restore
        self._lock = threading.RLock()
        self._sending = False
        self._interrupt_waiting = False
        self._shown = 0
        self._room = 0
        self.roles: dict[str, int] = {}  # the descriptors that Stockade gave this process
        self.identities: dict[str, tuple[int, int]] = {}  # by which they are known, wherever the agent moves them
        self.max_output = 0
        self.truncated = False
        self.interruptible = False

    def connect(self, descriptor: int, peak_reset: int = -1) -> None:
        """Before the agent's code runs."""
        self._descriptor = descriptor
        self._pid = os.getpid()
        self.roles = {"stdout": 1, "stderr": 2, "control": descriptor}
        self.roles |= {"peak": peak_reset} if peak_reset >= 0 else {}
        self.identities = {role: ((info := os.fstat(each)).st_dev, info.st_ino) for role, each in self.roles.items()}

    def adopt(self, identities: dict[str, tuple[int, int]]) -> None:
        """In a process that was restored from an image."""
        self._pid, self.identities = os.getpid(), identities

    @property
    def in_own_process(self) -> bool:
        """False in a process that the agent's code forked, which must keep off the line."""
        return os.getpid() == self._pid

    def orders(self, first: Order | None) -> Iterator[tuple[Order, list[int]]]:
        """Each with the descriptors that came for it."""
        decoder, given = wire.Decoder(wire.MAX_FROM_HOST), list[int]()
        line = self._line = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fileno=self._descriptor)
        if first:
            yield first, []
        while (received := descriptors.receive(line))[0]:
            given += received[1]
            for kind, _, payload in decoder.feed(received[0]):
                if kind == wire.OPEN:
                    for_it, given = given, []
                    yield _ORDERS.decode(payload), for_it
                elif payload == STANDARD_STREAMS:  # of a script that takes an unused kernel's place
                    for number, descriptor in enumerate(given):
                        os.dup2(descriptor, number)
                    descriptors.close_all(given)
                    given = []

    def close(self) -> None:
        self._line.close()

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

    def give(self, descriptor: int) -> None:
        """The frame is so small that it is sent whole or not at all."""
        if not self.in_own_process:
            raise ConnectionRefusedError
        with self._lock:
            descriptors.send(self._line, wire.frame(wire.OPEN, 0), [descriptor])

    def _write(self, data: bytes) -> None:
        if not self.in_own_process:
            return
        on_main_thread = threading.get_ident() == self._main_thread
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


def describe(error: BaseException) -> Raised:
    """In plain text, with the frames of the agent's own code alone."""
    try:
        value = str(error)
    except Exception:
        value = "<the exception could not be printed>"
    name = type(error).__name__
    try:
        text = _traceback(error)
    except Exception:  # an exception's own attributes can raise
        text = f"{name}: {value}\n"
    return raised(name, value, text)


def raised(name: str, value: str, text: str) -> Raised:
    return Raised(_fitted(name, 200), _fitted(value, _LONGEST_VALUE), _fitted(text, _LONGEST_TRACEBACK))


def _traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        each = pending.pop()
        each.stack[:] = [frame for frame in each.stack if is_the_agents(frame.filename)]
        pending += [linked for linked in (each.__cause__, each.__context__, *(each.exceptions or ())) if linked]
    return "".join(summary.format())


def is_installed(filename: str) -> bool:
    return "/site-packages/" in filename or "/dist-packages/" in filename


def is_the_agents(filename: str) -> bool:
    # Cython reports its frames under relative paths, such as pandas/_libs/index.pyx.
    is_cython = filename.endswith((".pyx", ".pxi", ".pxd"))
    return not (is_installed(filename) or is_cython or filename.startswith(_NOT_THE_AGENTS))


def _fitted(text: str, longest: int) -> str:
    if len(text) > longest:
        text = f"{text[: longest // 2]}\n[...]\n{text[-longest // 2 :]}"
    return text.encode("utf-8", "backslashreplace").decode()
