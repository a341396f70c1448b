"""How much work a run does, and the figures that it gives. `--json` prints these classes as they are."""

import enum
from dataclasses import dataclass, field
from typing import Literal

import msgspec

MEGABYTE = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Scale:
    rounds: int
    batch_seconds: float  # a batch repeats its work until this much time has passed
    open_sandboxes: int
    file_mebibytes: int
    with_rivals: bool = False
    project_files: int = 20_000
    folder_files: int = 3000
    tested_modules: int = 6
    state_megabytes: int = 200
    children: int = 100


FULL = Scale(rounds=9, batch_seconds=0.7, open_sandboxes=3000, file_mebibytes=256, with_rivals=True)
# The file stays larger than its bar, so that holding it in memory would still show.
QUICK = Scale(
    rounds=3,
    batch_seconds=0.2,
    open_sandboxes=30,
    file_mebibytes=64,
    project_files=2000,
    tested_modules=1,
    state_megabytes=20,
    children=10,
)


class Verdict(enum.StrEnum):
    MEASURED = "measured"  # it has no bar
    MET = "met"
    MISSED = "missed"
    UNKNOWN = "unknown"  # only an upper bound could be had, and it is over the bar
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(frozen=True, kw_only=True)
class PeerFigure:
    name: str
    figure: float
    ratio: float  # how many times faster we are
    rounds: list[float]
    p99: float | None = None
    cpu: float | None = None


@dataclass(frozen=True, kw_only=True)
class Measurement:
    figure: float
    unit: Literal["ms", "MB", "MB/s"]
    is_upper_bound: bool = False
    rounds: list[float] = field(default_factory=list)
    p99: float | None = None  # of single calls
    cpu: float | None = None  # the whole host's processor time for each call, in ms
    slowdown: float | None = None  # the last starts against the first, as sandboxes pile up
    peers: list[PeerFigure] = field(default_factory=list)  # the bar is set against the first
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class RowResult:
    name: str
    work: str
    bar: str
    verdict: Verdict
    measurement: Measurement | None = None
    template_start_ms: float | None = None  # the first sandbox of a process, which starts the fork server
    limits: dict[str, str] = field(default_factory=dict)
    problem: str = ""


@dataclass(frozen=True, kw_only=True)
class Machine:
    processor: str
    cores: int
    memory: int | None
    system: str
    python: str
    stockade: str
    is_root: bool


@dataclass(frozen=True, kw_only=True)
class BenchReport:
    machine: Machine
    scale: Scale
    rows: list[RowResult]

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()
