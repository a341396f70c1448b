"""Kernels, and the cells that run in them."""

import errno
import os
import signal

from stockade import wire
from stockade.guest import descriptors, tags
from stockade.guest.children import Exit
from stockade.guest.context import Context
from stockade.guest.execution import Execution, report_from
from stockade.guest.interpreters import Interpreter
from stockade.guest.link import Message, Stream
from stockade.guest.pipes import Outlet

# Cells are tagged from here up, by kernel, so that a restart can find what any of them left running.
_TAGS_PER_KERNEL = 1 << 40


class Kernel:
    """A place for one kernel process. When the process dies, the next cell starts another."""

    def __init__(self, context: Context, kernel_id: int) -> None:
        self._context = context
        self.tags = range((kernel_id + 1) * _TAGS_PER_KERNEL, (kernel_id + 2) * _TAGS_PER_KERNEL)
        self.process: Interpreter | None = None
        self._outlets: list[Outlet] = []
        self._cell: Cell | None = None
        self._waiting_for_start: list[Stream] = []
        self._is_being_replaced = False
        self._stays_stopped = False
        self._held_cell: tuple[Stream, Message] | None = None
        self._used = False
        self._died_unnoticed = False
        self._cpu_time = 0.0

    def start(self, stream: Stream | None = None) -> Interpreter:
        """`stream` is ended once the new process is up."""
        reactor = self._context.reactor
        stdout, stdout_writer = os.pipe()
        stderr, stderr_writer = os.pipe()
        given = [os.open(os.devnull, os.O_RDONLY), stdout_writer, stderr_writer]
        self._outlets = [Outlet(reactor, stdout, wire.DATA), Outlet(reactor, stderr, wire.STDERR)]
        try:
            process = self.process = Interpreter(reactor, self._context.forks, given)
        finally:
            descriptors.close_all(given)
        process.on_started = self._started
        process.on_frame = self._received
        process.on_exit = self._exited
        self._waiting_for_start += [stream] if stream else []
        self._used = False
        self._cpu_time = 0.0
        return process

    def run(self, stream: Stream, request: Message) -> None:
        if self._cell or self._held_cell:
            raise OSError(errno.EBUSY, "the kernel is running a cell")
        if self._is_being_replaced:
            self._held_cell = stream, request
            stream.on_control = lambda _: stream.end()
            return
        context = self._context
        process = self.process or self.start()
        cell = self._cell = Cell(context, stream, request, self)
        cell.watch_files()
        cell.begin(self._outlets)
        order = {"code": request["code"], "env": request["env"], "tag": cell.tag}
        if not self._used:
            order["setup"] = interpreter_setup(context, {**context.base_env, **context.env})
            order["setup"]["served_from"] = request.get("served_from")
            self._used = True
        process.send(order)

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
        tags.kill_tagged(self.tags)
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
        report = report_from(payload)
        if isinstance(report.get("cpu_time"), float):
            self._cpu_time += report["cpu_time"]
        self._finish_cell(self._cell, {**report, "state_kept": not self._died_unnoticed})

    def _exited(self, ending: Exit, problem: str) -> None:
        self.process = None
        if self._cell:
            self._cell.kill_processes()
            cpu_time = max(0.0, ending.cpu_time - self._cpu_time)
            reply = {"status": ending.status, "cpu_time": cpu_time, "peak_memory": ending.peak_memory}
            self._finish_cell(self._cell, {**reply, "state_kept": False, "problem": problem})
        else:
            self._died_unnoticed |= self._used
        if self._is_being_replaced:
            self._start_afresh()
        else:
            last_words = self._outlets[1].backlog.decode(errors="replace").strip().rpartition("\n")[2]
            self._answer_waiting(OSError(errno.EIO, problem or f"exit {ending.status}: {last_words}"))

    def _finish_cell(self, cell: "Cell", reply: Message) -> None:
        self._cell = None
        # Nobody reads the reply to a cancelled cell, so the next one has to bring the news.
        self._died_unnoticed = cell.stopped_by == "cancel" and not reply["state_kept"]
        cell.finish(reply)


class Cell(Execution):
    def __init__(self, context: Context, stream: Stream, request: Message, kernel: Kernel) -> None:
        super().__init__(context, stream, request)
        self._kernel = kernel
        self.tag += kernel.tags.start

    def stop(self) -> None:
        # A kernel that is stuck behind a slow reader needs room to flush before it can report.
        self.stream.credit += wire.CHUNK
        self.stream.on_credit()
        # The second interrupt is for code that swallowed the first, as os.system() does.
        self._interrupt()
        self.context.reactor.after(wire.GRACE / 2, self._interrupt)
        self.context.reactor.after(wire.GRACE, self._kill)

    def finish(self, reply: Message) -> None:
        if self.stopped_by:
            self.context.reactor.cancel(self._interrupt)
            self.context.reactor.cancel(self._kill)
            self._kill_children()
        super().finish(reply)

    def _interrupt(self) -> None:
        if self._kernel.process:
            self._kernel.process.signal(signal.SIGINT)
        self._kill_children()

    def _kill_children(self) -> None:
        self.kill_processes(spare=self._kernel.process.pid if self._kernel.process else 0)

    def _kill(self) -> None:
        if self._kernel.process:
            self._kernel.process.signal(signal.SIGKILL)


def interpreter_setup(context: Context, env: dict[str, str]) -> Message:
    """What a freshly forked interpreter needs to know before it runs anything."""
    return {"env": env, "cpus": context.cpus, "max_output": context.max_output, "guard": context.guard}
