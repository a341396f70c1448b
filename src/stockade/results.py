"""What calls give back. Apart from findings and the limits that the host saw enforced, it is the guest's own claim."""

import base64
import dataclasses
import enum
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from stockade.redrawing import redrawn, redraws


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
    # The entries that `allowed_domains` lacked, where adding them would help.
    missing: list[str] = dataclasses.field(default_factory=list, compare=False, repr=False)

    def __str__(self) -> str:
        return self.message


_SUMMARY_LENGTH = 8000
_FILES_IN_SUMMARY = 20
_DENIALS_IN_SUMMARY = 3
_MOST_REDRAWN = 1_000_000
# Caches, and git's own records. Its config and real hooks are no noise: they decide what runs later.
_NOISE = re.compile(
    r"(^|/)((__pycache__|\.(\w+_)?cache|\.ipynb_checkpoints)(/|$)|\.git/(?!config$|hooks/[^/]*+(?<!\.sample)$))"
)
_INSTALLED = re.compile(r"(.*?/)??(node_modules|\.?venv)/")


class Outcome(enum.StrEnum):
    OK = "ok"
    ERROR = "error"
    TIMEOUT = "timeout"
    MEMORY = "memory"
    CRASHED = "crashed"


@dataclass(frozen=True)
class ExecutionError:
    name: str
    value: str
    traceback: str = ""

    def __str__(self) -> str:
        return _encodable(self.traceback.rstrip() or f"{self.name}: {self.value}")


@dataclass(frozen=True)
class ChangedFile:
    path: str  # relative to /workspace; absolute in a writable mount outside it
    kind: Literal["created", "modified", "deleted"]
    is_dir: bool = False


@dataclass(frozen=True, repr=False)
class Result:
    """One thing that a cell displayed, in each form that it has. A form that it lacks is None."""

    data: Mapping[str, bytes]  # by MIME type
    is_last_expression: bool = False

    @property
    def text(self) -> str | None:
        return self._decoded("text/plain")

    @property
    def html(self) -> str | None:
        return self._decoded("text/html")

    @property
    def markdown(self) -> str | None:
        return self._decoded("text/markdown")

    @property
    def latex(self) -> str | None:
        return self._decoded("text/latex")

    @property
    def svg(self) -> str | None:
        return self._decoded("image/svg+xml")

    @property
    def png(self) -> bytes | None:
        return self.data.get("image/png")

    @property
    def jpeg(self) -> bytes | None:
        return self.data.get("image/jpeg")

    @property
    def pdf(self) -> bytes | None:
        return self.data.get("application/pdf")

    @property
    def json(self) -> Any:
        """A form such as plotly's `application/vnd.plotly.v1+json` stands in for a plain one."""
        mime = min((each for each in self.data if each.endswith(("/json", "+json"))), key=len, default="")
        try:
            return json.loads(self.data[mime], parse_float=_finite, parse_constant=_finite)
        except (KeyError, ValueError, RecursionError):
            return None

    def to_dict(self) -> dict[str, Any]:
        """Fit for JSON: images and PDFs are in base64."""
        forms = {name: getattr(self, name) for name in ("text", "html", "markdown", "latex", "svg", "json")}
        for name in ("png", "jpeg", "pdf"):
            content = getattr(self, name)
            forms[name] = None if content is None else base64.b64encode(content).decode()
        return {**forms, "is_last_expression": self.is_last_expression}

    def __repr__(self) -> str:
        return f"Result({_shortened(self.text or '', 80)!r}, forms={list(self.data)})"

    def _decoded(self, mime: str) -> str | None:
        return self.data[mime].decode(errors="replace") if mime in self.data else None


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How a cell, script or command went."""

    id: str
    outcome: Outcome
    exit_code: int | None  # None for a cell; 128 plus the signal for a process that one killed
    stdout: str
    stderr: str
    results: list[Result]
    error: ExecutionError | None
    state_kept: bool
    truncated: bool
    duration: float
    cpu_time: float
    peak_memory: int
    changed_files: list[ChangedFile]
    changed_files_truncated: bool
    findings: list[Finding] = dataclasses.field(default_factory=list)
    denials: list[Denial] = dataclasses.field(default_factory=list)

    @property
    def text(self) -> str:
        """What a notebook shows as plain text: `stdout`, then the last expression's value."""
        value = self.results[-1].text if self.results and self.results[-1].is_last_expression else None
        if value is None:
            return self.stdout
        return self.stdout + ("\n" if self.stdout and not self.stdout.endswith("\n") else "") + value

    def to_dict(self) -> dict[str, Any]:
        """Fit for JSON."""
        fields = {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}
        return {**fields, "text": self.text}

    def __str__(self) -> str:
        """A short account, fit to hand to a model."""
        text, stderr = dataclasses.replace(self, stdout=as_shown(self.stdout)).text, as_shown(self.stderr)
        parts = [_shortened(text.rstrip("\n"), _SUMMARY_LENGTH // 2)]
        shown = [result for result in self.results if result.png or result.jpeg or not result.is_last_expression]
        notes = ("[image]" if each.png or each.jpeg else each.text or f"[{', '.join(each.data)}]" for each in shown)
        parts.append(_shortened("\n".join(notes), _SUMMARY_LENGTH // 4))
        if stderr.strip():
            parts.append("[stderr]\n" + _shortened(stderr.rstrip(), _SUMMARY_LENGTH // 4))
        if self.error and not (self.error.traceback and self.error.traceback.rstrip() in self.stderr):
            parts.append(f"[{self.outcome}] {_shortened(str(self.error), _SUMMARY_LENGTH // 4)}")
        parts += [f"[refused] {_shortened(each.message, 500)}" for each in self.denials[:_DENIALS_IN_SUMMARY]]
        if not self.state_kept:
            parts.append("[The kernel restarted: variables and imports are gone.]")
        if listed := list(dict.fromkeys(_change(each) for each in self.changed_files if not _NOISE.search(each.path))):
            more = ", and more" if len(listed) > _FILES_IN_SUMMARY or self.changed_files_truncated else ""
            parts.append(f"[files: {_shortened(', '.join(listed[:_FILES_IN_SUMMARY]), 1000)}{more}]")
        return _encodable("\n".join(part for part in parts if part)) or "[no output]"


@dataclass(frozen=True)
class FileInfo:
    name: str
    path: str
    kind: Literal["file", "dir", "link", "other"]
    size: int
    mode: int
    modified: datetime
    target: str | None = None  # of a link

    @property
    def is_dir(self) -> bool:
        return self.kind == "dir"


@dataclass(frozen=True)
class Usage:
    """What a sandbox is using now."""

    memory: int  # bytes, in processes; pages that sandboxes share are split among them
    cpu_time: float  # seconds, of the processes that are running and those that they have waited for
    disk: int  # bytes, in the file system that holds /workspace


@dataclass(frozen=True)
class Transfer:
    """What an upload or download moved."""

    files: int
    size: int
    skipped: tuple[str, ...] = ()  # links that lead out of the folder, unreadable folders, sockets, pipes and devices


@dataclass(frozen=True)
class Restored:
    """How a snapshot came through."""

    exact: bool
    lost: list[str]  # a line for each thing that did not


def as_shown(output: str) -> str:
    """What a terminal would end up showing. Of a flood of redraws, only the two ends are worked through."""
    return redrawn(_shortened(output, _MOST_REDRAWN)) if redraws(output) else output


def _change(file: ChangedFile) -> str:
    folder = _INSTALLED.match(file.path)
    return f"{file.kind} files in {folder[0]}" if folder else f"{file.kind} {file.path}"


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def _finite(number: str) -> float | None:
    return float(number) if math.isfinite(float(number)) else None


def _encodable(text: str) -> str:
    """A file name that is not UTF-8 holds lone surrogates, which no terminal or API takes."""
    return text.encode(errors="backslashreplace").decode()


def _shortened(text: str, longest: int) -> str:
    if len(text) <= longest:
        return text
    return f"{text[: longest // 2]}\n[... {len(text) - longest:,} characters left out ...]\n{text[-longest // 2 :]}"
