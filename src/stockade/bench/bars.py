"""What a figure has to reach."""

import math
from dataclasses import dataclass
from typing import Protocol

from stockade.bench.report import Measurement, Verdict


@dataclass(frozen=True)
class TimesFaster:
    ratio: float
    ahead_of: str | None = None  # a second peer, where it is installed

    def judge(self, measurement: Measurement) -> Verdict:
        is_behind = any(peer.name == self.ahead_of and peer.ratio <= 1 for peer in measurement.peers)
        return Verdict.MET if measurement.peers[0].ratio >= self.ratio and not is_behind else Verdict.MISSED

    def __str__(self) -> str:
        return f">= {self.ratio:g}x"


@dataclass(frozen=True)
class TimesAsLong:
    most: float

    def judge(self, measurement: Measurement) -> Verdict:
        return Verdict.MET if measurement.peers[0].ratio * self.most >= 1 else Verdict.MISSED

    def __str__(self) -> str:
        return f">= 1/{self.most:g}x"


@dataclass(frozen=True)
class Under:
    megabytes: float
    most_slowdown: float = math.inf

    def judge(self, measurement: Measurement) -> Verdict:
        if (measurement.slowdown or 0) > self.most_slowdown:
            return Verdict.MISSED
        if measurement.figure < self.megabytes:
            return Verdict.MET
        return Verdict.UNKNOWN if measurement.is_upper_bound else Verdict.MISSED

    def __str__(self) -> str:
        return f"< {self.megabytes:g} MB"


@dataclass(frozen=True)
class NoBar:
    def judge(self, measurement: Measurement) -> Verdict:
        return Verdict.MEASURED

    def __str__(self) -> str:
        return ""


class Bar(Protocol):
    def judge(self, measurement: Measurement) -> Verdict: ...
