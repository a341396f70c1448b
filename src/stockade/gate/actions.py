"""What a caller can ask of a sandbox, in the form in which the gate judges and records it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from stockade.findings import Denial

Language = Literal["cell", "script", "shell"]


@dataclass(frozen=True)
class Effect:
    """What a file call would do to whatever is at `path`."""

    kind: Literal["overwrite", "delete", "replace"]  # overwrite follows a link; replace takes the link's place
    path: str
    moved_to: str | None = None
    unless_holding: str | None = None  # content, as Latin-1, that would leave the file as it is


@dataclass(kw_only=True)
class Action:
    kind: Literal["code", "command", "input", "file", "control", "tool", "desktop"]
    code: str | bytes | Sequence[str]  # what runs, or a line that describes the call
    language: Language | None = None  # None where `code` is only a description
    env: Mapping[str, str] = field(default_factory=dict)
    stdin: memoryview | Literal["unseen"] | None = None
    effects: Sequence[Effect] = ()
    violation: Denial | None = None  # where the caller has found already that the policy forbids it
    kernel: int = 0  # of a cell
    by: str | None = None  # the person who does it, where that is not the agent
    details: dict[str, Any] = field(default_factory=dict)  # recorded as they are
