"""The supervisor's side of a Python process that the fork server puts into this sandbox, and what the two say."""

import contextlib
import errno
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from stockade.linux import descriptors
from stockade.linux.processes import Exit
from stockade.linux.reactor import Reactor
from stockade.protocol import wire
from stockade.protocol.messages import Carried, Raised

if TYPE_CHECKING:
    from stockade.guest.calls import CallRelay

# In place of an exit status: the fork server is gone, so nobody could tell us how this interpreter ends.
ORPHANED = -128
_ORPHAN_CHECKS = 200
_MOST_SOCKETS = 8


class Setup(NamedTuple):
    """What a freshly forked interpreter needs to know before it runs anything."""

    env: Mapping[str, str]
    cpus: float
    max_output: int
    modules: Sequence[str] | None
    commands: Sequence[str] | None
    workdir: str
    served_from: str | None = None
    functions: str = ""


class Jupyter(NamedTuple):
    """Where a kernel for another language is to listen, and the tag of its processes."""

    language: str
    address: str
    first_port: int
    tag: int


class CellOrder(NamedTuple):
    code: str
    env: Mapping[str, str]
    tag: int
    setup: Setup | None = None  # with the first one
    jupyter: Jupyter | None = None


class ScriptOrder(NamedTuple):
    argv: list[str]
    folder: str
    tag: int
    setup: Setup


class SaveOrder(NamedTuple):
    """It and LoadOrder come with descriptors, and are answered with a Carried."""

    layer: str | None
    known: Sequence[str]
    library: str


class LoadOrder(NamedTuple):
    layers: Sequence[tuple[str, int, int]]
    library: str
    reseeds: bool
    setup: Setup
    tag: int


Order = CellOrder | ScriptOrder | SaveOrder | LoadOrder
Errand = Callable[[Carried | OSError], object]  # is told how a SaveOrder or a LoadOrder went
# The payloads of the frames that carry descriptors to an interpreter.
STANDARD_STREAMS, FOR_AN_ERRAND = b"", b"errand"


class Summary(NamedTuple):
    """An interpreter's account of how its code ended."""

    error: Raised | None = None
    out_of_memory: bool = False
    truncated: bool = False
    cpu_time: float = 0.0
    peak_memory: int = 0


class Ended(NamedTuple):
    """From the fork server."""

    ticket: int
    exit: Exit
    problem: str


SUMMARIES = wire.Reader[Summary](Summary)
ANSWERS = wire.Reader[Carried](Carried)
_ENDINGS = wire.Reader[Ended](Ended)


class Forks:
    """Starts interpreters, and hears how they ended."""

    def __init__(self, reactor: Reactor) -> None:
        self.reactor = reactor
        self._waiting: dict[int, Callable[[Exit, str], None]] = {}
        self.server_pid = 0  # where it is inside the sandbox
        self.bystanders: Sequence[int] = ()  # an engine's processes in our namespace, which may carry the channel
        self.calls: CallRelay | None = None  # takes the sockets that interpreters send

    def request(self, given: Sequence[int], on_exit: Callable[[Exit, str], None]) -> None:
        raise OSError(errno.ENOTSUP, "this sandbox runs only commands")

    def child_exited(self, pid: int, ending: Exit) -> None:
        """Called for each child of ours that is no command."""

    def wake_server(self) -> None:
        """Called whenever we come to depend on the fork server."""


class ServedForks(Forks):
    """Asks the fork server, whose children they are."""

    def __init__(self, reactor: Reactor, server: socket.socket, namespaces: Sequence[int]) -> None:
        super().__init__(reactor)
        self._server = server
        self._namespaces = namespaces
        self._last_ticket = 0
        reactor.on_readable(server.fileno(), self._read)

    def request(self, given: Sequence[int], on_exit: Callable[[Exit, str], None]) -> None:
        self.wake_server()
        self._last_ticket += 1
        with contextlib.suppress(ConnectionError):  # it has just died, which _read() is about to see
            descriptors.send(self._server, wire.COUNT.pack(self._last_ticket), [*given, *self._namespaces])
        self._waiting[self._last_ticket] = on_exit

    def _read(self) -> None:
        if ended := descriptors.receive_message(self._server, _ENDINGS):
            self._waiting.pop(ended.ticket)(ended.exit, ended.problem)
        else:
            self._server_died()

    def _server_died(self) -> None:
        os._exit(1)


class Interpreter:
    """A kernel or a script. It runs the agent's code, so it gets no more trust than that code."""

    def __init__(self, reactor: Reactor, forks: Forks, stdio: Sequence[int]) -> None:
        self._reactor = reactor
        self._forks = forks
        self._decoder = wire.Decoder(wire.MAX_FROM_GUEST // 2)
        self._unsent = bytearray()
        self._doomed = False
        self._has_hung_up = False
        self._left_unread = False
        self.pid = 0
        self.on_started: Callable[[], object] = lambda: None
        self.on_frame: Callable[[int, bytes], object] = lambda kind, payload: None
        self.on_exit: Callable[[Exit, str], object] = lambda ending, problem: None
        ours, theirs = socket.socketpair()
        with ours, theirs:
            forks.request([theirs.fileno(), *stdio], self._exited)
            self._control = ours.detach()
        os.set_blocking(self._control, False)
        reactor.on_readable(self._control, self._read)

    def send(self, order: Order) -> None:
        self._unsent += wire.frame(wire.OPEN, 0, wire.encode(order))
        self._write()

    def give(self, purpose: bytes, given: Sequence[int]) -> None:
        """Descriptors for the next order."""
        if self._unsent:
            raise OSError(errno.EBUSY, "the kernel is busy")
        line = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fileno=self._control)
        try:
            descriptors.send(line, wire.frame(wire.EVENT, 0, purpose), given)
        finally:
            line.detach()

    def missed_its_order(self, ending: Exit) -> bool:
        """It ended before it had read the last one, and not because it could not start."""
        return self._left_unread and (self.pid > 0 or ending.status < 0)

    def signal(self, number: int) -> None:
        self._forks.wake_server()
        self._doomed |= number == signal.SIGKILL
        if self.pid and self._control >= 0:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
        if self._forks.calls and number in (signal.SIGINT, signal.SIGKILL):
            self._forks.calls.cancel(self)

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._control, self._unsent)]
        except OSError as error:
            if error.errno != errno.EAGAIN:
                # After any other error a later order may still be read, and must not be sent again.
                self._left_unread |= isinstance(error, ConnectionError)
                self._unsent.clear()
        self._reactor.on_writable(self._control, self._write if self._unsent else None)

    def _read(self) -> bool:
        try:
            data = self._receive(self._forks.calls) if self._forks.calls else os.read(self._control, 65536)
            if not data:
                raise EOFError
            for kind, _, payload in self._decoder.feed(data):
                self._deliver(kind, payload)
        except BlockingIOError:
            return False
        except (EOFError, ConnectionError) as error:
            # A socket that is closed with bytes unread resets its peer.
            self._left_unread |= isinstance(error, ConnectionResetError)
            self._has_hung_up = True
            self._forks.wake_server()
            self._reactor.on_readable(self._control, None)
            return False
        except wire.WireError:
            self._reactor.on_readable(self._control, None)
            self.signal(signal.SIGKILL)
            return False
        return True

    def _receive(self, calls: "CallRelay") -> bytes:
        line = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fileno=self._control)
        try:
            data, given, _, _ = socket.recv_fds(line, 65536, _MOST_SOCKETS)
        finally:
            line.detach()
        for descriptor in given:
            os.set_inheritable(descriptor, False)
        calls.take(self, given)
        return data

    def _deliver(self, kind: int, payload: bytes) -> None:
        if kind == wire.OPEN:  # it only brought a socket
            return
        if self.pid:
            self.on_frame(kind, payload)
            return
        # The first frame comes before any of the agent's code has run.
        self.pid = int(payload)
        if self._doomed:
            self.signal(signal.SIGKILL)
        self.on_started()

    def _exited(self, ending: Exit, problem: str) -> None:
        if ending.status == ORPHANED:
            self.signal(signal.SIGKILL)
            self._exit_once_gone(ending._replace(status=-signal.SIGKILL), problem, _ORPHAN_CHECKS)
            return
        for _ in range(16):
            if not self._read():
                break
        self._reactor.on_readable(self._control, None)
        self._reactor.on_writable(self._control, None)
        os.close(self._control)
        self._control = -1
        self._left_unread |= bool(self._unsent)
        self.on_exit(ending, problem)

    def _exit_once_gone(self, ending: Exit, problem: str, checks: int) -> None:
        """Its memory is free only then. After a memory kill, a fork server loaded sooner could get us killed too."""
        if checks and (os.path.exists(f"/proc/{self.pid}") if self.pid else not self._has_hung_up):
            self._reactor.after(0.01, lambda: self._exit_once_gone(ending, problem, checks - 1))
        else:
            self._exited(ending, problem)
