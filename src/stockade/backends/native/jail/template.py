"""The loaded interpreter. It forks kernels and scripts into sandboxes, and tells them how each one ended."""

import contextlib
import fcntl
import marshal
import os
import signal
import socket
import stat
import sys
from typing import TYPE_CHECKING, Any, NoReturn

from stockade import wire
from stockade.backends.native.jail import lockdown
from stockade.backends.native.jail.forking import fork, read_whole, write_file
from stockade.guest import children, descriptors, linux_unsafe
from stockade.guest.reactor import Reactor

if TYPE_CHECKING:
    from stockade.guest.python.interpreter import LoadedInterpreter

_GIVEN = 4  # an interpreter's control line, stdin, stdout and stderr
_NOT_CONFINED = 125


def main() -> NoReturn:
    linux_unsafe.set_dumpable(False)
    registry = socket.socket(fileno=int(sys.argv[3]))
    registry.set_inheritable(False)
    settings = marshal.loads(read_whole(int(sys.argv[4])))
    sys.argv = [""]
    try:
        from stockade.guest.python.interpreter import LoadedInterpreter

        interpreter = LoadedInterpreter(settings["preload"])
        _refuse_shared_memory()
    except Exception as error:
        blamed = "preload" if type(error).__name__ == "PreloadError" else "problem"
        descriptors.send(registry, wire.dumps({blamed: str(error)[:2000]}))
        os._exit(1)
    template = Template(registry, interpreter, settings["filters"])
    descriptors.send(registry, wire.dumps({"ready": True}))
    while True:
        template.reactor.turn()


class Tenant:
    """What a sandbox registered before it ran any of the agent's code."""

    def __init__(self, terms: dict[str, Any], given: list[int]) -> None:
        self.line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fileno=given[0])
        self.line.setblocking(False)
        self.limits = terms["limits"]
        self.cgroups = given[1 : 1 + terms["cgroups"]]
        self.rulesets = given[1 + terms["cgroups"] :]
        self.running = 0

    def tell(self, ticket: int, ending: children.Exit, problem: str = "") -> None:
        with contextlib.suppress(OSError):
            descriptors.send(self.line, wire.dumps([ticket, ending, problem]))


class Template:
    def __init__(self, registry: socket.socket, interpreter: "LoadedInterpreter", filters: dict[str, bytes]) -> None:
        self._library_files = _open_files(besides=registry.fileno())
        self._registry = registry
        self._interpreter = interpreter
        self._filters = filters
        self._children: dict[int, tuple[Tenant, int]] = {}
        self.reactor = Reactor()
        self.reactor.on_readable(registry.fileno(), self._register)
        children.on_child_exit(self.reactor, self._exited)

    def _register(self) -> None:
        try:
            payload, given = descriptors.receive(self._registry)
        except OSError:  # out of descriptors: that sandbox fails to start, and the others live
            return
        if not payload:
            os._exit(0)
        tenant = Tenant(wire.loads(payload), given)
        self.reactor.on_readable(tenant.line.fileno(), lambda: self._serve(tenant))

    def _serve(self, tenant: Tenant) -> None:
        try:
            payload, given = descriptors.receive(tenant.line, 16)
        except BlockingIOError:
            return
        except OSError:
            payload, given = b"", []
        if len(payload) == wire.COUNT.size and len(given) == _GIVEN + len(lockdown.NAMESPACES):
            self._fork(tenant, wire.COUNT.unpack(payload)[0], given)
        else:
            self.reactor.on_readable(tenant.line.fileno(), None)
            tenant.line.close()
            descriptors.close_all([*tenant.cgroups, *tenant.rulesets])
        descriptors.close_all(given)

    def _fork(self, tenant: Tenant, ticket: int, given: list[int]) -> None:
        try:
            if tenant.running + 1 >= tenant.limits["processes"]:
                raise OSError("the sandbox is at its `processes` limit")
            linux_unsafe.setns(given[_GIVEN], linux_unsafe.CLONE_NEWPID)
            kept = [*given, *tenant.cgroups, *tenant.rulesets, *self._library_files]
            pid = fork(lambda: self._become_interpreter(tenant, given), kept)
        except OSError as error:
            tenant.tell(ticket, children.Exit(_NOT_CONFINED, 0.0, 0), f"cannot start Python: {error}")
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
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number, descriptor in enumerate(given[1:_GIVEN]):
            os.dup2(descriptor, number)
        lockdown.join_cgroups(tenant.cgroups)
        os.setsid()
        for namespace, kind in list(zip(given[_GIVEN:], lockdown.NAMESPACES.values(), strict=True))[1:]:
            linux_unsafe.setns(namespace, kind)
        _reopen(self._library_files)
        descriptors.close_all([*given[1:], *tenant.cgroups])
        control = given[0]
        if control > 100:  # select() and our own limit on open files both want low numbers
            control = fcntl.fcntl(given[0], fcntl.F_DUPFD_CLOEXEC, 3)
            os.close(given[0])
        lockdown.give_up_privileges(tenant.limits, self._filters)
        linux_unsafe.set_dumpable(True)
        # First in line for a memory kill, ahead of the supervisor.
        write_file("/proc/self/oom_score_adj", b"1000")
        peak_reset = _open_peak_reset()
        lockdown.enforce_landlock(tenant.rulesets)
        self._interpreter.serve(control, peak_reset)


def _open_peak_reset() -> int:
    try:
        return os.open("/proc/self/clear_refs", os.O_WRONLY)
    except FileNotFoundError:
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


def _refuse_shared_memory() -> None:
    from stockade.guest.python.interpreter import PreloadError

    with open("/proc/self/maps", "rb") as maps:
        if any(line.split()[1] in (b"rw-s", b"rwxs") for line in maps):
            raise PreloadError("a module mapped shared memory, which all sandboxes would see; import it in a cell")
