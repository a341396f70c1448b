"""What cells, scripts and commands have in common: output, a deadline, changed files and one reply."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stockade import wire
from stockade.guest import tags
from stockade.guest.link import Message, Stream
from stockade.guest.pipes import Outlet

if TYPE_CHECKING:
    from stockade.guest.context import Context


class Execution:
    def __init__(self, context: "Context", stream: Stream, request: Message) -> None:
        self.context = context
        self.stream = stream
        self.request = request
        self.tag = context.new_tag()
        self.stopped_by: str | None = None
        self._kills_before = context.memory_kills()
        self._outlets: Sequence[Outlet] = ()
        self._display_budget: int = 2 * context.max_output + wire.MAX_FROM_GUEST

    def begin(self, outlets: Sequence[Outlet]) -> None:
        self._outlets = outlets
        for outlet in outlets:
            outlet.attach(self.stream)
        self.stream.on_credit = self._resume
        self.stream.on_control = self.control
        self._began = time.monotonic()
        if self.request["timeout"] is not None:
            self.context.reactor.after(self.request["timeout"], self._time_out)

    def watch_files(self) -> None:
        """Call before anything of the agent's starts."""
        journal = self._journal = self.context.workspace.open_journal()
        self.stream.on_end = lambda: self.context.workspace.forget(journal)

    def control(self, message: Message) -> None:
        if message["op"] == "cancel":
            self._stop_once("cancel")

    def stop(self) -> None:
        raise NotImplementedError

    def kill_processes(self, spare: int = 0) -> None:
        tags.kill_tagged(range(self.tag, self.tag + 1), spare)

    def forward(self, kind: int, payload: bytes) -> None:
        """Passes on what an interpreter displays or denies. These frames need no credit, hence the budget."""
        self._display_budget -= wire.cost(payload)
        if kind in (wire.PART, wire.SHOWN, wire.EVENT) and self._display_budget > 0:
            self.stream.send(kind, payload)

    def finish(self, reply: Message) -> None:
        reply["duration"] = time.monotonic() - self._began
        self.context.reactor.cancel(self._time_out)
        for outlet in self._outlets:
            outlet.detach()
        if reply.get("status"):
            reply["saw_memory_kill"] = self.context.memory_kills() > self._kills_before
        reply["stopped_by"] = self.stopped_by
        reply["changes"], reply["changes_cut"] = self.context.workspace.changes(self._journal)
        self.stream.end(reply)

    def _time_out(self) -> None:
        self._stop_once("timeout")

    def _stop_once(self, cause: str) -> None:
        if self.stopped_by is None:
            self.stopped_by = cause
            self.stop()

    def _resume(self) -> None:
        for outlet in self._outlets:
            outlet.resume()


def report_from(payload: bytes) -> Message:
    """An interpreter's account of how its code ended."""
    report = wire.loads(payload)
    if not isinstance(report, dict):
        raise wire.WireError("a report is not an object")
    return report
