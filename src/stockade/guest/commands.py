"""Programs that run beside the kernel: commands, terminals and scripts."""

import contextlib
import errno
import fcntl
import os
import signal
import stat
import struct
import sys
import termios
from typing import Any

from stockade import wire
from stockade.guest import descriptors, files
from stockade.guest.cells import Kernel, interpreter_setup
from stockade.guest.children import Exit
from stockade.guest.context import WORKSPACE, Context, resolve
from stockade.guest.execution import Execution, report_from
from stockade.guest.interpreters import Interpreter
from stockade.guest.link import Message, Stream
from stockade.guest.pipes import Inlet, Outlet

_SCRIPT_FOLDER = "/tmp/.stockade"


class Command(Execution):
    def __init__(self, context: Context, stream: Stream, request: Message) -> None:
        super().__init__(context, stream, request)
        self._pid = 0
        self._inlet: Inlet | None = None
        self._terminal = -1

    def run(self) -> None:
        cwd = resolve(self.request.get("cwd") or "")
        if not stat.S_ISDIR(os.stat(cwd).st_mode):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        if not self.request.get("cwd") and not os.access(cwd, os.X_OK):
            cwd = "/"  # or not even the chmod that would mend it could run
        self.watch_files()
        given = self._open_terminal() if self.request.get("terminal") else self._open_pipes()
        try:
            self.launch(given, cwd)
        except OSError as error:
            self._report_failed_start(error)
        finally:
            descriptors.close_all(set(given))

    def launch(self, stdio: list[int], cwd: str) -> None:
        command = self.request["command"]
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        self.spawn([shell, "-c", command] if isinstance(command, str) else command, stdio, cwd)

    def spawn(self, argv: list[str], stdio: list[int], cwd: str) -> None:
        env = {**self.context.env_for(self.request), "PWD": cwd.rstrip("/") or "/"}
        actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, each, to) for to, each in enumerate(stdio)]
        if self._terminal >= 0:
            # Opening it by name, as a new session's leader, is what makes it the controlling terminal.
            actions[0] = (os.POSIX_SPAWN_OPEN, 0, os.ttyname(stdio[0]), os.O_RDWR, 0)
            env["TERM"] = self.request["env"].get("TERM", "xterm-256color")
        self._pid = self.context.children.spawn(argv, env, cwd, actions, self.tag, self.exited)
        self.stream.send(wire.EVENT, wire.dumps({"event": "started", "pid": self._pid}))

    def control(self, message: Message) -> None:
        if message["op"] == "signal" and message["number"] == signal.SIGKILL:
            self.stop()
        elif message["op"] == "signal" and self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, message["number"])
        elif message["op"] == "resize" and self._terminal >= 0:
            self._resize(*message["size"])
        else:
            super().control(message)

    def stop(self) -> None:
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
        self.kill_processes()

    def exited(self, ending: Exit, report: Message | None = None) -> None:
        if self._inlet:
            self._inlet.close()
        if self._terminal >= 0:
            os.close(self._terminal)
        self.finish({**(report or {}), **ending._asdict()})

    def _open_pipes(self) -> list[int]:
        reactor = self.context.reactor
        if self.request["stdin"]:
            stdin, writer = os.pipe()
            self._inlet = Inlet(reactor, writer, self.stream)
        else:
            stdin = os.open(os.devnull, os.O_RDONLY)
        stdout, stderr = os.pipe(), os.pipe()
        self.begin([Outlet(reactor, stdout[0], wire.DATA), Outlet(reactor, stderr[0], wire.STDERR)])
        return [stdin, stdout[1], stderr[1]]

    def _open_terminal(self) -> list[int]:
        self._terminal, follower = os.openpty()
        self._resize(*self.request["terminal"])
        self._inlet = Inlet(self.context.reactor, os.dup(self._terminal), self.stream)
        self._inlet.on_drained = self._type_end_of_file
        self.begin([Outlet(self.context.reactor, os.dup(self._terminal), wire.DATA, is_terminal=True)])
        return [follower] * 3

    def _type_end_of_file(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._terminal, b"\x04")

    def _resize(self, columns: int, rows: int) -> None:
        fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def _report_failed_start(self, error: OSError) -> None:
        """Answers as a shell would."""
        command = self.request.get("command", "python")
        name = "sh" if isinstance(command, str) else command[0]
        cause = "the sandbox is at its `processes` limit" if error.errno == errno.EAGAIN else error.strerror
        self.stream.send(wire.STDERR, os.fsencode(f"{name}: {cause}\n"))
        self.exited(Exit(127 if error.errno == errno.ENOENT else 126, 0.0, 0))


class Script(Command):
    """A Python file, run by a fork of the template instead of a new interpreter."""

    def __init__(self, context: Context, stream: Stream, request: Message, kernel: Kernel) -> None:
        super().__init__(context, stream, request)
        self._kernel = kernel
        self._process: Interpreter | None = None
        self._report: Message = {}
        self._temporary = not request["path"]
        self._path = f"{_SCRIPT_FOLDER}/script_{self.tag}.py" if self._temporary else resolve(request["path"])

    def run(self) -> None:
        try:
            files.ensure_content(self._path, self.request["source"].encode("latin-1"))
        except OSError as error:
            cure = "; the sandbox's `disk` is full, so remove some files" if error.errno == errno.ENOSPC else ""
            raise OSError(error.errno, f"Cannot save the script: {error.strerror}{cure}") from error
        super().run()

    def launch(self, stdio: list[int], cwd: str) -> None:
        env = self.context.env_for(self.request)
        argv = [self._path, *self.request["args"]]
        chosen = {**self.context.env, **self.request["env"]}
        # These are read only as an interpreter starts, so a fork cannot honour them.
        if not self.context.guard and any(n.startswith(("PYTHON", "LD_")) and n != "PYTHONPATH" for n in chosen):
            self.spawn([sys.executable, *argv], stdio, cwd)
            return
        process = self._kernel.hand_over(stdio) or Interpreter(self.context.reactor, self.context.forks, stdio)
        self._process = process
        process.on_frame = self._received
        process.on_exit = self._interpreter_exited
        folder = WORKSPACE if self._temporary else os.path.dirname(self._path)
        setup = interpreter_setup(self.context, env)
        process.send({"argv": argv, "folder": folder, "tag": self.tag, "setup": setup})

    def stop(self) -> None:
        if self._process:
            self._process.signal(signal.SIGKILL)
        super().stop()

    def exited(self, ending: Exit, report: Message | None = None) -> None:
        if self._temporary:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        super().exited(ending, report)

    def _interpreter_exited(self, ending: Exit, problem: str) -> None:
        if ending.status > 0 and not problem and not (self._process and self._process.pid):
            problem = "Python ended before it could run the script"  # so its exit code is not the script's
        self.exited(ending, {**self._report, "problem": problem})

    def _received(self, kind: int, payload: bytes) -> None:
        if kind == wire.END:
            self._report = report_from(payload)
        else:
            self.forward(kind, payload)
