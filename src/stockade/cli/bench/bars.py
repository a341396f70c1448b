"""What a figure has to reach."""

from dataclasses import dataclass

from stockade.cli.bench.report import Measurement, Verdict


@dataclass(frozen=True)
class TimesFaster:
    ratio: float

    def judge(self, measurement: Measurement) -> Verdict:
        return Verdict.MET if measurement.peers[0].ratio >= self.ratio else Verdict.MISSED

    def __str__(self) -> str:
        return f">= {self.ratio:g}x"


@dataclass(frozen=True)
class Under:
    megabytes: float

    def judge(self, measurement: Measurement) -> Verdict:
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


Bar = TimesFaster | Under | NoBar
