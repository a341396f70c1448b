"""What an inspection gives back, and how the readers add to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from stockade.analysis.rules import Risk
from stockade.results import Finding, Severity

Language = Literal["cell", "script", "shell"]
StdinLanguage = Literal["shell", "script"]

# Stands for a part of a text that is only known at run time. The shell reader takes it for an expansion.
UNKNOWN = "${...}"

# Work is counted in characters read. This much takes a few milliseconds.
BRIEF_WORK = 2000

_MOST_FINDINGS = 200
_LONGEST_QUOTE = 60
_RANK = {Severity.HIGH: 0, Severity.MEDIUM: 1, Severity.LOW: 2}


@dataclass(frozen=True)
class Report:
    findings: list[Finding] = field(default_factory=list)
    imports: list[tuple[int, str]] = field(default_factory=list)
    commands: list[tuple[int, str | list[str]]] = field(default_factory=list)
    stdin_language: StdinLanguage | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)  # for the next cell; the values are opaque


class TooMuchWork(Exception):
    pass


class Draft:
    """A report in the making."""

    def __init__(self, aliases: Mapping[str, str], allowance: int, project: str | None = None) -> None:
        self.project = project
        self._allowance = allowance
        self.findings: list[Finding] = []
        self.imports: list[tuple[int, str]] = []
        self.commands: list[tuple[int, str | list[str]]] = []
        self.stdin_language: StdinLanguage | None = None
        self.aliases = aliases
        self.queue: list[Source] = []

    def spend(self, work: int) -> None:
        self._allowance -= work
        if self._allowance < 0:
            raise TooMuchWork

    def finish(self) -> Report:
        findings = self.findings
        if findings:
            findings = sorted(dict.fromkeys(findings), key=lambda finding: _RANK[finding.severity])[:_MOST_FINDINGS]
            findings.sort(key=lambda finding: finding.line)
        imports = sorted(set(self.imports))
        self.commands.sort(key=lambda command: command[0])
        return Report(findings, imports, self.commands, self.stdin_language, self.aliases)


@dataclass(slots=True)
class Source:
    """A piece of code, and where it sits in the text that was given. Its methods take lines counted within it."""

    draft: Draft
    code: str | list[str]
    language: Language
    first_line: int
    last_line: int
    is_spawned: bool = False  # by Python code, so neither the caller's command nor fed by the caller's stdin
    is_certain: bool = True  # False when it may have been changed before it runs

    def outer_line(self, line: int) -> int:
        return min(self.first_line + max(line, 1) - 1, self.last_line)

    def flag(self, line: int, risk: Risk, subject: str) -> None:
        message = f"`{quoted(subject)}` {risk.effect}"
        self.draft.findings.append(Finding(self.outer_line(line), risk.rule, risk.severity, message))

    def flag_unreadable(self, line: int, why: str) -> None:
        message = f"the code cannot be read: {why}"
        self.draft.findings.append(Finding(self.outer_line(line), "unreadable", Severity.MEDIUM, message))

    def add_import(self, line: int, name: str) -> None:
        self.draft.imports.append((self.outer_line(line), name))

    def embed(self, code: str | list[str], language: Language, line: int, last_line: int | None = None) -> "Source":
        """Queues code that is written inside this code."""
        self.draft.spend(size_of(code))
        last = self.last_line if last_line is None else self.outer_line(last_line)
        is_spawned = self.is_spawned or self.language != "shell"
        inner = Source(self.draft, code, language, self.outer_line(line), last, is_spawned)
        self.draft.queue.append(inner)
        return inner


def size_of(code: str | bytes | Sequence[str]) -> int:
    return len(code) if isinstance(code, str | bytes) else len(code) + sum(map(len, code))


def quoted(text: str, limit: int = _LONGEST_QUOTE) -> str:
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."
