"""What analysis flags before a run, and what a rule refuses during one."""

import enum
from dataclasses import dataclass


class Severity(enum.StrEnum):
    LOW = "low"  # a note, which never interrupts anyone
    MEDIUM = "medium"
    HIGH = "high"


@dataclass(frozen=True)
class Finding:
    line: int
    rule: str
    severity: Severity
    message: str

    @property
    def is_flagged(self) -> bool:
        return self.severity != Severity.LOW

    def __str__(self) -> str:
        return f"line {self.line}: {self.message} ({self.rule}, {self.severity})"


@dataclass(frozen=True)
class Denial:
    rule: str  # the policy key that refused
    target: str
    message: str

    def __str__(self) -> str:
        return self.message
