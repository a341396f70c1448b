"""Confines and starts the guest where a container or a VM supplies the walls. It has a fork server of its own.

It starts as the first process of its PID namespace, already as the guest's user, with the channel on stdin and
stdout. Once the fork server has loaded it says so in one line and waits for one byte; a VM's snapshot is taken there.
"""

import contextlib
import math
import os
import pwd
import resource
import signal
import site
import socket
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from stockade.guest import children
from stockade.guest.interpreters import ORPHANED, ServedForks
from stockade.guest.supervisor import Supervisor
from stockade.jail.fork_server import ForkServer, Tenant
from stockade.jail.orders import Loads, Standalone
from stockade.linux import descriptors, processes, syscalls_unsafe
from stockade.linux.processes import Exit, fork
from stockade.linux.reactor import Reactor
from stockade.protocol import wire
from stockade.protocol.messages import Loaded, NotLoaded

_OOM_SCORE = "/proc/self/oom_score_adj"


def run(order: Standalone) -> NoReturn:
    channel = os.dup(0), os.dup(1)
    try:
        oom_score = _settle_in(order)
        bystanders = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        fork_server, pid = _start_fork_server(order.preload)
        verdict = fork_server.recv(65536) or wire.encode(
            NotLoaded("it died as it loaded, perhaps for want of `memory`")
        )
    except OSError as error:
        verdict = wire.encode(NotLoaded(str(error)))
    os.write(channel[1], verdict + b"\n")
    if verdict != wire.encode(Loaded()) or not os.read(channel[0], 1):
        os._exit(1)
    forks = _OwnForks(fork_server, pid, order.preload)
    forks.bystanders = bystanders
    Supervisor(channel, forks, oom_score, order.settings).run()


def _settle_in(order: Standalone) -> int:
    """Returns our oom_score_adj, which can be opened only while we are dumpable."""
    if not (os.getpid() == 1 or order.is_nested) or 0 in (os.getuid(), os.getgid()):
        raise OSError("the guest must start as process 1, and not as root")
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in range(3):
        os.dup2(nothing, number)
    os.close(nothing)
    is_fixed = order.is_nested and not _may_write(_OOM_SCORE)
    oom_score = os.open(os.devnull if is_fixed else _OOM_SCORE, os.O_RDWR)
    syscalls_unsafe.set_dumpable(False)
    syscalls_unsafe.forbid_new_privileges()
    for program in order.filters:
        syscalls_unsafe.load_seccomp(program)
    for name, value in order.rlimits.items():
        processes.lower_limit(getattr(resource, name), value)
    children.set_tag(children.UNTAGGED)
    os.umask(0o022)
    os.chdir("/")
    # Of the environment that the image and the engine set, only PATH is kept: it says where the image's programs are.
    order.settings.env["PATH"] += ":" + os.environ.get("PATH", os.defpath)
    os.environ.clear()
    os.environ.update(order.settings.env, **order.fork_server_env)
    _give_git_a_name()
    # For our forks: a container's /sys lists the host's cores.
    cores = min(math.ceil(order.settings.cpus), os.cpu_count() or 1)
    vars(os).update({name: lambda: cores for name in ("cpu_count", "process_cpu_count") if hasattr(os, name)})
    return oom_score


def _give_git_a_name() -> None:
    """It takes one from /etc/passwd, which lacks us in another's image, or where we run under the caller's id."""
    with contextlib.suppress(KeyError):
        if pwd.getpwuid(os.getuid()).pw_gecos.partition(",")[0]:
            return
    with contextlib.suppress(OSError):
        os.makedirs("/home/user/.config/git")
        with open("/home/user/.config/git/config", "x") as file:
            file.write("[user]\n\tname = user\n")


def _may_write(path: str) -> bool:
    """By trying, since `access` does not ask Landlock."""
    try:
        os.close(os.open(path, os.O_WRONLY))
    except PermissionError:
        return False
    return True


def _start_fork_server(preload: Sequence[str]) -> tuple[socket.socket, int]:
    ours, theirs = descriptors.message_pair()

    def become_fork_server() -> None:
        signal.set_wakeup_fd(-1)
        os.setsid()
        site.main()
        sys.path[0] = ""  # the working folder, whichever it comes to be; site has just fixed it at /
        server = ForkServer.load(Loads(preload), theirs, shared=False)
        server.add(Tenant(theirs))
        server.run()

    with theirs:
        return ours, fork(become_fork_server, keep=[theirs.fileno()])


class _OwnForks(ServedForks):
    """Here the agent, or a memory kill, can end the fork server. The next request then loads another."""

    def __init__(self, server: socket.socket, pid: int, preload: Sequence[str]) -> None:
        super().__init__(Reactor(), server, namespaces=())
        self.server_pid = pid
        self._preload = preload

    def wake_server(self) -> None:
        """The agent can stop it too. Replacing it would end the kernels, which are its children."""
        if self._server.fileno() >= 0:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.server_pid, signal.SIGCONT)

    def request(self, given: Sequence[int], on_exit: Callable[[Exit, str], None]) -> None:
        if self._server.fileno() < 0:
            # The request waits in the socket, so a fork server that never loads holds up nothing else.
            self._server, self.server_pid = _start_fork_server(self._preload)
            self._server.setblocking(False)
            self.reactor.on_readable(self._server.fileno(), self._read_verdict)
        super().request(given, on_exit)

    def _read_verdict(self) -> None:
        """A fork server that failed hangs up next, so the verdict itself does not matter."""
        descriptors.receive(self._server)
        self._server.setblocking(True)
        self.reactor.on_readable(self._server.fileno(), self._read)

    def _server_died(self) -> None:
        self.reactor.on_readable(self._server.fileno(), None)
        self._server.close()
        orphans, self._waiting = self._waiting, {}
        for on_exit in orphans.values():
            on_exit(Exit(ORPHANED, 0.0, 0), "")
