"""A sandbox as plain data. A running instance hangs from it, and can be replaced."""

import enum
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from datetime import datetime
from typing import Any

import msgspec

from stockade.backends.base import Use
from stockade.errors import CloseReason, StockadeError
from stockade.gate.approval import Decision
from stockade.gate.network import Spent
from stockade.policy import Policy, model
from stockade.results import Restored

_VERSION = 1


@dataclass(kw_only=True)
class Record:
    """It holds no value of `env`, since those may be secrets."""

    sandbox_id: str
    policy: Policy
    backend: str  # the one that was asked for, until an instance says which runs it
    image: str | None = None
    is_desktop: bool = False
    is_served: bool = False  # so its `env` comes from the agent's side
    use: Use = "cells"
    metadata: dict[str, Any] = field(default_factory=dict)
    trail_id: str | None = None  # its records in the audit log have this as `sandbox`
    started_at: datetime | None = None
    expires_at: datetime | None = None
    grants: dict[str, Decision] = field(default_factory=dict)  # approvals for the whole sandbox, by rule
    spent: Spent = field(default_factory=Spent)

    def to_json(self) -> str:
        """As in the audit log, a value in `metadata` that JSON lacks becomes its text."""
        policy = {**self.policy.to_dict(), "profile": self.policy.profile}
        fields = {"version": _VERSION, **vars(self), "policy": policy}
        return json.dumps(fields, default=lambda value: vars(value) if is_dataclass(value) else str(value))

    @classmethod
    def from_json(cls, text: str) -> "Record":
        try:
            fields = json.loads(text)
            if (version := fields["version"]) != _VERSION:
                raise StockadeError(f"The sandbox's record has format {version!r}, not {_VERSION}. Upgrade Stockade.")
            return msgspec.convert({**fields, "policy": model.restored(**fields["policy"])}, cls)
        except (LookupError, TypeError, ValueError) as error:
            raise StockadeError(f"The sandbox's record cannot be used: {error}") from error


class SandboxStatus(enum.StrEnum):
    CREATED = "created"
    RUNNING = "running"
    PAUSED = "paused"
    CLOSED = "closed"


class EnvironmentType(enum.StrEnum):
    LOCAL = "local"
    KUBERNETES = "kubernetes"
    SUPERCOMPUTER = "supercomputer"
    HOSTED = "hosted"


_ENVIRONMENTS = {
    "kubernetes": EnvironmentType.KUBERNETES,
    "slurm": EnvironmentType.SUPERCOMPUTER,
    "pbs": EnvironmentType.SUPERCOMPUTER,
    "e2b": EnvironmentType.HOSTED,
}


def environment_of(backend: str) -> EnvironmentType:
    return _ENVIRONMENTS.get(backend, EnvironmentType.LOCAL)


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    sandbox_id: str
    status: SandboxStatus
    backend: str
    policy: Policy
    metadata: dict[str, Any]
    limits: Mapping[str, str]  # what holds each limit, such as "cgroup v2" or "watchdog"
    started_at: datetime | None
    expires_at: datetime | None
    close_reason: CloseReason | None
    restored: Restored | None = None  # how its last restore from a snapshot or a pause went
    workspace: str = "/workspace"  # where the guest's programs find it
    weaknesses: tuple[str, ...] = ()  # how its walls are weaker than the native backend's

    @property
    def env_type(self) -> EnvironmentType:
        return environment_of(self.backend)
