"""One sandbox that the server holds for a key, with the history of its usage and its watches on folders."""

import asyncio
import contextlib
import posixpath
import re
import secrets
import string
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from stockade.desktop.facades import AsyncDesktop, awaited
from stockade.desktop.view import bridge
from stockade.errors import StockadeError
from stockade.gate.approval import Approver
from stockade.policy import Policy, domains
from stockade.protocol.messages import Change
from stockade.sandbox import arguments
from stockade.sandbox.facades import AsyncSandbox
from stockade.sandbox.record import SandboxStatus
from stockade.sandbox.served import FolderWatch, ServedFiles, ServedSandbox
from stockade.server.config import Template
from stockade.server.credentials import Key
from stockade.server.executions import HOME, Contexts, Processes
from stockade.server.problems import Problem

_SAMPLE_EVERY = 10  # seconds
_FRESH_FOR = 1
_SAMPLES_KEPT = 360
_MOST_WATCHERS = 32
ID_PATTERN = re.compile("[a-z0-9]{20}")
# More than these wait their turn, since each holds buffers.
_TRANSFERS_AT_ONCE, _LISTINGS_AT_ONCE = 32, 2


class Sample(NamedTuple):
    at: float  # Unix time
    cpu_share: float  # of the policy's `cpus`, since the last sample
    memory: int
    disk: int


class Samples:
    """An hour of the guest's own figures. It is asked once a second at most, however many clients look."""

    def __init__(self, box: AsyncSandbox) -> None:
        self._box = box
        self.latest: Sample | None = None
        self._kept: deque[Sample] = deque(maxlen=_SAMPLES_KEPT)
        self._began, self._cpu_time = time.time(), 0.0
        self._taking: asyncio.Task[None] | None = None

    def take_if_due(self) -> None:
        if time.time() - (self._kept[-1].at if self._kept else self._began) >= _SAMPLE_EVERY:
            self.refresh()

    def refresh(self) -> asyncio.Task[None] | None:
        """The task that is replacing `latest`, unless that is fresh."""
        if self.latest and time.time() - self.latest.at < _FRESH_FOR:
            return None
        if self._taking is None or self._taking.done():
            self._taking = asyncio.create_task(self._take())
        return self._taking

    async def up_to_now(self) -> list[Sample]:
        if taking := self.refresh():
            await asyncio.shield(taking)
        return [*self._kept, self.latest] if self.latest and self.latest is not self._kept[-1] else list(self._kept)

    async def _take(self) -> None:
        with contextlib.suppress(StockadeError):
            usage, now = await self._box.usage(), time.time()
            available = max(now - (self.latest.at if self.latest else self._began), 0.001) * self._box.policy.cpus
            share = min(1.0, max(0.0, usage.cpu_time - self._cpu_time) / available)  # the guest can claim anything
            self.latest, self._cpu_time = Sample(now, share, usage.memory, usage.disk), usage.cpu_time
            if not self._kept or now - self._kept[-1].at >= _SAMPLE_EVERY:
                self._kept.append(self.latest)


@dataclass
class Watcher:
    id: str
    path: str
    handle: FolderWatch
    unfetched: list[Change]

    async def fetch(self, *, wait: bool) -> list[Change]:
        early, self.unfetched = self.unfetched, []
        if wait:
            return early or await self.handle.wait()
        return early + await self.handle.so_far()


class Watchers:
    def __init__(self, files: ServedFiles) -> None:
        self._files = files
        self._all: dict[str, Watcher | None] = {}  # None while it starts

    async def start(self, path: str, recursive: bool, with_entries: bool) -> Watcher:
        if len(self._all) >= _MOST_WATCHERS:
            raise Problem(429, f"The sandbox has {_MOST_WATCHERS} watchers. Stop one first.", reason="busy")
        watcher_id = secrets.token_hex(8)
        self._all[watcher_id] = None
        try:
            started = await self._files.watch(path, recursive=recursive, with_entries=with_entries)
        except BaseException:
            del self._all[watcher_id]
            raise
        watcher = self._all[watcher_id] = Watcher(watcher_id, path, *started)
        return watcher

    def find(self, watcher_id: str) -> Watcher:
        if watcher := self._all.get(watcher_id):
            return watcher
        raise Problem(404, f"There is no watcher {watcher_id[:100]!r}.")

    async def stop(self, watcher: Watcher) -> None:
        self._all.pop(watcher.id, None)
        await watcher.handle.stop()


class ServedDesktop(AsyncDesktop, ServedSandbox):
    serve_view = awaited(bridge.serve)


class Hosted:
    def __init__(
        self,
        key: Key,
        template: Template,
        policy: Policy,
        env: Mapping[str, str],
        metadata: Mapping[str, str],
        approver: Approver | None,
    ) -> None:
        self.id = "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(20))
        self.key = key
        self.template = template
        self.metadata = arguments.metadata(metadata)  # the client's own
        self.access_token = secrets.token_hex(32)
        self.traffic_token = secrets.token_hex(32)
        self._made_at = datetime.now(UTC)
        self.place = time.monotonic_ns() // 1000  # in a listing. A counter would tell one key how many others make.
        self.request = "", b""  # the Idempotency-Key of the request that made it, and that request's digest
        self._killed = False
        # With an approver, "auto" would stop at all flagged code, which an application moved here does not expect.
        is_unreviewed = policy.review == "auto" and not any(each.writable for each in policy.mounts)
        asks_about_hosts = domains.ASK in policy.allowed_domains
        self.box = (ServedDesktop if template.desktop else ServedSandbox)(
            policy.replace(review="log") if is_unreviewed and asks_about_hosts else policy,
            backend=template.backend,
            image=template.image,
            env=env,
            approver=approver if asks_about_hosts or not is_unreviewed else None,
            metadata={**metadata, "api_key": key.name, "template": template.name},
            sandbox_id=self.id,
        )
        self.processes = Processes()
        self.contexts = Contexts(self.box)
        self.watchers = Watchers(self.box.files)
        self.samples = Samples(self.box)
        self.transfers = asyncio.Semaphore(_TRANSFERS_AT_ONCE)
        self.listings = asyncio.Semaphore(_LISTINGS_AT_ONCE)

    @property
    def running(self) -> bool:
        return not self._killed and self.box.status == SandboxStatus.RUNNING

    @property
    def started_at(self) -> datetime:
        return self.box.info().started_at or self._made_at

    @property
    def ends_at(self) -> datetime:
        return self.box.info().expires_at or self._made_at

    @property
    def ending(self) -> tuple[str, str, str]:
        """The key's id and the token that may ask why it ended, and the answer."""
        return self.key.id, self.access_token, str(self.box.ending or "")

    async def destroy(self, by: str | None, why: str | None) -> None:
        was_running, self._killed = self.running, True
        self.processes.stop_waiting()
        try:
            if was_running and by:
                with contextlib.suppress(StockadeError):  # nothing may keep a sandbox from being killed
                    await self.box.record_kill(by, why)
        finally:
            await self.box.close()


def absolute(path: str) -> str:
    """For the SDKs a relative path starts at the user's home, not at /workspace."""
    path = HOME + path[1:] if path == "~" or path.startswith("~/") else path
    return posixpath.normpath("/" + posixpath.join(HOME, path).lstrip("/"))
