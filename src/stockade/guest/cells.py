"""Kernels, and the cells that run in them."""

import contextlib
import errno
import os
import signal
from collections.abc import Callable

from stockade.guest import children
from stockade.guest.channel import Outlet, Stream, open_outputs
from stockade.guest.executions import Running, State
from stockade.guest.interpreters import (
    ANSWERS,
    FOR_AN_ERRAND,
    STANDARD_STREAMS,
    SUMMARIES,
    CellOrder,
    Errand,
    Interpreter,
    Jupyter,
    LoadOrder,
    SaveOrder,
    Summary,
)
from stockade.linux import descriptors
from stockade.linux.processes import Exit
from stockade.protocol import messages, wire

# Cells are tagged from here up, by kernel, so that a restart can find what any of them left running.
_TAGS_PER_KERNEL = 1 << 40
PYTHON_KERNELS = 256  # those of other languages are numbered after them


class KernelSlot:
    """A place for one kernel process. When the process dies, the next cell starts another."""

    def __init__(self, state: State, kernel_id: int, language: str = "python") -> None:
        self._state = state
        self.id = kernel_id
        self.tags = range((kernel_id + 1) * _TAGS_PER_KERNEL, (kernel_id + 2) * _TAGS_PER_KERNEL)
        self._jupyter: Jupyter | None = None
        if language != "python":
            first_port = wire.KERNEL_PORTS[(kernel_id - PYTHON_KERNELS) * wire.PORTS_OF_A_KERNEL]
            self._jupyter = Jupyter(language, state.settings.proxy_address, first_port, self.tags.start)
        self.process: Interpreter | None = None
        self._outlets: list[Outlet] = []
        self._cell: _RunningCell | None = None
        self._waiting_for_start: list[Stream] = []
        self._is_being_replaced = False
        self._may_replace_again = False  # once, if the new process is killed before it is up
        self._stays_stopped = False
        self._held_cell: tuple[Stream, messages.Cell] | None = None
        self.is_used = False
        self.died_unnoticed = False
        self._cpu_time = 0.0
        self._errand: Errand | None = None
        self._env_version = 0
        self._on_renewed: Callable[[OSError | None], object] | None = None

    def start(self, stream: Stream | None = None) -> Interpreter:
        """`stream` is ended once the new process is up."""
        reactor = self._state.reactor
        self._outlets, writers = open_outputs(reactor)
        given = [os.open(os.devnull, os.O_RDONLY), *writers]
        try:
            process = self.process = Interpreter(reactor, self._state.forks, given)
        finally:
            descriptors.close_all(given)
        process.on_started = self._started
        process.on_frame = self._received
        process.on_exit = self._exited
        self._waiting_for_start += [stream] if stream else []
        self.is_used = False
        self._cpu_time = 0.0
        return process

    def run(self, stream: Stream, request: messages.Cell) -> None:
        if self._cell or self._held_cell:
            raise OSError(errno.EBUSY, "the kernel is running a cell")
        if self._is_being_replaced:
            self._held_cell = stream, request
            stream.on_control = lambda _: stream.end()
            return
        process = self.process or self.start()
        cell = self._cell = _RunningCell(self._state, stream, request, self)
        cell.watch_files()
        cell.begin(self._outlets)
        self._order(process, cell)

    def _order(self, process: Interpreter, cell: "_RunningCell") -> None:
        request, setup = cell.request, None
        if not self.is_used or self._env_version != self._state.env_version:
            setup = self._state.setup({}, request.served_from)
        if setup and self._jupyter:  # the gate has judged the language by `commands`
            setup = setup._replace(modules=None, commands=None, functions="")
        self.is_used, self._env_version = True, self._state.env_version
        process.send(CellOrder(request.code, request.env, cell.tag, setup, self._jupyter))

    def hand_over(self, stdio: list[int]) -> Interpreter | None:
        """Gives away a process that has run no cell, which saves a script its own fork. A cell then starts another."""
        process = self.process
        if process is None or self.is_used or self._waiting_for_start or not process.pid:
            return None
        try:
            process.give(STANDARD_STREAMS, stdio)
        except OSError:  # it has just died
            return None
        self.process = None
        return process

    def run_errand(self, order: SaveOrder | LoadOrder, given: list[int], on_answer: Errand) -> None:
        if self._cell or self._errand or self._is_being_replaced:
            raise OSError(errno.EBUSY, "the kernel is busy")
        if isinstance(order, SaveOrder) and not (self.process and self.is_used):
            raise OSError(errno.ESRCH, "the kernel has just ended")
        process = self.process or self.start()
        process.give(FOR_AN_ERRAND, given)
        process.send(order)
        self._errand, self.is_used = on_answer, True
        if isinstance(order, LoadOrder):  # its next cell may be the server's, which has more to set up
            self._env_version = -1
        self.died_unnoticed &= isinstance(order, SaveOrder)

    def after_errand(self, then: Callable[[], object]) -> None:
        """At once, unless the kernel is still on one that the host has given up."""
        if not (earlier := self._errand):
            then()
            return

        def both(answer: messages.Carried | OSError) -> None:
            earlier(answer)
            then()

        self._errand = both

    def renew(self, then: Callable[[OSError | None], object]) -> None:
        """Calls back once a new process is up."""
        self._on_renewed = then
        self.restart(None)

    def restart(self, stream: Stream | None) -> None:
        self._stays_stopped = False
        self._replace(stream)

    def stop(self, stream: Stream | None) -> None:
        self._stays_stopped = True
        self._replace(stream)

    def _replace(self, stream: Stream | None) -> None:
        self._waiting_for_start += [stream] if stream else []
        self._may_replace_again = True
        children.kill_tagged(self.tags)
        if self.process:
            self._is_being_replaced = True
            self.process.signal(signal.SIGKILL)
        else:
            self._start_afresh()

    def _start_afresh(self) -> None:
        held, self._held_cell = self._held_cell, None
        self._is_being_replaced = self.died_unnoticed = False
        if self._stays_stopped and not held:
            self._answer_waiting(None)
            return
        try:
            self.start()
            if held and not held[0].ended:
                self.run(*held)
        except OSError as error:
            self._answer_waiting(error)
            if held:
                held[0].fail(error)

    def _started(self) -> None:
        if not self._is_being_replaced:
            self._answer_waiting(None)

    def _answer_waiting(self, error: OSError | None) -> None:
        self._may_replace_again = False
        while self._waiting_for_start:
            stream = self._waiting_for_start.pop()
            if error:
                stream.fail(error)
            else:
                stream.end()
        then, self._on_renewed = self._on_renewed, None
        if then:
            then(error)

    def _received(self, kind: int, payload: bytes) -> None:
        if self._errand and kind == wire.END:  # before any cell that was sent after it was given up
            errand, self._errand = self._errand, None
            errand(ANSWERS.decode(payload))
            return
        if self._cell is None:
            return
        if kind != wire.END:
            self._cell.forward(kind, payload)
            return
        summary = SUMMARIES.decode(payload)
        if isinstance(summary.cpu_time, float):
            self._cpu_time += summary.cpu_time
        self._finish_cell(self._cell, summary, None, "", state_kept=not self.died_unnoticed)

    def _exited(self, ending: Exit, problem: str) -> None:
        missed_its_order = self.process is not None and self.process.missed_its_order(ending)
        self.process = None
        if self._jupyter:
            children.kill_tagged(self.tags)
        if errand := self._errand:
            self._errand, cause = (
                None,
                os.strerror(ending.status - 100) if ending.status > 100 else f"status {ending.status}",
            )
            errand(OSError(errno.EIO, problem or f"the kernel ended ({cause})"))
        if self._cell and missed_its_order and self._cell.may_start_again and not self._is_being_replaced:
            with contextlib.suppress(OSError):
                self._start_again(self._cell)
                return
        if self._cell:
            self._cell.kill_processes()
            own_share = ending._replace(cpu_time=max(0.0, ending.cpu_time - self._cpu_time))
            self._finish_cell(self._cell, Summary(), own_share, problem, state_kept=False)
        else:
            self.died_unnoticed |= self.is_used
        if self._is_being_replaced:
            self._start_afresh()
        elif self._may_replace_again and ending.status < 0:
            self._may_replace_again = False
            self._start_afresh()
        else:
            last_words = self._outlets[1].backlog.decode(errors="replace").strip().rpartition("\n")[2]
            self._answer_waiting(OSError(errno.EIO, problem or f"exit {ending.status}: {last_words}"))

    def _start_again(self, cell: "_RunningCell") -> None:
        """The kernel died between cells, and we heard of it only after this one was sent."""
        process = self.start()
        self.died_unnoticed |= cell.follows_another
        cell.begin_again(self._outlets)
        self._order(process, cell)

    def _finish_cell(
        self, cell: "_RunningCell", summary: Summary, ending: Exit | None, problem: str, state_kept: bool
    ) -> None:
        self._cell = None
        # Nobody reads the reply to a cancelled cell, so the next one reports the lost state.
        self.died_unnoticed = cell.stopped_by == "cancel" and not state_kept
        cell.finish(summary, ending, problem, state_kept)


class _RunningCell(Running):
    def __init__(self, state: State, stream: Stream, request: messages.Cell, kernel: KernelSlot) -> None:
        super().__init__(state, stream, request.timeout)
        self.request = request
        self.follows_another = kernel.is_used
        self._kernel = kernel
        self.tag += kernel.tags.start

    def stop(self) -> None:
        # A kernel that is stuck behind a slow reader needs room to flush before it can report.
        self.stream.credit += wire.CHUNK
        self.stream.on_credit()
        # The second interrupt is for code that swallowed the first, as os.system() does.
        self._interrupt()
        self.state.reactor.after(wire.GRACE / 2, self._interrupt)
        self.state.reactor.after(wire.GRACE, self._kill)

    def finish(self, summary: Summary, ending: Exit | None = None, problem: str = "", state_kept: bool = True) -> None:
        if self.stopped_by:
            self.state.reactor.cancel(self._interrupt)
            self.state.reactor.cancel(self._kill)
            self._kill_children()
        super().finish(summary, ending, problem, state_kept)

    def _interrupt(self) -> None:
        if self._kernel.process:
            self._kernel.process.signal(signal.SIGINT)
        self._kill_children()

    def _kill_children(self) -> None:
        self.kill_processes(spare=self._kernel.process.pid if self._kernel.process else 0)

    def _kill(self) -> None:
        if self._kernel.process:
            self._kernel.process.signal(signal.SIGKILL)
