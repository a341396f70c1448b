"""A shell that submits a job and outlives us just long enough to end it, however we die."""

import asyncio
import contextlib
import socket
import subprocess
from collections.abc import Mapping, Sequence

from stockade import runtime
from stockade.backends.shared.streams import keep_from_forks

_MOST_OUTPUT = 1 << 20
_TIMEOUT = 10


class Keeper:
    def __init__(self, script: str, arguments: Sequence[str], env: Mapping[str, str], cwd: str = "/") -> None:
        """The script reads a line: "ended" if the job has ended by itself, and else it must end the job."""
        self.output = ""
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._lifeline, stdin = socket.socketpair()
            keep_from_forks(ours.enter_context(self._lifeline))
            theirs.enter_context(stdin)
            self._heard, stdout = socket.socketpair()
            ours.enter_context(self._heard).setblocking(False)
            theirs.enter_context(stdout)
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", script, "stockade-keeper", *arguments],
                stdin=stdin.fileno(),
                stdout=stdout.fileno(),
                stderr=subprocess.STDOUT,
                env=env,
                cwd=cwd,
                start_new_session=True,  # Ctrl-C in the caller's terminal is for a cell, not for the job
            )
            ours.pop_all()
        self.silent = runtime.current().spawn(self._collect())  # done once the submitting program has exited

    async def release(self, has_ended: bool) -> None:
        with contextlib.suppress(OSError), self._lifeline:
            self._lifeline.send(b"ended\n" if has_ended else b"\n")
        # It carries on without us if the scheduler is slow to answer.
        await asyncio.wait([runtime.in_thread(self._process.wait)], timeout=_TIMEOUT)

    async def _collect(self) -> None:
        with self._heard, contextlib.suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(self._heard, 65536):
                self.output = (self.output + data.decode(errors="replace"))[-_MOST_OUTPUT:]


async def ask(command: Sequence[str], env: Mapping[str, str]) -> str | None:
    """What a program prints, or None if it fails."""

    def run() -> str | None:
        try:
            done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT)
        except (OSError, subprocess.TimeoutExpired):
            return None
        return None if done.returncode else done.stdout.decode(errors="replace")

    return await runtime.in_thread(run)
