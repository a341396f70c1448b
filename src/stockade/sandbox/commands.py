"""Shell commands and programs: in the foreground, in the background, or on a terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stockade.findings import Denial
from stockade.gate.actions import Action
from stockade.results import Execution
from stockade.sandbox import arguments, output
from stockade.sandbox.arguments import Callback, Content, PathLike
from stockade.sandbox.background import Background
from stockade.sandbox.run import Order, Run
from stockade.sandbox.session import Session

Command = str | Sequence[PathLike]

_KEPT_WHEN_RELAYED = 64 << 10
_LONGEST_LINE_WHEN_RELAYED = 256 << 10


@dataclass
class RelayedOrder(Order):
    """For a caller that passes all output on, and may know already why it must not run."""

    refusal: Denial | None = None

    def as_action(self) -> Action:
        return replace(super().as_action(), violation=self.refusal)


async def launch_relayed(session: Session, order: RelayedOrder) -> Run:
    """Keeps only as much output as the audit log takes, since one client may have many of these."""
    run = await session.launch(order)
    run.stdout, run.stderr = output.Text(_KEPT_WHEN_RELAYED), output.Text(_KEPT_WHEN_RELAYED)
    return run


class Commands:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def run(
        self,
        cmd: Command,
        *,
        cwd: PathLike | None = None,
        stdin: Content | None = None,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
        binary: bool = False,
    ) -> Execution:
        """Runs a shell string with bash, or a list with no shell. With `binary`, the callbacks get bytes."""
        order = self._session.order(_request(cmd, cwd), timeout, env, on_stdout, on_stderr, binary, stdin)
        return await (await self._session.launch(order)).complete()

    async def start(
        self,
        cmd: Command,
        *,
        cwd: PathLike | None = None,
        terminal: bool | tuple[int, int] = False,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        on_stdout: Callback | None = None,
        on_stderr: Callback | None = None,
        binary: bool = False,
    ) -> Background:
        """Starts a command and returns at once. It has no time limit unless given one, and its stdin stays open.

        `terminal` is True or (columns, rows); all of a terminal's output arrives as stdout.
        """
        order = self._session.order(_request(cmd, cwd), timeout, env, on_stdout, on_stderr, binary)
        order.request["stdin"] = True
        if terminal is not False:
            order.request["terminal"] = (80, 24) if terminal is True else arguments.terminal_size("terminal", terminal)
        if timeout is None:
            order.timeout = None
        process = Background(self._session, await self._session.launch(order), terminal is not False)
        await process.started()
        return process

    async def start_relayed(
        self,
        cmd: Command,
        on_stdout: Callback,
        on_stderr: Callback,
        *,
        cwd: str,
        env: Mapping[str, str],
        timeout: float,
        has_stdin: bool,
        terminal: tuple[int, int] | None,
        refusal: Denial | None,
    ) -> Background:
        """start() for the server, and no part of the public classes. The callbacks get bytes."""
        order = self._session.order(_request(cmd, cwd), timeout, env, on_stdout, on_stderr, binary=True)
        order.request["stdin"] = has_stdin or terminal is not None
        if terminal:
            order.request["terminal"] = arguments.terminal_size("the terminal's size", terminal)
        run = await launch_relayed(self._session, RelayedOrder(**vars(order), refusal=refusal))
        process = Background(self._session, run, terminal is not None, _LONGEST_LINE_WHEN_RELAYED)
        await process.started()
        return process


def _request(cmd: Command, cwd: PathLike | None) -> dict[str, Any]:
    folder = None if cwd is None else arguments.path("cwd", cwd)
    return {"op": "command", "command": arguments.command(cmd), "cwd": folder}
