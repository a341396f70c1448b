"""The fork server has IPython loaded. It forks kernels and scripts, and tells their supervisor how each one ended."""

import contextlib
import fcntl
import os
import socket
import stat
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from stockade.guest.interpreters import Ended
from stockade.jail.orders import Loads
from stockade.linux import descriptors, processes, syscalls_unsafe
from stockade.linux.descriptors import read_file, write_file
from stockade.linux.processes import fork
from stockade.linux.reactor import Reactor
from stockade.protocol import wire
from stockade.protocol.messages import Loaded, NotLoaded

if TYPE_CHECKING:
    from stockade.guest.python.interpreter import LoadedInterpreter

_NOT_STARTED = 125
# More than a supervisor has descriptors for. One that lets so many wait is not reading them.
_MOST_UNTOLD = 8192
_ONLY_FOR_THREADS = ("threading", "logging", "concurrent.futures.thread", "IPython.core.history")

_is_server = False  # and not a fork of it


class _ForkRequest(NamedTuple):
    """From a supervisor, which may be hostile: a number and descriptors, so that there is nothing to parse."""

    ticket: int
    given: Sequence[int]

    @classmethod
    def of(cls, payload: bytes, given: list[int], namespaces: int) -> "_ForkRequest | None":
        if len(payload) != wire.COUNT.size or len(given) != 4 + namespaces:
            return None
        return cls(wire.COUNT.unpack(payload)[0], given)


class Tenant:
    """A supervisor that may ask for interpreters. This one shares the fork server's walls; a subclass adds others."""

    namespaces = 0  # how many descriptors of them come with each request

    def __init__(self, line: socket.socket, held: Sequence[int] = ()) -> None:
        line.setblocking(False)
        self.line = line
        self.held = held
        self.running = 0
        self.untold: deque[Ended] = deque()

    def before_fork(self, namespaces: Sequence[int]) -> None:
        pass

    def confine(self, namespaces: Sequence[int]) -> None:
        """Runs in the fork."""

    def seal(self) -> None:
        """Runs in the fork, once it has no more need to write to /proc."""


class ForkServer:
    def __init__(self, interpreter: "LoadedInterpreter", line: int) -> None:
        self.library_files = _open_files(besides=line)
        self._interpreter = interpreter
        self._children: dict[int, tuple[Tenant, int]] = {}
        self.reactor = Reactor()

    @classmethod
    def load(cls, loads: Loads, line: socket.socket, shared: bool) -> "ForkServer":
        """Says on `line` how it went. A `shared` one serves more than one sandbox."""
        syscalls_unsafe.set_dumpable(False)
        try:
            server = cls.load_here(loads, line.fileno(), shared)
        except Exception as error:
            descriptors.send_message(line, not_loaded(error))
            os._exit(1)
        descriptors.send_message(line, Loaded())
        return server

    @classmethod
    def load_here(cls, loads: Loads, line: int, shared: bool = False) -> "ForkServer":
        """Every open descriptor but `line` is taken for a library's."""
        with _skipping_thread_hooks():
            from stockade.guest.python.interpreter import LoadedInterpreter

            return cls(LoadedInterpreter(*loads, shared=shared), line)

    def add(self, tenant: Tenant) -> None:
        self.reactor.on_readable(tenant.line.fileno(), lambda: self._serve(tenant))

    def run(self) -> NoReturn:
        processes.on_child_exit(self.reactor, self._exited)
        while True:
            self.reactor.turn()

    def _serve(self, tenant: Tenant) -> None:
        try:
            payload, given = descriptors.receive(tenant.line, 16)
        except BlockingIOError:
            return
        except OSError:
            payload, given = b"", []
        if (request := _ForkRequest.of(payload, given, tenant.namespaces)) and len(tenant.untold) < _MOST_UNTOLD:
            self._fork(tenant, request)
        else:
            self.reactor.on_readable(tenant.line.fileno(), None)
            self.reactor.on_writable(tenant.line.fileno(), None)
            tenant.line.close()
            descriptors.close_all(tenant.held)
        descriptors.close_all(given)

    def _fork(self, tenant: Tenant, request: _ForkRequest) -> None:
        if pid := self.fork(
            tenant, request.given, lambda *failure: self._tell(tenant, Ended(request.ticket, *failure))
        ):
            tenant.running += 1
            self._children[pid] = tenant, request.ticket

    def fork(self, tenant: Tenant, given: Sequence[int], on_failure: Callable[[processes.Exit, str], None]) -> int:
        """`given` is the control line, the standard streams, and then the namespaces. It gives 0 on a failure."""
        try:
            tenant.before_fork(given[4:])
            return fork(lambda: self._become_interpreter(tenant, given), [*given, *tenant.held, *self.library_files])
        except OSError as error:
            cause = "the sandbox is at its `processes` limit" if isinstance(error, BlockingIOError) else error
            on_failure(processes.Exit(_NOT_STARTED, 0.0, 0), f"cannot start Python: {cause}")
            return 0

    def _exited(self, pid: int, ending: processes.Exit) -> None:
        if pid in self._children:
            tenant, ticket = self._children.pop(pid)
            tenant.running -= 1
            self._tell(tenant, Ended(ticket, ending, ""))

    def _tell(self, tenant: Tenant, *news: Ended) -> None:
        """What does not fit the socket now is sent once the supervisor has caught up."""
        if tenant.line.fileno() < 0:
            return
        tenant.untold += news
        try:
            while tenant.untold:
                descriptors.send_message(tenant.line, tenant.untold[0])
                tenant.untold.popleft()
        except ConnectionError:  # the sandbox has ended
            tenant.untold.clear()
        except OSError:
            pass
        self.reactor.on_writable(tenant.line.fileno(), (lambda: self._tell(tenant)) if tenant.untold else None)

    def _become_interpreter(self, tenant: Tenant, given: Sequence[int]) -> NoReturn:
        """Any step that fails ends the fork, before it has read a line of the agent's code."""
        global _is_server
        _is_server = False
        processes.stop_watching_exits()
        for number, descriptor in enumerate(given[1:4]):
            os.dup2(descriptor, number)
        os.setsid()
        tenant.confine(given[4:])
        _reopen(self.library_files)
        # select() and the limit on open files both want low numbers.
        control = fcntl.fcntl(given[0], fcntl.F_DUPFD_CLOEXEC, 3)
        descriptors.close_all(given)
        syscalls_unsafe.set_dumpable(True)
        _go_first_in_a_memory_kill()
        peak_reset = _open_peak_reset()
        tenant.seal()
        self._interpreter.serve(control, peak_reset)


def not_loaded(error: Exception) -> NotLoaded:
    return NotLoaded(str(error)[:2000], type(error).__name__ == "PreloadError")


@contextlib.contextmanager
def _skipping_thread_hooks() -> Iterator[None]:
    """Fork hooks that only clean up after other threads are skipped in our forks, since we have one thread.

    They would touch a third of the pages that a new kernel has to copy. The agent's own forks run them as usual.
    """
    global _is_server
    register = os.register_at_fork

    def register_wrapped(**hooks: Callable[[], object]) -> None:
        # All of one call's hooks or none: one may release what another takes.
        if any(getattr(hook, "__module__", None) in _ONLY_FOR_THREADS for hook in hooks.values()):
            hooks = {moment: _skipped_in_server(hook) for moment, hook in hooks.items()}
        register(**hooks)

    os.register_at_fork = register_wrapped  # type: ignore[assignment]
    try:
        yield
    finally:
        os.register_at_fork = register
    _is_server = True


def _skipped_in_server(hook: Callable[[], object]) -> Callable[[], object]:
    return lambda: _is_server or hook()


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
        try:
            fresh = os.open(path if os.path.isfile(path) else os.devnull, os.O_RDONLY | os.O_NONBLOCK)
        except PermissionError:  # with no mounts, the fork server's own folders exist, and are closed
            fresh = os.open(os.devnull, os.O_RDONLY)
        os.lseek(fresh, offset, os.SEEK_SET)
        if fresh != descriptor:  # equal if the library itself closed it at the fork
            os.dup2(fresh, descriptor, inheritable=False)
        os.close(fresh)
