"""One `landlock` sandbox: asks a warden for it, says how it is weaker, and destroys it."""

import contextlib
import os
import signal
import socket
from pathlib import PurePosixPath

from stockade import open_files
from stockade.backends.base import Spec
from stockade.backends.landlock.wardens import Warden
from stockade.backends.shared import anchor, layout, view
from stockade.backends.shared.leases import Lease
from stockade.backends.shared.limits import LimitedInstance
from stockade.errors import BackendUnavailable
from stockade.jail.orders import BUILT, EXPECT_WORK, FROZEN, THAWED, KeeperOrder
from stockade.linux import descriptors, syscalls_unsafe
from stockade.protocol.messages import Settings
from stockade.protocol.wire import Descriptor


class LandlockInstance(LimitedInstance):
    backend = "landlock"
    shows_host = True

    def __init__(self, lease: Lease[Warden], spec: Spec) -> None:
        super().__init__(spec)
        self._lease = lease
        self._keeper = self._counters = -1
        self._is_built = False
        self.root, self._user = lease.held.new_place()
        self._rooted = layout.rooted_folders(spec)
        self.weaknesses = _weaknesses(lease.held, self._user)

    async def build(self) -> None:
        spec, warden = self._spec, self._lease.held
        self._choose_holders(warden.cgroups, disk="watchdog")
        self.limits = {**self.limits, "processes": "broker"}
        self.stream, channel = socket.socketpair()
        self.stream.setblocking(False)
        open_files.make_room(self.stream.fileno())
        given = [channel.detach()]
        try:
            self._line, line = descriptors.message_pair()
            given.append(line.detach())
            self._cgroup = warden.cgroups.create(spec.memory, spec.cpus)
            given += self._cgroup.open_entrances()
            await warden.request_sandbox(self._order(*map(Descriptor, given)))
        finally:
            descriptors.close_all(given)
        verdict, received = await anchor.receive(self.stream, 1)
        if verdict != BUILT:
            problem = self.stream.recv(4096).decode(errors="replace") if verdict else "it died at once"
            raise BackendUnavailable(f"The landlock backend could not build a sandbox: {problem}.")
        self._keeper, self._counters = received
        self._is_built = True

    async def wait_until_loaded(self) -> None:
        """A failure destroys it."""
        if self._lease.held.may_load:
            return
        from stockade.backends.shared import handshake  # only then, to keep the first start quick

        try:
            await handshake.load(self.stream, b"", cure="It needs IPython among its packages.")
            with contextlib.suppress(ConnectionError):  # the channel reports it
                await handshake.release(self.stream)
        except BaseException:
            with self.stream:
                await self.destroy()
            raise

    def _order(self, channel: Descriptor, line: Descriptor, *entrances: Descriptor) -> KeeperOrder:
        spec, root = self._spec, self.root
        writable, rooted = layout.writable_folders(spec), self._rooted
        wanted = [PurePosixPath(each) for each in (*rooted, "/.broker")]
        folders = sorted({f"{root}{each}" for path in wanted for each in (path, *path.parents[:-1])})
        return KeeperOrder(
            channel,
            line,
            list(entrances),
            root,
            self._user,
            folders,
            rooted,
            [root + each for each in writable],
            layout.scratch(spec),
            self._limits(is_on_disk=True),
            self._watched(),
            self._own_files(),
            Settings(self._lease.held.environment(root, spec.cpus), spec.cpus, (), [f"{root}/.broker/counters"]),
        )

    def _own_files(self) -> dict[str, str]:
        user, group = (self._user,) * 2 if self._user else (os.getuid(), os.getgid())
        files = {path: content.decode() for path, content in view.OWN_FILES.items()}
        return files | {
            "/etc/passwd": f"user:x:{user}:{group}:user:{self.root}/home/user:/bin/bash\nroot:x:0:0::/:/bin/false\n",
            "/etc/group": f"user:x:{group}:\nroot:x:0:\n",
            "/etc/hosts": f"127.0.0.1 localhost stockade {socket.gethostname()}\n::1 localhost\n",
            "/etc/resolv.conf": "options use-vc\n",  # it has no UDP
        }

    def placed(self, path: str) -> str:
        return layout.placed(path, self.root, self._rooted)

    def memory_kills(self) -> int:
        if self._counters < 0 or "memory" in self._cgroup.folders:
            return super().memory_kills()
        return sum(map(int, os.pread(self._counters, 100, 0).split()[1:2]))

    def is_over_disk(self) -> bool:
        counted = os.pread(self._counters, 100, 0).split() if self._counters >= 0 else []
        return sum(map(int, counted[3:4])) > self._spec.room_for_files

    def expect_work(self) -> None:
        self._tell_watchdog(EXPECT_WORK)

    def expect_stillness(self, is_frozen: bool) -> None:
        self._tell_watchdog(FROZEN if is_frozen else THAWED)

    def _tell_watchdog(self, word: bytes) -> None:
        if any(self._watched()):
            with contextlib.suppress(OSError):
                self._line.send(word, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def is_stale(self) -> bool:
        return not self._lease.held.is_usable

    async def destroy(self) -> None:
        self._stop_watching()
        # Closing alone would not do, since a process that the caller forked may hold a copy.
        if hasattr(self, "stream") and not self._is_built:
            with self.stream, contextlib.suppress(OSError):
                self.stream.shutdown(socket.SHUT_RDWR)
        if hasattr(self, "_line"):
            with self._line, contextlib.suppress(OSError):
                self._line.shutdown(socket.SHUT_WR)
                if self._is_built and not await anchor.wait_for_exit(self._line.fileno()):
                    syscalls_unsafe.pidfd_send_signal(self._keeper, signal.SIGKILL)  # the warden then ends the rest
        if self._is_built:
            descriptors.close_all([self._keeper, self._counters])
            self._counters = -1
        try:
            await self._remove_cgroup()
        finally:
            self._lease.release()


def _weaknesses(warden: Warden, user: int | None) -> list[str]:
    found = {
        "It can tell whether a path on the host exists, with its size, owner, times and link target.": True,
        "It sees the host's name, network addresses and process ids, though nothing of what those processes run.": True,
        "It can lock a file that it may read, such as one of your Python's.": True,
        "Its files lie on the host's disk, where a watchdog holds `disk`.": True,
        "The buffers of its TCP sockets and terminals do not count against `memory`.": True,
        "It runs as your own user, so a hole in these walls would give it all that you have.": user is None,
        "Its Python lies in a folder that only root may enter, so it keeps the capability to pass file permissions. "
        "Landlock still limits what it opens.": bool(warden.capabilities),
        "Only the broker keeps it from the host's TCP ports, since this Landlock is older than 4.": warden.version < 4,
        "Only the broker keeps it from signalling the host, since this Landlock is older than 6.": warden.version < 6,
    }
    return [text for text, applies in found.items() if applies]
