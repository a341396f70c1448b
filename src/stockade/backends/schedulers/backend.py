"""What the Slurm and PBS backends share: their options, and a job for each sandbox or one for a whole batch."""

import dataclasses
import math
import os
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, Protocol

from stockade.backends.base import Backend, Instance, Spec
from stockade.backends.shared import packages
from stockade.backends.shared.arguments import is_text, require, unwrapped
from stockade.backends.shared.node_agent.caller import SILENCE
from stockade.backends.shared.node_agent.fleet import Allocation, Fleet

# Narrow, because some sites' `qsub` is a script that hands its arguments to a shell.
_NAME = re.compile(r"[\w@][\w@.,+:/-]{0,199}", re.ASCII)
_ADDRESS = re.compile(r"[\w:][\w:.-]{0,252}", re.ASCII)
_CLOCK = re.compile(r"(?:(\d{1,3})-)?(\d{1,5}):([0-5]\d):([0-5]\d)", re.ASCII)
_YEAR = 365 * 86400


class Submittable(Protocol):
    async def open(self) -> Allocation: ...


@dataclass(frozen=True)
class SchedulerBackend(Backend):
    takes_image: ClassVar[bool] = False
    spares: int = 0  # each would hold a job, and be charged for it
    _: KW_ONLY
    partition: str | None = None
    account: str | None = None
    time: float | str | None = None  # seconds, or "[DAYS-]HH:MM:SS"
    queue_timeout: float = 600
    arguments: Sequence[str] = ()  # more for srun or qsub
    python: str | None = None  # on the node; by default at the same path as the caller's
    address: str | None = None  # of this machine, as the nodes reach it
    ports: Sequence[int] | None = None
    silence: float = SILENCE
    _fleet: Fleet | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in self._defaults():
            if getattr(self, key) is None:
                object.__setattr__(self, key, os.environ.get(f"STOCKADE_{self.name}_{key}".upper()) or None)
        object.__setattr__(self, "python", unwrapped(self.python))
        for key in ("arguments", "ports"):
            if isinstance(getattr(self, key), list):
                object.__setattr__(self, key, tuple(getattr(self, key)))
        for key in ("partition", "account"):
            self._require(key, _is_none_or(_NAME, getattr(self, key)), "a name of letters, digits and _@.,+:/-")
        for key in ("queue_timeout", "silence"):
            self._require(key, _is_duration(getattr(self, key)), "a number of seconds above 0, up to a year")
        self._require("time", self.time is None or self.seconds, 'seconds above 0 or "[DAYS-]HH:MM:SS", up to a year')
        self._require("address", _is_none_or(_ADDRESS, self.address), "a host name or an IP address")
        self._require("python", self.python is None or (is_text(self.python) and self.python[0] == "/"), "a full path")
        words = self.arguments
        are_options = isinstance(words, tuple) and all(map(is_text, words)) and (not words or words[0][0] == "-")
        self._require("arguments", are_options, "a list of options, each word a string")
        ports = self.ports
        are_ports = isinstance(ports, range | tuple) and ports and all(map(_is_port, ports))
        self._require("ports", ports is None or are_ports, "a list or a range of ports, such as range(60000, 60100)")

    @property
    def seconds(self) -> int | None:
        """The time limit."""
        time = self.time
        if isinstance(time, str) and (clock := _CLOCK.fullmatch(time)):
            time = sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
        return math.ceil(time) if isinstance(time, int | float) and _is_duration(time) else None

    @abstractmethod
    def job(self, spec: Spec, count: int) -> Submittable: ...

    async def start(self, spec: Spec) -> Instance:
        if self._fleet:
            return await self._fleet.start(spec)
        (agent,), release = await self._take(spec, 1)
        try:
            instance = await agent.start(spec)
        except BaseException:
            await release()
            raise
        instance.after_destroy = release
        return instance

    def for_many(self, concurrency: int) -> Backend:
        if self._fleet:
            return self
        shared = dataclasses.replace(self)
        object.__setattr__(shared, "_fleet", Fleet(lambda spec: self._take(spec, concurrency)))
        return shared

    async def shut_down(self) -> None:
        if self._fleet:
            await self._fleet.close()

    async def _take(self, spec: Spec, count: int) -> Allocation:
        if spec.packages is not None:  # first, so that no job is charged for the wait
            await packages.ensure(spec.packages)
        return await self.job(spec, count).open()

    def _defaults(self) -> tuple[str, ...]:
        """The options that a variable may give, for those who choose the backend by its name."""
        return "partition", "account", "time"

    def _require(self, key: str, is_met: object, expected: str) -> None:
        require(is_met, key, expected, getattr(self, key))


def _is_none_or(pattern: re.Pattern[str], value: object) -> bool:
    return value is None or (isinstance(value, str) and bool(pattern.fullmatch(value)))


def _is_port(value: object) -> bool:
    return type(value) is int and 0 < value < 65536


def _is_duration(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= _YEAR
