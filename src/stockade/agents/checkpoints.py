"""The tools with which a model goes back to an earlier state. Its checkpoints are in memory, and never on disk."""

import itertools
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from stockade.agents import replies
from stockade.agents.replies import Reply
from stockade.agents.tool import Arguments
from stockade.errors import BackendUnavailable, InvalidArgument, SnapshotError
from stockade.sandbox.facades import AsyncSandbox
from stockade.sandbox.snapshot import Snapshot

CHECKPOINT, ROLLBACK = "checkpoint", "rollback"
MOST_CHECKPOINTS = 8
_MOST_LOST, _LONGEST_LOST = 20, 200


class Checkpoint(Arguments):
    name: Annotated[str, Meta(max_length=60, description="It replaces one of that name. By default a number.")] = ""


class Rollback(Arguments):
    name: Annotated[str, Meta(max_length=60, description="The checkpoint. The latest if left out.")] = ""


class Checkpoints:
    def __init__(self) -> None:
        self._held: dict[str, Snapshot] = {}  # the latest is last
        self._numbers = map(str, itertools.count(1))

    def __len__(self) -> int:
        return len(self._held)

    async def take(self, box: AsyncSandbox, given: Checkpoint) -> Reply:
        try:
            snapshot = await box.snapshot()
        except (SnapshotError, BackendUnavailable) as error:
            return replies.of_error(error)
        name = given.name or next(each for each in self._numbers if each not in self._held)
        self._held.pop(name, None)
        self._held[name] = snapshot
        lines = [f"Took the checkpoint {name!r}.", *_listed("It does not hold:", snapshot.lost)]
        if len(self._held) > MOST_CHECKPOINTS:
            del self._held[oldest := next(iter(self._held))]
            lines.append(f"The oldest, {oldest!r}, is gone, since only {MOST_CHECKPOINTS} are kept.")
        return Reply("\n".join([*lines, self._names()]))

    async def roll_back(self, box: AsyncSandbox, given: Rollback) -> Reply:
        name = given.name or next(reversed(self._held), "")
        if name not in self._held:
            raise InvalidArgument(f"There is no such checkpoint. {self._names()}")
        try:
            restored = await box.rollback(self._held[name])
        except SnapshotError as error:
            return replies.of_error(error)
        done = f"Variables and files are as at the checkpoint {name!r}. Every background job and process has ended."
        return Reply("\n".join([done, *_listed("Not brought back:", restored.lost)]))

    def _names(self) -> str:
        return f"Checkpoints: {', '.join(map(repr, self._held)) or 'none'}."


def _listed(heading: str, lost: Sequence[str]) -> list[str]:
    more = [f"- and {len(lost) - _MOST_LOST:,} more"] * (len(lost) > _MOST_LOST)
    return [heading, *(f"- {line[:_LONGEST_LOST]}" for line in lost[:_MOST_LOST]), *more] if lost else []
