"""A served sandbox and a snapshot, as data. Neither holds a policy: that comes from the template at each start."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from secrets import token_hex
from typing import Literal, NamedTuple

import msgspec

from stockade.sandbox.served import Standing
from stockade.server.config import Narrowing
from stockade.server.shelves import Owned


class SavedContext(NamedTuple):
    id: str
    language: str
    cwd: str
    kernel: int
    cells: int
    is_default: bool


@dataclass
class SavedContexts:
    all: list[SavedContext] | None = None  # None for those that a new sandbox has
    last_kernel: int = 0


class VolumeMount(NamedTuple):
    volume_id: str
    name: str
    path: str


@dataclass
class Limits:
    """As it last ran."""

    cpus: float = 0
    memory: int = 0
    disk: int = 0
    allowed_domains: list[str] = field(default_factory=list)


class SandboxRecord(Owned, kw_only=True):
    template: str
    narrowing: Narrowing
    timeout: float  # of its first run, and of each that a request wakes
    started_at: datetime  # of this run
    ends_at: datetime  # for a paused one, when it did
    # A saved one counts as running, but has had no call since a server put it on disk as it stopped.
    state: Literal["running", "saved", "paused"] = "running"
    access_token: str = msgspec.field(default_factory=lambda: token_hex(32))
    traffic_token: str = msgspec.field(default_factory=lambda: token_hex(32))
    metadata: dict[str, str] = {}  # noqa: RUF012  # the client's own
    request: tuple[str, bytes] = ("", b"")  # the Idempotency-Key of the request that made it, and its digest
    parent: str | None = None  # the sandbox that it is a fork of, or whose snapshot it came from
    rules: bytes = b""  # for headers, sealed
    volumes: list[VolumeMount] = []  # noqa: RUF012
    is_public: bool = True  # whether its ports take requests that lack the traffic token
    host_mask: str | None = None
    on_timeout: Literal["kill", "pause", "keep files"] = "kill"
    resumes_itself: bool = False
    retention: int | None = None
    limits: Limits = msgspec.field(default_factory=Limits)
    standing: Standing = msgspec.field(default_factory=Standing)
    contexts: SavedContexts = msgspec.field(default_factory=SavedContexts)
    has_memory: bool = True  # in what was saved

    @property
    def deleted_at(self) -> datetime | None:
        return self.ends_at + timedelta(seconds=self.retention) if self.state == "paused" and self.retention else None


class SnapshotRecord(Owned, kw_only=True):
    name: str | None
    sandbox_id: str
    template: str
    narrowing: Narrowing
    contexts: SavedContexts
    taken_at: datetime

    @property
    def reference(self) -> str:
        """As the SDKs know it."""
        return with_tag(self.name or self.id)


def with_tag(name: str) -> str:
    return name if ":" in name else f"{name}:default"
