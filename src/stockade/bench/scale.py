"""How much work a run does."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Scale:
    rounds: int
    batch_seconds: float  # a batch repeats its work until this much time has passed
    open_sandboxes: int
    file_mebibytes: int
    with_rivals: bool = False


FULL = Scale(rounds=9, batch_seconds=0.7, open_sandboxes=1000, file_mebibytes=256, with_rivals=True)
# The file stays larger than its bar, so that holding it in memory would still show.
QUICK = Scale(rounds=3, batch_seconds=0.2, open_sandboxes=30, file_mebibytes=64)
