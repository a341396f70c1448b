"""The supervisor's part in snapshots and pauses. Kernels save and load themselves."""

import contextlib
import errno
import os
import signal
import socket
from collections.abc import Callable, Mapping

from stockade.guest import archive, children
from stockade.guest.cells import KernelSlot
from stockade.guest.channel import Inlet, Outlet, Stream
from stockade.guest.executions import State
from stockade.guest.interpreters import Errand, LoadOrder, SaveOrder
from stockade.linux import boot_id, descriptors
from stockade.linux.descriptors import read_file
from stockade.protocol import messages, wire


class Snapshots:
    def __init__(
        self,
        state: State,
        kernels: Mapping[int, KernelSlot],
        jupyter_kernels: Mapping[tuple[str, int], KernelSlot],
        slot: Callable[[int], KernelSlot],
        handover: int,
    ) -> None:
        """`handover` is the socket on which the host sends images' files, where it can."""
        self._state = state
        self._kernels = kernels
        self._jupyter_kernels = jupyter_kernels
        self._slot = slot
        self._handover = handover
        self._spared = {os.getpid(), *state.forks.bystanders}
        self._frozen: list[int] = []

    def serve(self, stream: Stream, request: messages.SnapshotRequest) -> None:
        match request:
            case messages.Survey():
                stream.end(self._survey())
            case messages.PackFiles():
                archive.pack(self._state, stream, request)
            case messages.UnpackFiles():
                boot_id.go_on_with(request.boot_id)
                archive.unpack(self._state, stream, request)
            case messages.SaveKernel():
                stream.on_control = lambda _: stream.end()
                self._slot(request.kernel).after_errand(lambda: self._save(stream, request))
            case messages.LoadKernel():
                self._load(stream, request, self._received(request.token) if request.layers else [])
            case messages.Freeze():
                self._freeze() if request.is_frozen else self._thaw()
                stream.end()

    def _survey(self) -> messages.Surveyed:
        pids = {slot.process.pid: number for number, slot in self._kernels.items() if slot.process}
        own = {*self._spared, self._state.forks.server_pid, *pids}
        living, others = _living(), []
        for (language, _), slot in self._jupyter_kernels.items():
            if slot.process:  # it is only the go-between, and has no kernel where none was found
                own.add(slot.process.pid)
                kernel = {pid for pid in living if children.tag_of(pid) == slot.tags.start} - own
                others += [f"the variables of its {language} kernel"] * bool(kernel)
                own |= kernel
        others += [f"the process {pid}: {name}" for pid in living if pid not in own and (name := _command_of(pid))]
        others += [
            f"the variables of kernel {number}, which has ended since its last cell"
            for number, slot in self._kernels.items()
            if slot.died_unnoticed
        ]
        used = [(number, _own_memory(pid)) for pid, number in pids.items() if self._kernels[number].is_used]
        return messages.Surveyed(used, messages.as_lost(others), boot_id.read())

    def _received(self, token: str) -> list[int]:
        """What a cancelled request left behind comes first."""
        line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fileno=self._handover)
        try:
            while (sent := descriptors.receive(line))[0] not in (token.encode(), b""):
                descriptors.close_all(sent[1])
        finally:
            line.detach()
        return sent[1]

    def _save(self, stream: Stream, request: messages.SaveKernel) -> None:
        if stream.ended:  # it was given up as it waited
            return
        slot, answers = self._slot(request.kernel), list[messages.Carried | OSError]()
        if request.layer:
            given, awaited = self._received(request.layer), 1
        else:
            reader, writer = os.pipe()
            outlet, given, awaited = Outlet(self._state.reactor, reader, wire.DATA), [writer], 2
            outlet.attach(stream)
            stream.on_credit, stream.on_end = outlet.resume, outlet.close

        def finish(answer: messages.Carried | OSError | None = None) -> None:
            """Once the kernel has answered, and all that it wrote is sent."""
            nonlocal awaited
            answers.extend([answer] if answer is not None else [])
            if (awaited := awaited - 1) == 0 or isinstance(answer, OSError):
                _answer(stream, answers[0])

        if not request.layer:
            outlet.on_eof = finish
        self._send(slot, stream, SaveOrder(request.layer, request.known, request.library), given, finish)

    def _load(self, stream: Stream, request: messages.LoadKernel, given: list[int]) -> None:
        slot = self._slot(request.kernel)
        if request.layers and not (slot.process and slot.process.pid and slot.process.pid not in request.earlier_pids):
            # OpenSSL knows that it has been copied only by a pid that it has not had.
            slot.renew(lambda error: stream.fail(error) if error else self._load(stream, request, given))
            return
        if not request.layers:
            reader, writer = os.pipe()
            stream.on_end, given = Inlet(self._state.reactor, writer, stream).close, [reader]
        order = LoadOrder(request.layers, request.library, request.reseeds, self._state.setup({}), slot.tags.start)
        self._send(slot, stream, order, given, lambda answer: _answer(stream, answer))

    def _send(
        self, slot: KernelSlot, stream: Stream, order: SaveOrder | LoadOrder, given: list[int], on_answer: Errand
    ) -> None:
        def cancel(_: messages.Control) -> None:
            if slot.process:
                slot.process.signal(signal.SIGINT)
            stream.end()

        stream.on_control = cancel
        try:
            slot.run_errand(order, given, on_answer)
        except OSError as error:
            stream.fail(error)
        finally:
            descriptors.close_all(given)

    def _freeze(self) -> None:
        """Parents first, so that no shell sees its job stop. Those that were stopped already stay so afterwards."""
        for _ in range(100):
            running = [pid for pid, state in _living().items() if state not in "Tt" and pid not in self._spared]
            for pid in running:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGSTOP)
            if not (new := [pid for pid in running if pid not in self._frozen]):
                break
            self._frozen += new

    def _thaw(self) -> None:
        while self._frozen:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self._frozen.pop(), signal.SIGCONT)


def _answer(stream: Stream, answer: messages.Carried | OSError) -> None:
    if isinstance(answer, OSError):
        stream.fail(answer)
    elif answer.problem:
        stream.fail(OSError(errno.EINVAL, answer.problem))
    else:
        stream.end(answer)


def _living() -> dict[int, str]:
    """Each process's state, the oldest first."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            fields = read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
            found += [(int(fields[19]), int(pid), fields[0].decode())] * (fields[0] != b"Z")
    return {pid: state for _, pid, state in sorted(found)}


def _command_of(pid: int) -> str:
    with contextlib.suppress(OSError):
        words = read_file(f"/proc/{pid}/cmdline").replace(b"\0", b" ").decode(errors="replace").strip()
        return "a fork of Python" if "def start():" in words else words[:200] or "one with no name"
    return ""


def _own_memory(pid: int) -> int:
    with contextlib.suppress(OSError, ValueError):
        words = read_file(f"/proc/{pid}/status").split()
        return sum(int(words[words.index(name) + 1]) << 10 for name in (b"RssAnon:", b"VmSwap:"))
    return 0
