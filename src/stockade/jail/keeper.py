"""Builds one `landlock` sandbox, and stays just outside it: as its broker, its watchdog and its orphans' parent."""

import _thread
import contextlib
import gc
import math
import os
import resource
import signal
import site
import socket
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from stockade.broker.calls import Listener
from stockade.broker.family import Family, end_descendants
from stockade.broker.files import FileCalls
from stockade.broker.folders import Folders, empty
from stockade.broker.sockets import SocketCalls
from stockade.guest import files
from stockade.guest.interpreters import Forks
from stockade.guest.supervisor import Supervisor
from stockade.jail import lockdown
from stockade.jail.fork_server import ForkServer, Tenant, not_loaded
from stockade.jail.orders import BUILT, ENDED, EXPECT_WORK, FAILED, FROZEN, KeeperOrder, Loads, WardenOrder
from stockade.linux import descriptors, landlock, processes, syscalls_unsafe
from stockade.linux.processes import Exit
from stockade.linux.reactor import Reactor
from stockade.linux.watchdog import Watchdog
from stockade.protocol import wire
from stockade.protocol.messages import Loaded

BROKERED = ("/proc", "/dev/ptmx", "/dev/pts")

_SOONEST_LOOK, _LATEST_LOOK = 0.1, 2.0  # at the disk, in seconds
_LEAST_OVERSHOOT = 256 << 20


def run(order: KeeperOrder, warden: WardenOrder, server: ForkServer | None, watched: Sequence[int]) -> None:
    """`watched` are pidfds of the processes that the sandbox must not outlive."""
    processes.stop_watching_exits()
    try:
        _settle_in(order, warden)
        for each in server.library_files if server else ():
            os.dup2(0, each, inheritable=False)  # the supervisor would share it with every sibling
        ours, theirs = descriptors.message_pair()
        kept = [order.channel, theirs.fileno(), *order.cgroups, *(server.library_files if server else ())]
        supervisor = processes.fork(lambda: _become_supervisor(order, warden, server, theirs), kept)
        theirs.close()
        descriptors.close_all(order.cgroups)
        keeper = _Keeper(order, warden, supervisor, ours, watched)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.write(order.channel, FAILED + os.fsencode(str(error)))
        os._exit(1)
    keeper.run()
    end_descendants()
    with contextlib.suppress(OSError):
        os.write(order.line, ENDED)
    empty(order.root)  # here, so that a large one holds up no other sandbox's start


def add_packages(warden: WardenOrder) -> None:
    for folder in warden.packages:
        site.addsitedir(folder)


def _settle_in(order: KeeperOrder, warden: WardenOrder) -> None:
    os.mkdir(order.root, 0o700)
    if order.user is not None:
        os.chown(order.root, order.user, order.user)
        syscalls_unsafe.keep_capabilities_as_another_user()
        os.setgroups([])
        os.setresgid(*[order.user] * 3)
        os.setresuid(*[order.user] * 3)
        syscalls_unsafe.limit_capabilities(*warden.capabilities, syscalls_unsafe.CAP_SETPCAP, across_exec=True)
        syscalls_unsafe.empty_bounding_set()
    syscalls_unsafe.limit_capabilities(*warden.capabilities, across_exec=True)
    syscalls_unsafe.set_dumpable(False)
    syscalls_unsafe.adopt_orphans()
    os.setsid()
    for folder in order.folders:
        os.mkdir(folder)
    if order.limits.cores:
        os.sched_setaffinity(0, order.limits.cores)
    rules = _rules(warden) | dict.fromkeys(BROKERED, landlock.READ | landlock.OVERWRITE)
    rules |= {order.root: landlock.ALL}
    lockdown.enforce_landlock([landlock.ruleset(rules, warden.version)])


def _rules(warden: WardenOrder) -> dict[str, int]:
    """The warden's own rules hold too, and say what may be read within `tops`."""
    return dict.fromkeys(warden.tops, landlock.READ) | dict.fromkeys(warden.devices, landlock.READ | landlock.OVERWRITE)


def _become_supervisor(
    order: KeeperOrder, warden: WardenOrder, server: ForkServer | None, keeper: socket.socket
) -> NoReturn:
    limits = order.limits
    try:
        descriptors.join_cgroups(order.cgroups)
        descriptors.close_all(order.cgroups)
        os.setsid()
        syscalls_unsafe.set_dumpable(True)  # for the broker
        oom_score = os.open("/proc/self/oom_score_adj", os.O_RDWR)
        processes.lower_limit(resource.RLIMIT_FSIZE, limits.max_file_size)
        processes.lower_limit(resource.RLIMIT_NOFILE, 8192)
        if limits.data:
            processes.lower_limit(resource.RLIMIT_DATA, limits.data)
        if order.user is not None:  # the keeper's threads are two more
            processes.lower_limit(resource.RLIMIT_NPROC, limits.processes + 2)
        rules = _rules(warden) | {"/proc": landlock.LIST, order.root: landlock.READ}
        rules |= dict.fromkeys(order.writable, landlock.ALL)
        lockdown.enforce_landlock([landlock.ruleset(rules, warden.version, is_cut_off=True)])
        listener = syscalls_unsafe.load_seccomp_with_listener(
            warden.filters.guest[bool(limits.data)][bool(limits.cores)]
        )
        descriptors.send(keeper, BUILT, [listener])
        os.close(listener)
    except OSError as error:
        descriptors.send(keeper, os.fsencode(str(error)))
        os._exit(1)
    keeper.close()
    os.dup2(0, 1)
    os.dup2(0, 2)  # it led to the warden's log, which all sandboxes would share
    cores = min(math.ceil(order.settings.cpus), os.cpu_count() or 1)
    vars(os).update({name: lambda: cores for name in ("cpu_count", "process_cpu_count") if hasattr(os, name)})
    files.set_root(order.root, order.rooted)
    if server is None:
        # The pools keep the warden's one thread while they load, or this process could not fork.
        os.environ.update({name: value for name, value in order.settings.env.items() if "NUM_THREADS" not in name})
        site.USER_BASE = site.USER_SITE = None
        add_packages(warden)
        server = _load_inside(warden.preload, order.channel)
        del server.library_files[oom_score]
    forks = _DirectForks(server)
    Supervisor((order.channel, order.channel), forks, oom_score, order.settings).run()


def _load_inside(preload: Sequence[str], channel: int) -> ForkServer:
    """Says in one line how it went, and waits for one byte."""
    try:
        server = ForkServer.load_here(Loads(preload), channel)
    except Exception as error:
        os.write(channel, wire.encode(not_loaded(error)) + b"\n")
        os._exit(1)
    os.write(channel, wire.encode(Loaded()) + b"\n")
    os.read(channel, 1)
    return server


class _DirectForks(Forks):
    """The supervisor has IPython loaded, and is its own fork server."""

    def __init__(self, server: ForkServer) -> None:
        super().__init__(Reactor())
        self._loaded, self._tenant = server, _SameWalls()

    def request(self, given: Sequence[int], on_exit: Callable[[Exit, str], None]) -> None:
        def on_failure(ending: Exit, problem: str) -> None:
            self.reactor.after(0, lambda: on_exit(ending, problem))

        if pid := self._loaded.fork(self._tenant, given, on_failure):
            self._waiting[pid] = on_exit

    def child_exited(self, pid: int, ending: Exit) -> None:
        if on_exit := self._waiting.pop(pid, None):
            on_exit(ending, "")


class _SameWalls(Tenant):
    def __init__(self) -> None:
        self.held, self._on_interrupt = (), signal.getsignal(signal.SIGINT)

    def confine(self, namespaces: Sequence[int]) -> None:
        gc.freeze()  # collecting a socket of the supervisor's would close whatever has its number by then
        signal.signal(signal.SIGINT, self._on_interrupt)


class _Keeper:
    """The broker has a thread of its own. A guest can make that wait, which must hold up no watchdog and no ending."""

    def __init__(
        self, order: KeeperOrder, warden: WardenOrder, supervisor: int, report: socket.socket, watched: Sequence[int]
    ) -> None:
        self._order, self._reactor, self._brokers_reactor = order, Reactor(), Reactor()
        self._is_wanted = True
        self._family = family = Family(supervisor, order.limits.processes)
        self._folders = Folders(order.writable, order.scratch.size, order.scratch.files)
        self._counters = os.open(order.settings.kill_counters[0], os.O_RDWR | os.O_CREAT, 0o600)
        self._next_look = _LATEST_LOOK
        self._reactor.after(_LATEST_LOOK, self._look_at_disk)
        file_calls = FileCalls(order.root, self._folders, family, order.own_files)
        file_calls.on_new_file = self._ring
        self._bell = syscalls_unsafe.eventfd(0, is_semaphore=False)
        self._reactor.on_readable(self._bell, self._look_soon)
        private = os.path.dirname(order.settings.kill_counters[0])
        sockets = SocketCalls(self._brokers_reactor, family, file_calls, private)
        named = family.handlers() | file_calls.handlers() | sockets.handlers()
        processes.on_child_exit(self._reactor, lambda pid, _: self._stop() if pid == supervisor else None)
        with report:
            verdict, given = descriptors.receive(report)
        if verdict != BUILT:
            raise OSError(os.fsdecode(verdict) or "it died at once")
        os.close(os.open(f"/proc/{supervisor}/mem", os.O_RDONLY))  # a host may forbid even a parent to
        listener = Listener(given[0], {number: named[name] for name, number in warden.filters.numbers.items()})
        self._brokers_reactor.on_readable(given[0], listener.serve_one)
        for each in watched:
            self._reactor.on_readable(each, self._stop)
        self._reactor.on_readable(order.line, self._hear)
        self._watchdog = _FamilyWatchdog(self._reactor, family, order, self._publish) if any(order.watched) else None
        # The supervisor cannot greet before we serve its first fork.
        with socket.socket(fileno=order.channel) as channel:
            descriptors.send(channel, BUILT, [syscalls_unsafe.pidfd_open(os.getpid()), self._counters])

    def run(self) -> None:
        _thread.start_new_thread(self._broker, ())
        while self._is_wanted:
            self._reactor.turn()
        for pid in self._family.members():  # all at once, which is quicker
            self._family.signal(pid, signal.SIGKILL)

    def _broker(self) -> None:
        try:
            # An orphan's end would interrupt the handing over of a descriptor, and that call would return 0.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
            while self._is_wanted:
                self._brokers_reactor.turn()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # the warden ends the rest

    def _stop(self) -> None:
        self._is_wanted = False

    def _hear(self) -> None:
        if not (word := os.read(self._order.line, 1)):
            self._stop()
        elif self._watchdog and word == EXPECT_WORK:
            self._watchdog.wake()
        elif self._watchdog:
            self._watchdog.keeps_stopped = word == FROZEN

    def _publish(self) -> None:
        kills = self._watchdog.kills if self._watchdog else 0
        with contextlib.suppress(OSError):  # the host's disk is full
            os.pwrite(self._counters, b"oom_kill %20d\ndisk %20d\n" % (kills, self._folders.used), 0)

    def _soonest_look(self) -> float:
        return max(_SOONEST_LOOK, 20 * self._folders.time_taken)

    def _ring(self) -> None:
        """From the broker's thread."""
        if self._next_look > self._soonest_look():
            os.write(self._bell, (1).to_bytes(8, sys.byteorder))

    def _look_soon(self) -> None:
        os.read(self._bell, 8)
        if self._next_look > self._soonest_look():
            self._next_look = self._soonest_look()
            self._reactor.after(self._next_look, self._look_at_disk)

    def _look_at_disk(self) -> None:
        """A full disk refuses new files. This is for those that are open already, and for folders and links."""
        folders = self._folders
        before = folders.used, folders.files
        if folders.may_have_changed():
            folders.measure(self._family.members())
            self._publish()
        if folders.used > 2 * folders.room + _LEAST_OVERSHOOT or folders.files > 10 * folders.most_files:
            self._stop()
        elif folders.used > max(before[0], 1.25 * folders.room) or folders.files > max(
            before[1], 2 * folders.most_files
        ):
            for pid in self._family.members():
                self._family.signal(pid, signal.SIGKILL)
        is_still = before == (folders.used, folders.files)
        self._next_look = max(
            20 * folders.time_taken, min(2 * self._next_look, _LATEST_LOOK) if is_still else _SOONEST_LOOK
        )
        self._reactor.after(self._next_look, self._look_at_disk)


class _FamilyWatchdog(Watchdog):
    """It runs here, since root in a container may not read another user's memory figures."""

    def __init__(self, reactor: Reactor, family: Family, order: KeeperOrder, on_kill: Callable[[], None]) -> None:
        self._reactor, self._family, self._on_kill = reactor, family, on_kill
        self._first = str(family.supervisor)
        super().__init__(os.open("/proc", os.O_RDONLY), -1, *order.watched)

    def _sample_in(self, seconds: float) -> None:
        self._reactor.after(seconds, self._sample)

    def _pids(self) -> Iterable[str]:
        return map(str, self._family.members())

    def _in_files(self) -> int:
        return 0

    def _signal(self, pid: str, number: int) -> None:
        if number == signal.SIGKILL:
            self._on_kill()
        self._family.signal(int(pid), number)
