"""What cells, scripts and commands share: the sandbox's state, and output, a deadline, changed files and a reply."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Literal

from stockade.guest import changes, children, files
from stockade.guest.channel import Outlet, Stream
from stockade.guest.children import Children
from stockade.guest.files import WORKSPACE
from stockade.guest.interpreters import Forks, Setup, Summary
from stockade.linux.processes import Exit
from stockade.protocol import messages, wire


class State:
    """What a supervisor's requests share."""

    def __init__(self, forks: Forks, oom_score: int, settings: messages.Settings) -> None:
        self.reactor = forks.reactor
        self.children = Children(self.reactor, oom_score, forks.child_exited)
        self.forks = forks
        self.settings = settings
        self.configuration = messages.Configure({}, 0, None, None, 0)  # until the sandbox has an owner
        self.indexes = [changes.Index([files.placed(WORKSPACE)], settings.unchanging)]
        self._kill_counter = next(filter(os.path.exists, settings.kill_counters), None)
        self._last_tag = 0
        self.env_version = 0  # so that a running kernel is told of a change
        self._env: dict[str, str] = {}

    def configure(self, configuration: messages.Configure) -> None:
        """Mounts that the workspace's index does not reach get their own, so that a huge one cannot crowd it out."""
        self.configuration, unchanging = configuration, self.settings.unchanging
        hidden, mounts = tuple(f"{path}/" for path in unchanging), configuration.watched
        if apart := [path for path in mounts if not f"{path}/".startswith(f"{WORKSPACE}/") or path.startswith(hidden)]:
            self.indexes.append(changes.Index(list(map(files.placed, apart)), unchanging))
        files.set_workdir(configuration.workdir)
        self._env = _placed(configuration.env)
        if configuration.first_on_path and "PATH" not in self._env:
            self._env["PATH"] = ":".join([*map(files.placed, configuration.first_on_path), self.settings.env["PATH"]])

    def add_to_env(self, env: Mapping[str, str]) -> None:
        self._env |= _placed(env)
        self.env_version += 1

    def new_tag(self) -> int:
        self._last_tag += 1
        return self._last_tag

    def memory_kills(self) -> int:
        return self.counted(b"oom_kill")

    def counted(self, name: bytes) -> int:
        if self._kill_counter is None:
            return 0
        with open(self._kill_counter, "rb") as file:
            return sum(int(line.split()[1]) for line in file if line.startswith(name + b" "))

    def env_with(self, env: Mapping[str, str]) -> dict[str, str]:
        return {**self.settings.env, **self._env, **env}

    def setup(self, env: Mapping[str, str], served_from: str | None = None) -> Setup:
        _, max_output, modules, commands, *_ = self.configuration
        return Setup(
            self.env_with(env),
            self.settings.cpus,
            max_output,
            modules,
            commands,
            files.workdir,
            served_from and files.placed(served_from),
            self.configuration.functions,
        )


def _placed(env: Mapping[str, str]) -> dict[str, str]:
    """The host names its own files in some variables."""
    own, here = f"{files.OWN_FOLDER}/", files.placed(f"{files.OWN_FOLDER}/")
    return {name: value.replace(own, here) for name, value in env.items()}


class Running:
    """One execution."""

    def __init__(self, state: State, stream: Stream, timeout: float | None) -> None:
        self.state = state
        self.stream = stream
        self.tag = state.new_tag()
        self.stopped_by: Literal["timeout", "cancel"] | None = None
        self.may_start_again = True  # once, if its interpreter dies before it has read the order
        self._timeout = timeout
        self._kills_before = state.memory_kills()
        self._outlets: Sequence[Outlet] = ()
        self._display_budget = 2 * state.configuration.max_output + wire.MAX_FROM_GUEST

    def begin(self, outlets: Sequence[Outlet]) -> None:
        self._read_from(outlets)
        self.stream.on_credit = self._resume
        self.stream.on_control = self.control
        self._began = time.monotonic()
        if self._timeout is not None:
            self.state.reactor.after(self._timeout, self._time_out)

    def begin_again(self, outlets: Sequence[Outlet]) -> None:
        """In another interpreter, with the same deadline."""
        self.may_start_again = False
        self._kills_before = self.state.memory_kills()
        self._read_from(outlets)

    def watch_files(self) -> None:
        """Call before anything of the agent's starts."""
        self._journals = {index: index.open_journal() for index in self.state.indexes}
        self.stream.on_end = self._forget_journals

    def control(self, message: messages.Control) -> None:
        if isinstance(message, messages.Cancel):
            self._stop_once("cancel")

    def stop(self) -> None:
        raise NotImplementedError

    def kill_processes(self, spare: int = 0) -> None:
        children.kill_tagged(range(self.tag, self.tag + 1), spare)

    def forward(self, kind: int, payload: bytes) -> None:
        """Passes on what an interpreter displays or denies. These frames need no credit, hence the budget."""
        self._display_budget -= wire.cost(payload)
        if kind in (wire.PART, wire.SHOWN, wire.EVENT) and self._display_budget > 0:
            self.stream.send(kind, payload)

    def finish(self, summary: Summary, ending: Exit | None = None, problem: str = "", state_kept: bool = True) -> None:
        """`ending` is None for a cell whose kernel lives on."""
        duration = time.monotonic() - self._began
        self.state.reactor.cancel(self._time_out)
        self._read_from(())
        saw_memory_kill = bool(ending and ending.status and self.state.memory_kills() > self._kills_before)
        reply = messages.Ending(
            duration,
            self.stopped_by,
            *changes.report([index.changes(journal) for index, journal in self._journals.items()]),
            status=ending.status if ending else None,
            cpu_time=(ending or summary).cpu_time,
            peak_memory=(ending or summary).peak_memory,
            error=summary.error,
            out_of_memory=summary.out_of_memory,
            saw_memory_kill=saw_memory_kill,
            truncated=summary.truncated,
            state_kept=state_kept,
            problem=problem,
        )
        self.stream.end(reply)

    def _read_from(self, outlets: Sequence[Outlet]) -> None:
        for outlet in self._outlets:
            outlet.detach()
        self._outlets = outlets
        for outlet in outlets:
            outlet.attach(self.stream)

    def _forget_journals(self) -> None:
        for index, journal in self._journals.items():
            index.forget(journal)

    def _time_out(self) -> None:
        self._stop_once("timeout")

    def _stop_once(self, cause: Literal["timeout", "cancel"]) -> None:
        if self.stopped_by is None:
            self.stopped_by, self.may_start_again = cause, False
            self.stop()

    def _resume(self) -> None:
        for outlet in self._outlets:
            outlet.resume()
