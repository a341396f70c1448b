"""The loaded template's loop: it forks kernels and scripts, and tells their supervisor how each one ended."""

import contextlib
import fcntl
import os
import socket
import stat
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from stockade import wire
from stockade.guest import children, descriptors, fork_hooks, linux_unsafe
from stockade.guest.forking import fork, read_file, write_file
from stockade.guest.reactor import Reactor

if TYPE_CHECKING:
    from stockade.guest.python.interpreter import LoadedInterpreter

_GIVEN = 4  # an interpreter's control line, stdin, stdout and stderr
_NOT_STARTED = 125


class Tenant:
    """A supervisor that may ask for interpreters. This one shares the template's walls; a subclass adds others."""

    namespaces = 0  # how many descriptors of them come with each request

    def __init__(self, line: socket.socket, held: Sequence[int] = ()) -> None:
        line.setblocking(False)
        self.line = line
        self.held = held
        self.running = 0

    def before_fork(self, namespaces: Sequence[int]) -> None:
        pass

    def confine(self, namespaces: Sequence[int]) -> None:
        """Runs in the fork."""

    def seal(self) -> None:
        """Runs in the fork, once it has no more need to write to /proc."""

    def tell(self, ticket: int, ending: children.Exit, problem: str = "") -> None:
        with contextlib.suppress(OSError):
            descriptors.send(self.line, wire.dumps([ticket, ending, problem]))


class Forker:
    def __init__(self, interpreter: "LoadedInterpreter", line: socket.socket) -> None:
        self._library_files = _open_files(besides=line.fileno())
        self._interpreter = interpreter
        self._children: dict[int, tuple[Tenant, int]] = {}
        self.reactor = Reactor()
        children.on_child_exit(self.reactor, self._exited)

    @classmethod
    def load(cls, preload: Sequence[str], line: socket.socket, shared: bool) -> "Forker":
        """Says on `line` how it went. A `shared` template serves more than one sandbox."""
        linux_unsafe.set_dumpable(False)
        try:
            with fork_hooks.intercepting():
                from stockade.guest.python.interpreter import LoadedInterpreter

                forker = cls(LoadedInterpreter(preload, shared), line)
        except Exception as error:
            blamed = "preload" if type(error).__name__ == "PreloadError" else "problem"
            descriptors.send(line, wire.dumps({blamed: str(error)[:2000]}))
            os._exit(1)
        descriptors.send(line, wire.dumps({"ready": True}))
        return forker

    def add(self, tenant: Tenant) -> None:
        self.reactor.on_readable(tenant.line.fileno(), lambda: self._serve(tenant))

    def run(self) -> NoReturn:
        while True:
            self.reactor.turn()

    def _serve(self, tenant: Tenant) -> None:
        try:
            payload, given = descriptors.receive(tenant.line, 16)
        except BlockingIOError:
            return
        except OSError:
            payload, given = b"", []
        if len(payload) == wire.COUNT.size and len(given) == _GIVEN + tenant.namespaces:
            self._fork(tenant, wire.COUNT.unpack(payload)[0], given)
        else:
            self.reactor.on_readable(tenant.line.fileno(), None)
            tenant.line.close()
            descriptors.close_all(tenant.held)
        descriptors.close_all(given)

    def _fork(self, tenant: Tenant, ticket: int, given: list[int]) -> None:
        try:
            tenant.before_fork(given[_GIVEN:])
            pid = fork(lambda: self._become_interpreter(tenant, given), [*given, *tenant.held, *self._library_files])
        except OSError as error:
            cause = "the sandbox is at its `processes` limit" if isinstance(error, BlockingIOError) else error
            tenant.tell(ticket, children.Exit(_NOT_STARTED, 0.0, 0), f"cannot start Python: {cause}")
            return
        tenant.running += 1
        self._children[pid] = tenant, ticket

    def _exited(self, pid: int, ending: children.Exit) -> None:
        if pid in self._children:
            tenant, ticket = self._children.pop(pid)
            tenant.running -= 1
            tenant.tell(ticket, ending)

    def _become_interpreter(self, tenant: Tenant, given: list[int]) -> NoReturn:
        """Any step that fails ends the fork, before it has read a line of the agent's code."""
        fork_hooks.is_template = False
        children.stop_watching_exits()
        for number, descriptor in enumerate(given[1:_GIVEN]):
            os.dup2(descriptor, number)
        os.setsid()
        tenant.confine(given[_GIVEN:])
        _reopen(self._library_files)
        # select() and the limit on open files both want low numbers.
        control = fcntl.fcntl(given[0], fcntl.F_DUPFD_CLOEXEC, 3)
        descriptors.close_all(given)
        linux_unsafe.set_dumpable(True)
        _go_first_in_a_memory_kill()
        peak_reset = _open_peak_reset()
        tenant.seal()
        self._interpreter.serve(control, peak_reset)


def _go_first_in_a_memory_kill() -> None:
    """Ahead of the supervisor."""
    try:
        write_file("/proc/self/oom_score_adj", b"1000")
    except PermissionError:
        # Inside another sandbox, which has put all of us there already.
        if int(read_file("/proc/self/oom_score_adj")) != 1000:
            raise


def _open_peak_reset() -> int:
    try:
        return os.open("/proc/self/clear_refs", os.O_WRONLY)
    except (FileNotFoundError, PermissionError):
        return -1


def _open_files(besides: int) -> dict[int, tuple[str, int]]:
    """The descriptors that preloaded libraries keep, each with a path and offset to open it again from."""
    found = {}
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2, besides}:
        with contextlib.suppress(OSError):
            is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
            path = os.readlink(f"/proc/self/fd/{descriptor}") if is_file else os.devnull
            found[descriptor] = path, os.lseek(descriptor, 0, os.SEEK_CUR) if is_file else 0
    return found


def _reopen(files: dict[int, tuple[str, int]]) -> None:
    """An inherited descriptor would be shared with every sibling sandbox."""
    for descriptor, (path, offset) in files.items():
        fresh = os.open(path if os.path.isfile(path) else os.devnull, os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(fresh, offset, os.SEEK_SET)
        if fresh != descriptor:  # equal if the library itself closed it at the fork
            os.dup2(fresh, descriptor, inheritable=False)
        os.close(fresh)
