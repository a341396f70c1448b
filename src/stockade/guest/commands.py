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

from stockade.guest import files
from stockade.guest.cells import KernelSlot
from stockade.guest.channel import Inlet, Outlet, Stream, open_outputs
from stockade.guest.executions import Running, State
from stockade.guest.files import resolve
from stockade.guest.interpreters import SUMMARIES, Interpreter, ScriptOrder, Summary
from stockade.linux import descriptors
from stockade.linux.processes import Exit
from stockade.protocol import bundle, messages, wire

# It prints nothing if there is no new commit. A name that is missing, such as an unborn HEAD, is passed over.
_BUNDLE = """
set -e; test -e .git && command -v git >/dev/null || exit 0
new=$(git rev-list -n 1 --ignore-missing HEAD --branches --not "$@" --); test "$new" || exit 0
exec git -c pack.threads=1 bundle create - --ignore-missing HEAD --branches --not "$@" --
"""

# Each bash cell is a shell of its own, so it can be stopped like any command. It reads the variables, functions and
# folder that the last one saved. The arguments: that file, the cell, and the names in this call's `env`, whose
# values hold for this cell only. It is one line, so that the cell's lines keep their numbers.
_BASH = r"""
__file=$1 __cell=$2; shift 2; __once=("$@"); set --;
__declared() { local __name; for __name; do declare -p -- "$__name"; done 2>/dev/null; };
__given=$(__declared "${__once[@]}"); unset -v -- "${__once[@]}" 2>/dev/null;
[ -r "$__file" ] && . "$__file" 2>/dev/null;
__kept=$(__declared "${__once[@]}"); eval "$__given";
trap '{ set +eux; unset -v IFS "${__once[@]}"; eval "$__kept";
    for __name in $(compgen -v); do case $__name in
        __file|__cell|__once|__given|__kept|__name|_|BASH*|COMP_WORDBREAKS|DIRSTACK|EPOCH*|EUID|FUNCNAME) ;;
        GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|PWD|RANDOM|SECONDS|SHELLOPTS|SHLVL|SRANDOM|UID) ;;
        *) declare -p -- "$__name" ;;
    esac; done; declare -f; printf "cd -- %q\n" "$PWD"; } 2>/dev/null >|"$__file"' EXIT;
eval "$__cell"
""".replace("\n", " ")


def helper_command(state: State) -> messages.Command:
    """Isolated, so that no file in the workspace stands in for a module, and never a project's own Python."""
    argv = ["python", "-I", "-S", "-Xutf8", "-c", bundle.REMOTE_BOOTSTRAP]
    return messages.Command(argv, None, {"PATH": state.settings.env["PATH"]}, None, stdin=True)


def bundle_command(state: State, request: messages.Bundle) -> messages.Command:
    argv = ["/bin/sh", "-c", _BUNDLE, "sh", *request.known]
    return messages.Command(argv, request.path, {"PATH": state.settings.env["PATH"]}, request.timeout, stdin=False)


def bash_state(kernel: int) -> str:
    return files.placed(f"/tmp/.stockade-bash-{kernel}")


def bash_command(cell: messages.BashCell) -> messages.Command:
    # Only these can be variables of the shell, which would run what it finds in a name such as `a[$(...)]`.
    names = [name for name in cell.env if name.isascii() and name.isidentifier()]
    argv = ["/bin/bash", "-c", _BASH, "bash", bash_state(cell.kernel), cell.code, *names]
    return messages.Command(argv, cell.cwd, cell.env, cell.timeout, stdin=False)


class RunningCommand(Running):
    def __init__(self, state: State, stream: Stream, request: messages.Command) -> None:
        super().__init__(state, stream, request.timeout)
        self.request = request
        self._pid = 0
        self._inlet: Inlet | None = None
        self._terminal = -1

    def run(self) -> None:
        cwd = resolve(self.request.cwd or "")
        if not stat.S_ISDIR(os.stat(cwd).st_mode):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        if not self.request.cwd and not os.access(cwd, os.X_OK):
            cwd = "/"  # the working folder is locked, and a chmod must still be able to run
        self.watch_files()
        given = self._open_terminal(*self.request.terminal) if self.request.terminal else self._open_pipes()
        try:
            self.launch(given, cwd)
        except OSError as error:
            self._report_failed_start(error)
        finally:
            descriptors.close_all(set(given))

    def launch(self, stdio: list[int], cwd: str) -> None:
        command = self.request.command
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        self.spawn([shell, "-c", command] if isinstance(command, str) else list(command), stdio, cwd)

    def spawn(self, argv: list[str], stdio: list[int], cwd: str) -> None:
        env = {**self.state.env_with(self.request.env), "PWD": cwd.rstrip("/") or "/"}
        if self._terminal >= 0:
            env["TERM"] = self.request.env.get("TERM", "xterm-256color")
        self._pid = self.state.children.spawn(argv, env, cwd, stdio, self.tag, self.exited)
        self.stream.send(wire.EVENT, wire.encode(messages.Started(self._pid)))

    def control(self, message: messages.Control) -> None:
        if isinstance(message, messages.Signal) and message.number == signal.SIGKILL:
            self.stop()
        elif isinstance(message, messages.Signal) and self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, message.number)
        elif isinstance(message, messages.Resize) and self._terminal >= 0:
            self._resize(message.columns, message.rows)
        else:
            super().control(message)

    def stop(self) -> None:
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
        self.kill_processes()

    def exited(self, ending: Exit, summary: Summary | None = None, problem: str = "") -> None:
        if self._inlet:
            self._inlet.close()
        if self._terminal >= 0:
            os.close(self._terminal)
        self.finish(summary or Summary(), ending, problem)

    def _open_pipes(self) -> list[int]:
        if self.request.stdin:
            stdin, writer = os.pipe()
            self._inlet = Inlet(self.state.reactor, writer, self.stream)
        else:
            stdin = os.open(os.devnull, os.O_RDONLY)
        outlets, writers = open_outputs(self.state.reactor)
        self.begin(outlets)
        return [stdin, *writers]

    def _open_terminal(self, columns: int, rows: int) -> list[int]:
        self._terminal, follower = os.openpty()
        self._resize(columns, rows)
        self._inlet = Inlet(self.state.reactor, os.dup(self._terminal), self.stream)
        self._inlet.end_of_file, self._inlet.on_drained = b"\x04", lambda: None
        self.begin([Outlet(self.state.reactor, os.dup(self._terminal), wire.DATA, is_terminal=True)])
        return [follower] * 3

    def _resize(self, columns: int, rows: int) -> None:
        fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def _report_failed_start(self, error: OSError) -> None:
        """Answers as a shell would."""
        command = self.request.command
        name = "sh" if isinstance(command, str) else command[0]
        cause = "the sandbox is at its `processes` limit" if error.errno == errno.EAGAIN else error.strerror
        self.stream.send(wire.STDERR, os.fsencode(f"{name}: {cause}\n"))
        self.exited(Exit(127 if error.errno == errno.ENOENT else 126, 0.0, 0))


class RunningScript(RunningCommand):
    """A Python file, run by a fork of the fork server instead of a new interpreter."""

    def __init__(self, state: State, stream: Stream, script: messages.Script, kernel: KernelSlot) -> None:
        super().__init__(state, stream, messages.Command(["python"], None, script.env, script.timeout, script.stdin))
        self._script = script
        self._kernel = kernel
        self._process: Interpreter | None = None
        self._stdin = -1  # kept for a second start, with the input that is already in it
        self._summary = Summary()
        self._temporary = not script.path
        self._path = resolve(script.path or f"{files.OWN_FOLDER}/script_{self.tag}.py")

    def run(self) -> None:
        try:
            files.ensure_content(self._path, self._script.source.encode("latin-1"))
        except OSError as error:
            cure = "; the sandbox's `disk` is full, so remove some files" if error.errno == errno.ENOSPC else ""
            raise OSError(error.errno, f"Cannot save the script: {error.strerror}{cure}") from error
        super().run()

    def launch(self, stdio: list[int], cwd: str) -> None:
        configuration = self.state.configuration
        is_guarded = configuration.modules is not None or configuration.commands is not None
        chosen = {**configuration.env, **self.request.env}
        # These are read only as an interpreter starts, so a fork cannot honour them.
        if not is_guarded and any(name.startswith(("PYTHON", "LD_")) and name != "PYTHONPATH" for name in chosen):
            self.spawn([sys.executable, self._path, *self._script.args], stdio, cwd)
            return
        if self.request.stdin:
            self._stdin = os.dup(stdio[0])
        self._order(self._kernel.hand_over(stdio) or Interpreter(self.state.reactor, self.state.forks, stdio))

    def stop(self) -> None:
        self.may_start_again = False
        if self._process:
            self._process.signal(signal.SIGKILL)
        super().stop()

    def exited(self, ending: Exit, summary: Summary | None = None, problem: str = "") -> None:
        if self._stdin >= 0:
            os.close(self._stdin)
        if self._temporary:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        super().exited(ending, summary, problem)

    def _order(self, process: Interpreter) -> None:
        self._process = process
        process.on_frame = self._received
        process.on_exit = self._interpreter_exited
        folder = files.workdir if self._temporary else os.path.dirname(self._path)
        process.send(
            ScriptOrder([self._path, *self._script.args], folder, self.tag, self.state.setup(self.request.env))
        )

    def _start_again(self) -> None:
        outlets, given = open_outputs(self.state.reactor)
        try:
            given.insert(0, os.dup(self._stdin) if self._stdin >= 0 else os.open(os.devnull, os.O_RDONLY))
            self.begin_again(outlets)
            self._order(Interpreter(self.state.reactor, self.state.forks, given))
        finally:
            descriptors.close_all(given)

    def _interpreter_exited(self, ending: Exit, problem: str) -> None:
        if self._process and self._process.missed_its_order(ending) and self.may_start_again:
            with contextlib.suppress(OSError):
                self._start_again()
                return
        if ending.status > 0 and not problem and not (self._process and self._process.pid):
            problem = "Python ended before it could run the script"  # so its exit code is not the script's
        self.exited(ending, self._summary, problem)

    def _received(self, kind: int, payload: bytes) -> None:
        if kind == wire.END:
            self._summary = SUMMARIES.decode(payload)
        else:
            self.forward(kind, payload)
