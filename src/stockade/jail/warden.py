"""The process that the `landlock` backend starts. It loads IPython once, and forks a keeper for each sandbox.

    caller
    └─ warden              keeps the caller's user, under Landlock and seccomp
       └─ keeper           one sandbox's broker and watchdog
          └─ supervisor    it and all below it are the guest
             └─ kernels, scripts and commands

With no PID namespace, Linux ends nobody for us. So the keeper and the warden each adopt orphans, and end them when the
caller or the other dies. A guest cannot outrun that, since without its keeper it cannot fork.
"""

import contextlib
import fcntl
import marshal
import os
import resource
import signal
import socket
import sys
from typing import NoReturn

from stockade.broker.family import children_of, end_descendants
from stockade.broker.folders import remove_tree
from stockade.guest import children
from stockade.jail import keeper, lockdown
from stockade.jail.fork_server import ForkServer
from stockade.jail.orders import (
    BARE,
    FAILED,
    LONGEST_ORDER,
    Anchored,
    KeeperOrder,
    Loads,
    Refused,
    RemoveAtExit,
    WardenOrder,
)
from stockade.linux import descriptors, landlock, processes, syscalls_unsafe
from stockade.linux.reactor import Reactor
from stockade.protocol import wire
from stockade.protocol.messages import Loaded

_ORDERS = wire.Reader[KeeperOrder](KeeperOrder)
_TREES = wire.Reader[RemoveAtExit](RemoveAtExit)


def main() -> NoReturn:
    control_line, order_file, owner = map(int, sys.argv[3:])
    control = socket.socket(fileno=control_line)
    order = wire.from_plain(WardenOrder, marshal.loads(descriptors.read_whole(order_file)))
    descriptors.send_message(control, Anchored(os.getpid()))
    trees = descriptors.receive_message(control, _TREES)
    try:
        if trees:
            _serve(control, owner, order, trees)
    finally:
        end_descendants()
        remove_tree(order.folder)
        for tree in trees.cgroups if trees else ():
            descriptors.remove_cgroup_tree(tree, timeout=1)
    os._exit(0)


def _serve(control: socket.socket, owner: int, order: WardenOrder, trees: RemoveAtExit) -> None:
    try:
        _confine_self(order, trees)
    except OSError as error:
        descriptors.send_message(control, Refused(error.errno, str(error)))
        return
    del os.environ[BARE]
    if order.may_load:
        keeper.add_packages(order)
        server = ForkServer.load(Loads(order.preload), control, shared=True)
    else:
        server = None
        descriptors.send_message(control, Loaded())
    fcntl.flock(os.open(order.folder, os.O_RDONLY), fcntl.LOCK_EX)  # or it would be swept away
    with contextlib.suppress(ProcessLookupError):
        handle = syscalls_unsafe.pidfd_open(owner)
        if os.getppid() == owner:
            _Warden(control, handle, order, server).run()


def _confine_self(order: WardenOrder, trees: RemoveAtExit) -> None:
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    syscalls_unsafe.adopt_orphans()
    syscalls_unsafe.forbid_new_privileges()
    lockdown.forbid_core_dumps()
    children.set_tag(children.UNTAGGED)
    rules = dict.fromkeys(order.readable, landlock.READ)
    rules |= dict.fromkeys((*order.devices, *keeper.BROKERED), landlock.READ | landlock.OVERWRITE)
    for emptied in (order.folder, *trees.cgroups):
        rules[os.path.dirname(emptied)] = landlock.REMOVE_EMPTY_FOLDERS
        rules[emptied] = landlock.ALL
    lockdown.enforce_landlock([landlock.ruleset(rules, order.version)])
    for program in reversed(order.filters.shared):  # of two refusals, the one loaded last gives the errno
        syscalls_unsafe.load_seccomp(program)


class _Warden:
    def __init__(self, control: socket.socket, owner: int, order: WardenOrder, server: ForkServer | None) -> None:
        self._control, self._order, self._server = control, order, server
        self._itself = syscalls_unsafe.pidfd_open(os.getpid())
        self._keepers: dict[int, str] = {}  # each one's folder
        self._left_behind: list[str] = []
        self._is_wanted = True
        self._reactor = Reactor()
        self._reactor.on_readable(owner, self._stop)
        self._reactor.on_readable(control.fileno(), self._fork_keeper)
        processes.on_child_exit(self._reactor, self._exited)
        self._watched = [owner, self._itself]

    def run(self) -> None:
        while self._is_wanted:
            self._reactor.turn()

    def _stop(self) -> None:
        self._is_wanted = False

    def _fork_keeper(self) -> None:
        payload, given = descriptors.receive(self._control, LONGEST_ORDER)
        if not payload:
            self._stop()
            return
        order = _ORDERS.decode(payload, given)
        kept = [*given, *self._watched, *(self._server.library_files if self._server else ())]
        try:
            pid = processes.fork(lambda: keeper.run(order, self._order, self._server, self._watched), kept)
            self._keepers[pid] = order.root
        except OSError as error:
            with contextlib.suppress(OSError):
                os.write(order.channel, FAILED + os.fsencode(str(error)))
        descriptors.close_all(given)

    def _exited(self, pid: int, ending: processes.Exit) -> None:
        if (root := self._keepers.pop(pid, None)) and not ending.status:
            remove_tree(root)
            return
        self._left_behind += filter(None, [root])
        if strays := set(children_of(os.getpid())) - self._keepers.keys():
            for stray in strays:
                os.kill(stray, signal.SIGKILL)
            return
        while self._left_behind:
            remove_tree(self._left_behind.pop())
