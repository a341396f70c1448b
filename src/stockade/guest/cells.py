"""Kernels, and the cells that run in them."""

import errno
import os
import signal

from stockade.guest import children
from stockade.guest.channel import Outlet, Stream
from stockade.guest.executions import Running, State
from stockade.guest.interpreters import SUMMARIES, CellOrder, Interpreter, Summary
from stockade.linux import descriptors
from stockade.linux.processes import Exit
from stockade.protocol import messages, wire

# Cells are tagged from here up, by kernel, so that a restart can find what any of them left running.
_TAGS_PER_KERNEL = 1 << 40


class KernelSlot:
    """A place for one kernel process. When the process dies, the next cell starts another."""

    def __init__(self, state: State, kernel_id: int) -> None:
        self._state = state
        self.tags = range((kernel_id + 1) * _TAGS_PER_KERNEL, (kernel_id + 2) * _TAGS_PER_KERNEL)
        self.process: Interpreter | None = None
        self._outlets: list[Outlet] = []
        self._cell: _RunningCell | None = None
        self._waiting_for_start: list[Stream] = []
        self._is_being_replaced = False
        self._stays_stopped = False
        self._held_cell: tuple[Stream, messages.Cell] | None = None
        self._used = False
        self._died_unnoticed = False
        self._cpu_time = 0.0

    def start(self, stream: Stream | None = None) -> Interpreter:
        """`stream` is ended once the new process is up."""
        reactor = self._state.reactor
        stdout, stdout_writer = os.pipe()
        stderr, stderr_writer = os.pipe()
        given = [os.open(os.devnull, os.O_RDONLY), stdout_writer, stderr_writer]
        self._outlets = [Outlet(reactor, stdout, wire.DATA), Outlet(reactor, stderr, wire.STDERR)]
        try:
            process = self.process = Interpreter(reactor, self._state.forks, given)
        finally:
            descriptors.close_all(given)
        process.on_started = self._started
        process.on_frame = self._received
        process.on_exit = self._exited
        self._waiting_for_start += [stream] if stream else []
        self._used = False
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
        cell = self._cell = _RunningCell(self._state, stream, request.timeout, self)
        cell.watch_files()
        cell.begin(self._outlets)
        setup = None if self._used else self._state.setup({}, request.served_from)
        self._used = True
        process.send(CellOrder(request.code, request.env, cell.tag, setup))

    def hand_over(self, stdio: list[int]) -> Interpreter | None:
        """Gives away a process that has run no cell, which saves a script its own fork. A cell then starts another."""
        process = self.process
        if process is None or self._used or self._waiting_for_start or not process.pid:
            return None
        try:
            process.redirect(stdio)
        except OSError:  # it has just died
            return None
        self.process = None
        return process

    def restart(self, stream: Stream) -> None:
        self._stays_stopped = False
        self._replace(stream)

    def stop(self, stream: Stream) -> None:
        self._stays_stopped = True
        self._replace(stream)

    def _replace(self, stream: Stream) -> None:
        self._waiting_for_start.append(stream)
        children.kill_tagged(self.tags)
        if self.process:
            self._is_being_replaced = True
            self.process.signal(signal.SIGKILL)
        else:
            self._start_afresh()

    def _start_afresh(self) -> None:
        held, self._held_cell = self._held_cell, None
        self._is_being_replaced = self._died_unnoticed = False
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
        while self._waiting_for_start:
            stream = self._waiting_for_start.pop()
            if error:
                stream.fail(error)
            else:
                stream.end()

    def _received(self, kind: int, payload: bytes) -> None:
        if self._cell is None:
            return
        if kind != wire.END:
            self._cell.forward(kind, payload)
            return
        summary = SUMMARIES.decode(payload)
        if isinstance(summary.cpu_time, float):
            self._cpu_time += summary.cpu_time
        self._finish_cell(self._cell, summary, None, "", state_kept=not self._died_unnoticed)

    def _exited(self, ending: Exit, problem: str) -> None:
        self.process = None
        if self._cell:
            self._cell.kill_processes()
            own_share = ending._replace(cpu_time=max(0.0, ending.cpu_time - self._cpu_time))
            self._finish_cell(self._cell, Summary(), own_share, problem, state_kept=False)
        else:
            self._died_unnoticed |= self._used
        if self._is_being_replaced:
            self._start_afresh()
        else:
            last_words = self._outlets[1].backlog.decode(errors="replace").strip().rpartition("\n")[2]
            self._answer_waiting(OSError(errno.EIO, problem or f"exit {ending.status}: {last_words}"))

    def _finish_cell(
        self, cell: "_RunningCell", summary: Summary, ending: Exit | None, problem: str, state_kept: bool
    ) -> None:
        self._cell = None
        # Nobody reads the reply to a cancelled cell, so the next one reports the lost state.
        self._died_unnoticed = cell.stopped_by == "cancel" and not state_kept
        cell.finish(summary, ending, problem, state_kept)


class _RunningCell(Running):
    def __init__(self, state: State, stream: Stream, timeout: float, kernel: KernelSlot) -> None:
        super().__init__(state, stream, timeout)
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
