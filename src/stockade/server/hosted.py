"""One run of a served sandbox, with the history of its usage and its watches on folders."""

import asyncio
import contextlib
import logging
import os
import posixpath
import re
import secrets
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from stockade import runtime
from stockade.desktop.facades import AsyncDesktop, awaited
from stockade.desktop.view import bridge
from stockade.errors import CloseReason, PolicyError, SandboxClosed, SnapshotError, StockadeError
from stockade.gate.approval import Approver
from stockade.policy import Policy, domains
from stockade.protocol.messages import Change
from stockade.sandbox import snapshot as snapshots
from stockade.sandbox.record import SandboxStatus
from stockade.sandbox.served import FolderWatch, ServedFiles, ServedSandbox
from stockade.sandbox.snapshot import Snapshot
from stockade.server.config import Template
from stockade.server.credentials import Key
from stockade.server.executions import HOME, Contexts, Processes
from stockade.server.problems import Problem
from stockade.server.stores.records import Limits, SandboxRecord

_SAMPLE_EVERY = 10  # seconds
_FRESH_FOR = 1
_SAMPLES_KEPT = 360
_MOST_WATCHERS = 32
TIME_TO_SAVE, _TIME_TO_INTERRUPT = 120, 5
_MARGIN = 1  # seconds, for the time that a call takes
ID_PATTERN = re.compile("[a-z0-9]{20}")
# More than these wait their turn, since each holds buffers.
_TRANSFERS_AT_ONCE, _LISTINGS_AT_ONCE = 32, 2
_logger = logging.getLogger("stockade")


class Sample(NamedTuple):
    at: float  # Unix time
    cpu_share: float  # of the policy's `cpus`, since the last sample
    memory: int
    disk: int


class Samples:
    """An hour of the guest's own figures. It is asked once a second at most, however many clients look."""

    def __init__(self, box: ServedSandbox) -> None:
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
            usage, now = await self._box.glance_at_usage(), time.time()
            if usage is None:
                return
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
    hand_back_as = awaited(bridge.hand_back_as)
    wait_for_hand_back = awaited(bridge.wait_for_hand_back)

    @property
    def is_abandoned(self) -> bool:
        return self._screen.control.is_abandoned


class Hosted:
    """`policy` is the template's, as the record narrows it."""

    def __init__(
        self,
        record: SandboxRecord,
        key: Key,
        template: Template,
        policy: Policy,
        approver: Approver | None,
        env: Mapping[str, str],
        snapshot: Snapshot | None,
    ) -> None:
        self.record, self.id, self.metadata = record, record.id, record.metadata
        self.key = key
        self.template = template
        self.has_started = self.is_ending = False
        self.untold: list[str] = []  # what a restore did not carry, until a cell has said so
        self._calls: set[asyncio.Future[None]] = set()
        self._writes: set[asyncio.Timeout] = set()
        self._first_span, lifetime = self._spans(max(_MARGIN, _until(record.ends_at)), policy)
        # With an approver, "auto" would stop at all flagged code, which an application moved here does not expect.
        is_unreviewed = policy.review == "auto" and not any(each.writable for each in template.policy.mounts)
        asks_about_hosts = domains.ASK in policy.allowed_domains
        review = {"review": "log"} if is_unreviewed and (asks_about_hosts or record.volumes) else {}
        self.box = (ServedDesktop if template.desktop else ServedSandbox)(
            policy.replace(lifetime=lifetime, **review),
            backend=template.backend,
            image=template.image,
            env=env,
            approver=approver if asks_about_hosts or not is_unreviewed else None,
            # `key` would take the place of a client's own label.
            metadata={**record.metadata, "api_key": key.name, "template": template.name},
            sandbox_id=record.id,
            snapshot=snapshot,
        )
        self.box.carry_on(record.standing, record.started_at)
        self.note_limits()
        self.processes = Processes()
        self.contexts = Contexts(self.box, record.contexts)
        self.watchers = Watchers(self.box.files)
        self.samples = Samples(self.box)
        self.transfers = asyncio.Semaphore(_TRANSFERS_AT_ONCE)
        self.listings = asyncio.Semaphore(_LISTINGS_AT_ONCE)

    @property
    def is_alive(self) -> bool:
        return not self.is_ending and self.box.status != SandboxStatus.CLOSED

    @property
    def ends_at(self) -> datetime:
        return self.record.ends_at

    @property
    def longest_timeout(self) -> float:
        return _time_left(self.record, self.box.policy) - _MARGIN

    @property
    def longest_span(self) -> float:
        return self._spans(self.longest_timeout, self.box.policy)[0]

    @property
    def controller(self) -> str | None:
        return self.box.controller if isinstance(self.box, ServedDesktop) else None

    @property
    def is_attended(self) -> bool:
        """A person has control, and their page is open."""
        return isinstance(self.box, ServedDesktop) and bool(self.controller) and not self.box.is_abandoned

    async def start(self) -> None:
        await self.box.start()
        info = self.box.info()
        self.has_started, self.record.standing = True, self.box.standing
        self.untold += info.restored.lost if info.restored else []
        if self.record.state != "saved":  # which keeps its expiry to the second
            self.record.ends_at = datetime.now(UTC) + timedelta(seconds=self._first_span)

    def note_limits(self) -> None:
        policy = self.box.policy
        self.record.limits = Limits(policy.cpus, policy.memory, policy.disk, list(policy.allowed_domains))

    async def run_for(self, seconds: float) -> None:
        """Past `max_lifetime`, the gate refuses."""
        span, lifetime = (
            self._spans(seconds, self.box.policy) if seconds <= self.longest_timeout else (seconds, seconds)
        )
        await self.box.set_lifetime(lifetime)
        self.record.ends_at = datetime.now(UTC) + timedelta(seconds=span)

    async def outlast(self, seconds: float) -> None:
        """For a pause, as far as `max_lifetime` allows."""
        seconds, ends_at = min(seconds, self.longest_timeout), self.box.info().expires_at
        if ends_at and seconds > max(_MARGIN, _until(ends_at)):
            await self.box.set_lifetime(seconds)

    def _spans(self, seconds: float, policy: Policy) -> tuple[float, float]:
        """How long it runs, and how long its instance may live. One that pauses itself needs time for that."""
        left = max(_MARGIN, _time_left(self.record, policy))
        if self.record.on_timeout == "kill":
            return min(seconds, left), min(seconds, left)
        lifetime = min(seconds + TIME_TO_SAVE, max(_MARGIN, left - _MARGIN))
        return min(seconds, max(lifetime - TIME_TO_SAVE, lifetime / 2)), lifetime

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """A request that a pause waits for."""
        self._calls.add(ended := asyncio.get_running_loop().create_future())
        try:
            yield
        finally:
            self._calls.remove(ended)
            ended.set_result(None)

    async def settle(self, patience: float, cause: str) -> bool:
        """Waits for the requests under way, and then interrupts their cells. Whether all have ended."""
        if self._calls:
            await asyncio.wait(self._calls, timeout=patience)
        for context in self.contexts.all:
            context.cancel_cells(cause)
        if self._calls:
            await asyncio.wait(self._calls, timeout=_TIME_TO_INTERRUPT)
        return not self._calls

    async def snapshot(self, with_memory: bool = True) -> Snapshot:
        if self.template.desktop:
            raise Problem(400, "A desktop has no snapshots or forks, since its programs would be lost. It can pause.")
        try:
            async with asyncio.timeout(TIME_TO_SAVE):
                return await (self.box.snapshot() if with_memory else self.box.snapshot_files())
        except TimeoutError:
            raise Problem(
                409, f"Its state could not be taken in {TIME_TO_SAVE} s. A cell may still be running."
            ) from None

    async def write(self, snapshot: Snapshot, path: str) -> int:
        """Gives the file's size. end() calls off the serialising, so that a kill does not wait for the guest."""
        deadline = asyncio.timeout(0 if self.is_ending else TIME_TO_SAVE)
        try:
            async with deadline:
                self._writes.add(deadline)
                await runtime.run_awaiting(snapshots.add_portable_form(snapshot))
        except TimeoutError:
            if self.is_ending:
                raise (self.box.ending or SandboxClosed(CloseReason.CLOSED)).again() from None
            raise SnapshotError(f"Its variables could not be serialised in {TIME_TO_SAVE} s.") from None
        except SnapshotError as error:
            self.blame_a_volume(error.__cause__)
            raise
        finally:
            self._writes.discard(deadline)
        await runtime.in_thread(lambda: snapshots.write(snapshot, path))
        return os.path.getsize(path)

    def blame_a_volume(self, error: BaseException | None) -> None:
        """Raises in place of a mount's refusal, which names the host's folders."""
        if isinstance(error, PolicyError) and self.record.volumes:
            _logger.warning("A volume of the sandbox %s cannot be mounted: %s", self.id, error)
            cure = "It may hold a socket or a pipe, which volume.remove() removes, or its path is not free."
            raise Problem(400, f"A volume cannot be mounted. {cure}") from None

    async def end(self, reason: CloseReason = CloseReason.CLOSED, why: str = "") -> None:
        self.is_ending = True
        self.processes.stop_waiting()
        for deadline in (each for each in self._writes if not each.expired()):
            deadline.reschedule(0)
        await self.box.end(False, reason, why)


def _until(moment: datetime) -> float:
    return (moment - datetime.now(UTC)).total_seconds()


def _time_left(record: SandboxRecord, policy: Policy) -> float:
    return policy.max_lifetime + _until(record.started_at)


def absolute(path: str) -> str:
    """For the SDKs a relative path starts at the user's home, not at /workspace."""
    path = HOME + path[1:] if path == "~" or path.startswith("~/") else path
    return posixpath.normpath("/" + posixpath.join(HOME, path).lstrip("/"))
