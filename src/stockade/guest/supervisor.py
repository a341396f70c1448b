"""The sandbox's first process. It serves the channel, runs none of the agent's code itself, and outlives it."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which cost each fork 20 pages
import contextlib
import errno
import os
from collections.abc import Callable
from typing import Any, NoReturn

from stockade.guest import commands, files
from stockade.guest.cells import PYTHON_KERNELS, KernelSlot
from stockade.guest.channel import Channel, Stream
from stockade.guest.executions import State
from stockade.guest.interpreters import Forks
from stockade.guest.relay import Relay
from stockade.linux.descriptors import read_file
from stockade.protocol import messages, wire

_FILE_REQUESTS: dict[type, Callable[[Stream, Any], object]] = {
    messages.Read: files.read,
    messages.Write: files.write,
    messages.ReadMany: files.read_many,
    messages.WriteMany: files.write_many,
    messages.List: files.list_entries,
    messages.Stat: files.describe,
    messages.Locate: files.locate,
    messages.Mkdir: files.make_folder,
    messages.Move: files.move,
    messages.Remove: files.remove,
}
# The host ends the lifetime. Our own timer is for a host that is suspended or cut off.
_LIFETIME_MARGIN = 2.0


class Supervisor:
    def __init__(
        self, ends: tuple[int, int], forks: Forks, oom_score: int, settings: messages.Settings, handover: int = -1
    ) -> None:
        # A first process gets only the signals that it handles, so the agent cannot interrupt it.
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
        self._state = State(forks, oom_score, settings)
        self._channel = Channel(forks.reactor, ends, self._serve)
        self._relay = Relay(forks.reactor, self._channel, settings.proxy_address)
        self._kernels: dict[int, KernelSlot] = {}
        self._jupyter_kernels: dict[tuple[str, int], KernelSlot] = {}  # by language and number
        self._handover = handover
        self._snapshots: Callable[[Stream, messages.SnapshotRequest], None] | None = None
        self._watch: Callable[[Stream, messages.Watch], None] | None = None

    def greet(self, with_kernel: bool) -> None:
        if with_kernel:
            self._kernel(0).start(self._channel.greeting)
        else:
            self._channel.greeting.end()
            self._channel.flush()

    def turn(self) -> None:
        self._state.reactor.turn()
        self._channel.flush()

    def run(self, with_kernel: bool = True) -> NoReturn:
        self.greet(with_kernel)
        try:
            while True:
                self.turn()
        except Exception as error:
            self._channel.write(wire.frame(wire.FAIL, 0, wire.encode(messages.Failure("EIO", repr(error)[:500]))))
            self._channel.flush()
            os._exit(1)

    def _serve(self, stream: Stream, request: messages.Request) -> None:
        state = self._state
        match request:
            case messages.Cell() if request.language != "python":
                self._jupyter_kernel(request.language, request.kernel).run(stream, request)
            case messages.Cell():
                self._kernel(request.kernel).run(stream, request)
            case messages.Configure() | messages.Expire():
                if isinstance(request, messages.Configure):
                    state.configure(request)
                    self._relay.stand_in(request.places)
                    if request.functions:
                        from stockade.guest.calls import CallRelay  # most sandboxes are given none

                        state.forks.calls = CallRelay(state.reactor, self._channel)
                state.reactor.after(request.lifetime + _LIFETIME_MARGIN, _expire)
                stream.end()
            case messages.Reconfigure():
                state.add_to_env(request.env)
                self._relay.stand_in(request.places)
                stream.end()
            case messages.Script():
                commands.RunningScript(state, stream, request, self._kernel(0)).run()
            case messages.Command():
                commands.RunningCommand(state, stream, request).run()
            case messages.BashCell():
                commands.RunningCommand(state, stream, commands.bash_command(request)).run()
            case messages.Helper():
                commands.RunningCommand(state, stream, commands.helper_command(state)).run()
            case messages.Bundle():
                commands.RunningCommand(state, stream, commands.bundle_command(state, request)).run()
            case messages.Restart():
                self._stop_other_languages(request.kernel)
                self._kernel(request.kernel).restart(stream)
            case messages.Stop():
                self._stop_other_languages(request.kernel)
                self._kernel(request.kernel).stop(stream)
            case messages.Measure():
                stream.end(_measure(state))
            case messages.Dial():
                self._relay.dial(stream, request)
            case messages.Watch():
                from stockade.guest.watching import Watches  # only the server asks for it

                self._watch = self._watch or Watches(state.reactor).serve
                self._watch(stream, request)
            case _ if isinstance(request, messages.SnapshotRequest):
                from stockade.guest.snapshots import Snapshots  # most sandboxes never take one

                kernels = self._kernels, self._jupyter_kernels
                self._snapshots = self._snapshots or Snapshots(state, *kernels, self._kernel, self._handover).serve
                self._snapshots(stream, request)
            case _:
                try:
                    _FILE_REQUESTS[type(request)](stream, request)
                except RecursionError:
                    raise OSError(errno.ELOOP, "The folders are nested too deeply") from None

    def _kernel(self, number: int) -> KernelSlot:
        if number not in self._kernels:
            self._kernels[number] = KernelSlot(self._state, number)
        return self._kernels[number]

    def _jupyter_kernel(self, language: str, number: int) -> KernelSlot:
        slots = self._jupyter_kernels
        if (language, number) not in slots:
            for key in [key for key, slot in slots.items() if not (slot.process or slot.died_unnoticed)]:
                del slots[key]
            taken = {slot.id for slot in slots.values()}
            free = set(range(PYTHON_KERNELS, PYTHON_KERNELS + wire.MOST_JUPYTER_KERNELS)) - taken
            if not free:
                raise OSError(errno.EBUSY, f"{len(slots)} kernels of other languages run. stop_kernel() ends one")
            slots[language, number] = KernelSlot(self._state, min(free), language)
        return slots[language, number]

    def _stop_other_languages(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.unlink(commands.bash_state(number))
        for (_, its_number), slot in self._jupyter_kernels.items():
            if its_number == number:
                slot.stop(None)


def _expire() -> None:
    os._exit(0)


def _measure(state: State) -> messages.Measurement:
    memory = ticks = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            fields = read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
            ticks += sum(map(int, fields[11:15]))
            memory += _share_of(pid) or int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    disk = os.statvfs(files.placed(files.WORKSPACE))
    used = (
        state.counted(b"disk")
        if files.placed(files.WORKSPACE) != files.WORKSPACE
        else (disk.f_blocks - disk.f_bfree) * disk.f_frsize
    )
    return messages.Measurement(memory, ticks / os.sysconf("SC_CLK_TCK"), used)


def _share_of(pid: str) -> int:
    """The resident size would count the fork server's pages in full, though every sandbox shares them."""
    with contextlib.suppress(OSError, ValueError):
        words = read_file(f"/proc/{pid}/smaps_rollup").split()
        return int(words[words.index(b"Pss:") + 1]) << 10
    return 0
