"""One system call that a guest waits in, and the ways to answer it."""

import contextlib
import errno
import fcntl
import os
import select
import struct
from collections.abc import Callable, Mapping

AT_FDCWD = -100
GO_ON = -1  # the kernel makes the call as the guest asked, under Landlock
ANSWERED = -2  # or will be later

_RECEIVE, _SEND, _IS_VALID, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103, 0x40082104
_NOTICE, _RESPONSE, _ADDITION = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI"), struct.Struct("QIIII")
_AS_THE_RESULT = 2
_LONGEST_PATH = 4096


def as_int(register: int) -> int:
    """The kernel reads only the low half of an int."""
    return (register & 0x7FFF_FFFF) - (register & 0x8000_0000)


class Call:
    def __init__(self, listener: int, call_id: int, thread: int) -> None:
        self._listener, self._id, self.thread = listener, call_id, thread

    def read(self, address: int, size: int) -> bytes:
        if len(data := self._read_up_to(address, size)) < size:
            raise failure(errno.EFAULT)
        return data

    def path(self, address: int) -> str:
        for size in (256, _LONGEST_PATH):
            text, end, _ = self._read_up_to(address, size).partition(b"\0")
            if end:
                return os.fsdecode(text)
        raise failure(errno.ENAMETOOLONG)

    def write(self, address: int, data: bytes) -> None:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)
        try:
            self.require_waiting()  # or the number may be another process's by now
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def link(self, descriptor: int) -> str:
        """A path that leads to what this descriptor of the guest's is open on."""
        number = as_int(descriptor)
        return f"/proc/{self.thread}/cwd" if number == AT_FDCWD else f"/proc/{self.thread}/fd/{number}"

    def status(self, field: bytes) -> bytes:
        with open(f"/proc/{self.thread}/status", "rb", buffering=0) as file:
            return file.read(8192).partition(b"\n%s:\t" % field)[2].partition(b"\n")[0]

    def process(self) -> int:
        return int(self.status(b"Tgid"))

    def require_waiting(self) -> None:
        fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", self._id))

    def add(self, descriptor: int, closes_on_exec: int, flags: int = 0) -> int:
        """Gives the guest a copy of our descriptor, and returns its number there."""
        addition = _ADDITION.pack(self._id, flags, descriptor, 0, os.O_CLOEXEC * bool(closes_on_exec))
        number: int = fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(addition))
        return number

    def give(self, descriptor: int, closes_on_exec: int) -> int:
        """The same, as the call's result. Ours is closed."""
        try:
            self.add(descriptor, closes_on_exec, _AS_THE_RESULT)
        finally:
            os.close(descriptor)
        return ANSWERED

    def settle(self, decide: Callable[[], int]) -> None:
        result = number = 0
        try:
            result = decide()
        except OSError as error:
            number = error.errno or errno.EIO
        except (OverflowError, ValueError):
            number = errno.EINVAL
        if result != ANSWERED:
            with contextlib.suppress(FileNotFoundError):  # it was killed meanwhile
                fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self._id, max(result, 0), -number, result == GO_ON))

    def _read_up_to(self, address: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        except (OSError, OverflowError):
            raise failure(errno.EFAULT) from None
        finally:
            os.close(memory)


Handler = Callable[..., int]  # takes the call and its six registers


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class Listener:
    def __init__(self, descriptor: int, handlers: Mapping[int, Handler]) -> None:
        """`handlers` are by the numbers of the calls."""
        self._descriptor, self._handlers = descriptor, handlers
        self._poller = select.poll()
        self._poller.register(descriptor, select.POLLIN)
        with contextlib.suppress(OSError):  # since Linux 6.6 the two sides can hand one core to and fro
            fcntl.ioctl(descriptor, _SET_FLAGS, 1)

    def serve_one(self) -> None:
        if not any(events & select.POLLIN for _, events in self._poller.poll(0)):  # receiving would block
            return
        try:
            notice = fcntl.ioctl(self._descriptor, _RECEIVE, bytes(_NOTICE.size))
        except (FileNotFoundError, InterruptedError):
            return
        call_id, thread, _, number, _, _, *registers = _NOTICE.unpack(notice)
        call = Call(self._descriptor, call_id, thread)
        call.settle(lambda: self._handlers[number](call, *registers))
