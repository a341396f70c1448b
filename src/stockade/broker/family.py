"""A sandbox's processes, which are our descendants. They may signal only each other, and be only so many."""

import contextlib
import errno
import os
import signal
import sys

from stockade.broker.calls import GO_ON, Call, Handler, as_int, failure
from stockade.linux import syscalls_unsafe
from stockade.linux.descriptors import read_file

_SA_RESTART = 0x1000_0000


def children_of(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            path = f"/proc/{pid}/task/{thread}/children"
            with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(path, "rb") as file:
                found += map(int, file.read().split())
    return found


def end_descendants() -> None:
    """We are a subreaper, so each generation becomes ours as the last one dies. None of them can fork by now."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)
            doomed = children_of(os.getpid())
            for pid in doomed:
                os.kill(pid, signal.SIGKILL)
            for pid in doomed:
                os.waitpid(pid, 0)


class Family:
    def __init__(self, supervisor: int, most: int) -> None:
        self.supervisor, self._most = supervisor, most
        self._own = os.getpid()
        self._at_most_living = 1

    def handlers(self) -> dict[str, Handler]:
        return {
            **dict.fromkeys(("clone", "fork", "vfork"), self._clone),
            **dict.fromkeys(("sched_setaffinity", "sched_setparam", "sched_setscheduler"), self._schedule),
            **dict.fromkeys(("prlimit64", "rt_sigqueueinfo", "rt_tgsigqueueinfo"), self._only_for_itself),
            "setpriority": lambda call, _, pid, *__: self._schedule(call, pid),
            "fcntl": lambda call, _, __, owner, *___: self._only_for_itself(call, owner),
            "kill": self._kill,
            "tgkill": self._kill_thread,
            "tkill": self._kill_own_thread,
            "rt_sigaction": self._handle_sigchld,
        }

    def members(self) -> list[int]:
        found = children_of(self._own)
        for pid in found:
            found += children_of(pid)
        return found

    def has(self, pid: int) -> bool:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, IndexError):
            while pid > 1:
                if (pid := int(read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()[1])) == self._own:
                    return True
        return False

    def signal(self, pid: int, number: int) -> bool:
        """False if it is no member. The descriptor comes first, since a pid can pass to another process."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            process = os.open(f"/proc/{pid}", os.O_RDONLY)
            try:
                if not self.has(pid):
                    return False
                if pid != self.supervisor:  # which ignores them, as a first process would
                    syscalls_unsafe.pidfd_send_signal(process, number)
                return True
            finally:
                os.close(process)
        return False

    def _clone(self, call: Call, *_: int) -> int:
        """RLIMIT_NPROC would count all of the user's processes. We hear of no exit, so we count when it matters."""
        if self._at_most_living >= self._most:
            self._at_most_living = sum(map(_threads_of, self.members()))
        if self._at_most_living >= self._most:
            raise failure(errno.EAGAIN)
        self._at_most_living += 1
        return GO_ON

    def _kill(self, call: Call, target: int, number: int, *_: int) -> int:
        pids = [pid := as_int(target)]
        if pid == call.process() != self.supervisor:
            return GO_ON
        if pid == -1:
            pids = list(set(self.members()) - {call.process(), self.supervisor})
        elif pid <= 0:
            group = -pid or os.getpgid(call.thread)
            pids = [each for each in self.members() if _group_of(each) == group]
        if not sum(self.signal(each, as_int(number)) for each in pids):
            raise failure(errno.ESRCH)
        return 0

    def _kill_thread(self, call: Call, process: int, thread: int, number: int, *_: int) -> int:
        """Its own must come from itself: libc passes over any other, and pthread_cancel and setuid would hang."""
        if as_int(process) <= 0:
            raise failure(errno.EINVAL)
        return GO_ON if as_int(process) == call.process() else self._kill(call, process, number)

    def _kill_own_thread(self, call: Call, thread: int, number: int, *_: int) -> int:
        """This call names no process, and another thread's number can pass to one of the host's."""
        syscalls_unsafe.signal_thread(call.process(), as_int(thread), as_int(number))
        return 0

    def _only_for_itself(self, call: Call, pid: int, *_: int) -> int:
        """Only its own number cannot pass to another process while it waits."""
        if as_int(pid) not in (0, call.thread, call.process()):
            raise failure(errno.EPERM)
        return GO_ON

    def _schedule(self, call: Call, pid: int, *_: int) -> int:
        """For another member it is only a wish, and is passed over."""
        if as_int(pid) != call.thread and self.has(as_int(pid)):
            return 0
        return self._only_for_itself(call, pid)

    def _handle_sigchld(self, call: Call, _: int, action: int, *__: int) -> int:
        """Any call that waits for us can be interrupted, and dash takes that for a failed fork."""
        with contextlib.suppress(OSError):
            flags = int.from_bytes(call.read(action + 8, 8), sys.byteorder)
            if not flags & _SA_RESTART:
                call.write(action + 8, (flags | _SA_RESTART).to_bytes(8, sys.byteorder))
        return GO_ON


def _threads_of(pid: int) -> int:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return len(os.listdir(f"/proc/{pid}/task"))
    return 0


def _group_of(pid: int) -> int | None:
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(pid)
    return None
