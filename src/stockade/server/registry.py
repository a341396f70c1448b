"""The sandboxes of all keys, from start to end. Used from the server's event loop only.

    running ── paused     on disk, and frozen in memory too if the disk lacks something, such as a process
       │ ↑
      saved               by a server that stopped; the next call starts it again

A pause, a resume and the removal of its files each take the sandbox's turn, and calls wait for that.
"""

import asyncio
import contextlib
import dataclasses
import logging
import os
import weakref
from collections.abc import Coroutine, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol

import msgspec

from stockade import runtime
from stockade.errors import CloseReason, SandboxClosed, SnapshotError, StockadeError
from stockade.gate.approval import POLICY, Approver
from stockade.policy import Mount, Policy
from stockade.policy.values import format_size
from stockade.sandbox import served
from stockade.sandbox import snapshot as snapshots
from stockade.sandbox.snapshot import Snapshot
from stockade.server.config import Config, Narrowing, Template
from stockade.server.credentials import SERVER, Key, KeyStore
from stockade.server.hosted import TIME_TO_SAVE, Hosted
from stockade.server.problems import Problem, explained, no_such_sandbox
from stockade.server.saving import Saves
from stockade.server.stores.records import SandboxRecord, SavedContexts
from stockade.server.stores.store import Store
from stockade.server.stores.vault import Rules

_PATIENCE = 10  # seconds that a pause waits for a cell
_SHARE_FOR_MEMORY = 0.8  # of the time for saving at a stop. The rest is for the files of those that were too slow
_STOPPING = "the server is restarting"
_logger = logging.getLogger("stockade")


class Observer(Protocol):
    """Called on the server's event loop, so it must not block."""

    def created(self, hosted: Hosted, seconds: float) -> None: ...
    def ended(self, reason: CloseReason) -> None: ...
    def refused(self, problem: Problem) -> None: ...


class Registry:
    def __init__(self, config: Config, keys: KeyStore, store: Store) -> None:
        self.config = config
        self.store = store
        self.approver: Approver | None = None  # for sandboxes that start from now on
        self.observers: list[Observer] = []
        self.draining = self._is_stopping = False
        self._keys = keys
        self._records = store.sandboxes
        self._awake = {each.id: each for each in self._records if each.state != "paused"}
        self._held: dict[str, Hosted] = {}  # from before an instance starts until its processes are gone
        self._kills: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_saves: list[asyncio.Task[None]] = []
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._unmeasured = {each.id for each in store.volumes}
        self.saves = Saves()

    # Looking.

    def find(self, sandbox_id: str) -> SandboxRecord | None:
        """One that has started and not ended."""
        record = self._records.get(sandbox_id)
        if record is None or self._notice_end(record):
            return None
        return record if record.standing.trail_id else None

    def of(self, key: Key) -> list[SandboxRecord]:
        """Oldest first."""
        return [each for each in self._records.of(key.id) if self.find(each.id)]

    def awake(self) -> list[SandboxRecord]:
        """All that are not paused."""
        return [each for each in list(self._awake.values()) if self.find(each.id)]

    def get(self, sandbox_id: str) -> Hosted | None:
        """Its instance, if that runs."""
        hosted = self._held.get(sandbox_id)
        return (
            hosted if hosted and hosted.is_alive and hosted.has_started and hosted.record.state == "running" else None
        )

    def all(self) -> list[Hosted]:
        return [hosted for each in self._held if (hosted := self.get(each))]

    def instances(self) -> list[Hosted]:
        """Also those that are starting, or frozen, which a hostile guest only claims to be."""
        return list(self._held.values())

    def volumes_in_use(self) -> set[str]:
        """Those that a guest could write to at any moment since the last call."""
        unmeasured, self._unmeasured = self._unmeasured, set()
        return unmeasured | {each.volume_id for hosted in self._held.values() for each in hosted.record.volumes}

    def instance_of(self, record: SandboxRecord) -> Hosted | None:
        """Also one that is starting, or frozen."""
        return self._held.get(record.id)

    def ending_of(self, sandbox_id: str, *, key: Key | None = None, token: str = "") -> str:
        """Why a sandbox ended, for whoever has its key or its access token."""
        ending = self.store.endings.get(sandbox_id)
        return ending.words if ending and (ending.key_id == key.id if key else ending.token == token) else ""

    def template_of(self, name: str) -> Template:
        if template := self.config.templates.get(name):
            return template
        raise Problem(
            409, f"Its template {name!r} is gone. It is kept, and can go on once the operator puts that back."
        )

    # Starting.

    async def create(
        self, record: SandboxRecord, key: Key, env: Mapping[str, str], snapshot: Snapshot | None = None
    ) -> Hosted:
        began = asyncio.get_running_loop().time()
        if record.on_timeout != "kill":  # a pause at its timeout is never refused
            self.store.require_room(key.id, self.config)
        hosted = self._admit(record, key, env, snapshot)
        async with self._turn(record):
            self._records.hold(record)
            self._awake[record.id] = record
            try:
                await self._start(hosted)
            except BaseException:
                self._awake.pop(record.id, None)
                self._records.remove(record)
                raise
        for observer in self.observers:
            observer.created(hosted, asyncio.get_running_loop().time() - began)
        return hosted

    def _admit(self, record: SandboxRecord, key: Key, env: Mapping[str, str], snapshot: Snapshot | None) -> Hosted:
        if self.draining:
            raise Problem(503, "The server is shutting down, and starts no more sandboxes.", reason="draining")
        template = self.template_of(record.template)
        policy = self._policy(record, template, record.narrowing, self.store.vault.open_rules(record.rules, record))
        volumes = {each.path: self.store.volumes.get(each.volume_id) for each in record.volumes}
        if volumes and template.volumes is False:
            raise Problem(409, f"It has volumes, which the template {template.name!r} no longer allows.")
        mounts = [Mount(volume.folder, path, writable=True) for path, volume in volumes.items() if volume]
        if mounts:
            self.store.require_room(key.id, self.config, things=0)
        policy = template.with_volumes(policy, mounts)
        hosted = Hosted(record, key, template, policy, self.approver, env, snapshot)
        hosted.untold += [f"the volume at {path!a}, which was deleted" for path, each in volumes.items() if not each]
        if record.state != "saved":
            self._check_quotas(record, key)
        elif not record.has_memory:
            hosted.untold.append("its variables, which the server could not save as it stopped")
        self._held[record.id] = hosted
        return hosted

    def _policy(self, record: SandboxRecord, template: Template, asked: Narrowing, rules: Rules) -> Policy:
        policy = template.narrowed(template.fitted(asked))
        return template.with_rules(policy, self.store.vault.header_rules(rules, record.key_id))

    def _check_quotas(self, new: SandboxRecord, key: Key) -> None:
        counted = {each.id: each for each in (*self.awake(), *(each.record for each in self._held.values()))}
        # One that has run out its time is not counted, though its processes may not be gone yet.
        others = [each for each in counted.values() if each is not new and each.id not in self.store.endings]
        usual, whole = self.config.key_quota, self.config.quota
        most = usual.sandboxes if key.max_sandboxes is None else key.max_sandboxes
        own = (each for each in others if each.key_id == key.id)
        _check(most, key.max_memory or usual.memory, own, new, "This key's", "key_quota")
        _check(whole.sandboxes, whole.memory, others, new, "The server's", "server_quota")

    async def _start(self, hosted: Hosted) -> None:
        record = hosted.record
        try:
            await hosted.start()
            self._note_running(record)
        except BaseException as error:
            await self._let_go(hosted)
            hosted.blame_a_volume(error)
            raise

    def _note_running(self, record: SandboxRecord) -> None:
        """What was saved goes, since it will be out of date. If we are killed, the next server says that it is lost."""
        self._require_alive(record)
        try:
            self._records.put(msgspec.structs.replace(record, state="running", size=0))
        except OSError as error:
            raise Problem(500, f"The server cannot keep its state: {error.strerror}.", reason="unavailable") from None
        record.state, record.size, self._awake[record.id] = "running", 0, record
        self._records.hold(record)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._records.content_of(record))

    # Calls.

    async def wait_for(self, record: SandboxRecord) -> None:
        """Until it is neither starting nor pausing. Raises if it has ended."""
        async with self._turn(record):
            self._require_alive(record)

    async def reach(self, record: SandboxRecord, *, resumes: bool = False) -> Hosted:
        """Its running instance. `resumes` is for the requests that wake one that was made to resume by itself."""
        if not self._is_changing(record) and not self._is_stopping and (hosted := self.get(record.id)):
            return hosted
        async with self._turn(record):
            self._require_alive(record)
            if self._is_stopping:
                raise Problem(503, "The server is restarting. Try again shortly.", reason="draining")
            if record.state == "paused" and not (resumes and record.resumes_itself and record.has_memory):
                raise Problem(409, "It is paused. Sandbox.connect() resumes it.", reason="paused")
            if record.state != "running":
                await self._resume(record, max(record.timeout, self.template_of(record.template).usual_lifetime), True)
            return self._held[record.id]

    async def connect(self, record: SandboxRecord, timeout: float | None, with_memory: bool = True) -> None:
        """Resumes it if need be, and puts its end off as far as its template allows. It never brings it nearer."""
        async with self._turn(record):
            self._require_alive(record)
            if record.state == "paused":
                await self._resume(record, timeout or self.template_of(record.template).usual_lifetime, with_memory)
                return
        hosted = await self.reach(record)
        seconds = min(hosted.template.usual_lifetime if timeout is None else timeout, hosted.longest_timeout)
        if seconds > max(1, (record.ends_at - datetime.now(UTC)).total_seconds()):
            with hosted.call():
                await hosted.run_for(seconds)

    async def set_network(self, record: SandboxRecord, asked: Narrowing, rules: Rules) -> None:
        hosted = await self.reach(record)
        async with self._turn(record):
            if not self.get(record.id):
                raise Problem(409, "It was paused meanwhile. Sandbox.connect() resumes it.", reason="paused")
            template = self.template_of(record.template)
            template.narrowed(asked)  # which refuses, where a stored narrowing would be fitted
            new = self._policy(record, template, asked, rules)
            keys = {"allowed_domains": new.allowed_domains, "secrets": dict(new.secrets) or None}
            try:
                await hosted.box.change_network(lambda policy: policy.replace(**keys))
            finally:
                if hosted.box.policy.allowed_domains == new.allowed_domains:  # a guest can fail only the later steps
                    record.narrowing, record.rules = asked, self.store.vault.seal_rules(rules, record)
                    hosted.note_limits()

    async def set_retention(self, record: SandboxRecord, seconds: int | None) -> None:
        async with self._turn(record):
            self._require_alive(record)
            record.retention = seconds
            await self._records.put_for_good(record)

    def _turn(self, record: SandboxRecord) -> asyncio.Lock:
        return self._turns.setdefault(record.id, asyncio.Lock())

    def _is_changing(self, record: SandboxRecord) -> bool:
        return (turn := self._turns.get(record.id)) is not None and turn.locked()

    def _require_alive(self, record: SandboxRecord) -> None:
        if self._records.get(record.id) is not record or self._notice_end(record):
            raise no_such_sandbox(record.id, 502, self.ending_of(record.id, token=record.access_token))

    # Pausing and resuming.

    async def pause(self, record: SandboxRecord, with_memory: bool = True, by: str | None = None) -> bool:
        """False if it was paused already."""
        if record.state == "saved":
            await self.reach(record)
        async with self._turn(record):
            self._require_alive(record)
            if record.state != "running":
                return False
            if by:
                await served.record_apart(record.id, record.standing.trail_id, "pause the sandbox", by)
            await self._pause(self._held[record.id], with_memory, is_refusable=not by)
            return True

    async def _time_out(self, record: SandboxRecord) -> None:
        async with self._turn(record):
            if self.find(record.id) and record.state != "paused" and record.ends_at <= datetime.now(UTC):
                if hosted := self.get(record.id):
                    await self._pause(hosted, record.on_timeout == "pause", is_refusable=False)
                else:
                    await self._note_paused(record, record.ends_at)

    async def _pause(self, hosted: Hosted, with_memory: bool, is_refusable: bool) -> None:
        record = hosted.record
        if is_refusable:
            self.store.require_room(record.key_id, self.config)
        hosted.processes.refusal = SandboxClosed(CloseReason.SAVED, "it was paused")
        try:
            await self._put_away(hosted, with_memory, is_refusable)
        finally:
            if record.state == "running":
                hosted.processes.refusal = None

    async def _put_away(self, hosted: Hosted, with_memory: bool, is_refusable: bool) -> None:
        record = hosted.record
        await hosted.outlast(TIME_TO_SAVE / 2)
        is_settled = await hosted.settle(_PATIENCE, "The sandbox was paused")
        stays = with_memory and is_settled and bool(hosted.processes.running())
        if not stays:
            hosted.processes.cut_off()
        try:
            has_lost = await self._save(hosted, with_memory, is_refusable)
            stays |= with_memory and is_settled and has_lost
        except (Problem, SnapshotError) as error:
            if not is_settled or (is_refusable and not hosted.template.desktop):
                raise
            if not hosted.template.desktop:
                _logger.error("The sandbox %s is paused in memory only, and is not on disk: %s", record.id, error)
            stays, record.has_memory = True, True
        if stays:
            await hosted.outlast(hosted.longest_timeout)
            await hosted.box.pause()
        await self._note_paused(record, datetime.now(UTC))
        if not stays:
            await self._let_go(hosted, CloseReason.SAVED, "it was paused")

    async def _save(self, hosted: Hosted, with_memory: bool, is_refusable: bool) -> bool:
        """Whether the disk lacks something that its instance has."""
        record = hosted.record
        async with self.saves.turn(record.key_id):
            with await hosted.snapshot(with_memory) as snapshot, contextlib.ExitStack() as room:
                if is_refusable:
                    room.enter_context(self.store.promising(record.key_id, self.config, snapshot.size))
                record.size = await hosted.write(snapshot, self._records.content_of(record))
        record.contexts, record.has_memory = hosted.contexts.saved(with_memory), with_memory
        return bool(snapshot.lost)

    async def _note_paused(self, record: SandboxRecord, when: datetime) -> None:
        self._require_alive(record)
        record.state, record.ends_at = "paused", when
        del self._awake[record.id]
        await self._records.put_for_good(record)

    async def _resume(self, record: SandboxRecord, timeout: float, with_memory: bool) -> None:
        if record.state == "paused" and record.on_timeout != "kill":  # its next pause will not be refused
            self.store.require_room(record.key_id, self.config, -record.size, things=0)
        if frozen := self._held.get(record.id):
            can_go_on = with_memory and frozen.longest_timeout >= min(timeout, frozen.template.usual_lifetime)
            # From the disk it would have the template as it is now.
            if frozen.is_alive and (not record.size or (can_go_on and self._is_within_template(frozen))):
                await frozen.run_for(min(timeout, frozen.longest_timeout))
                frozen.processes.refusal = None
                self._note_running(record)
                return
            await self._let_go(frozen, CloseReason.SAVED, "it starts again from there")
        path, before = self._records.content_of(record), (record.started_at, record.ends_at, record.contexts)
        snapshot = await runtime.in_thread(lambda: snapshots.read(path, with_memory))
        self._require_alive(record)
        if (key := self._keys.get(record.key_id)) is None:
            raise Problem(401, "The key that made this sandbox has been revoked.")
        try:
            if record.state == "paused":
                record.started_at = datetime.now(UTC)
                record.ends_at = record.started_at + timedelta(seconds=timeout)
            if not with_memory:
                record.contexts = SavedContexts(None, record.contexts.last_kernel)
            with snapshot:
                await self._start(self._admit(record, key, {}, snapshot))
        except BaseException:
            record.started_at, record.ends_at, record.contexts = before
            raise

    def _is_within_template(self, hosted: Hosted) -> bool:
        now = self.template_of(hosted.template.name)
        return dataclasses.replace(hosted.template, ports=now.ports, public_ports=now.public_ports) == now

    async def _let_go(self, hosted: Hosted, reason: CloseReason = CloseReason.CLOSED, why: str = "") -> None:
        try:
            await hosted.end(reason, why)
        finally:
            if self._held.get(hosted.id) is hosted:
                del self._held[hosted.id]
            self._unmeasured.update(each.volume_id for each in hosted.record.volumes)

    # Ending.

    async def kill(self, record: SandboxRecord, by: str | None = None, why: str = "") -> None:
        """With `by`, the audit log says who did it. Killing again does nothing."""
        self.begin_kill(record, SandboxClosed(CloseReason.CLOSED, why), by)
        if task := self._kills.get(record.id):
            await asyncio.shield(task)

    def begin_kill(self, record: SandboxRecord, ending: SandboxClosed, by: str | None = None) -> None:
        if self._records.get(record.id) is record and record.id not in self._kills:
            self.store.remember_ending(record, explained(ending))
            self._awake.pop(record.id, None)
            self._kills[record.id] = self._spawn(self._destroy(record, ending, by))

    def begin_stop(self, hosted: Hosted, why: str) -> None:
        """Ends its instance. One that is on disk too can go on from there, and any other is killed."""
        if hosted.record.state == "running" or not hosted.record.size:
            self.begin_kill(hosted.record, SandboxClosed(CloseReason.CLOSED, why), SERVER)
        else:
            hosted.is_ending = True
            self._spawn(self._let_go(hosted, CloseReason.SAVED, _STOPPING if self._is_stopping else why))

    async def _destroy(self, record: SandboxRecord, ending: SandboxClosed, by: str | None) -> None:
        hosted = self._held.get(record.id)
        try:
            if by or not hosted:
                what = f"kill the sandbox: {ending.detail}" if by == SERVER and ending.detail else "kill the sandbox"
                with contextlib.suppress(StockadeError):  # nothing may keep a sandbox from being killed
                    await served.record_apart(
                        record.id, record.standing.trail_id, what, by or POLICY, None if hosted else ending
                    )
            if hosted:
                await self._let_go(hosted, ending.reason, ending.detail)
        finally:
            async with self._turn(record):
                self._records.remove(record)
                del self._kills[record.id]
        for observer in self.observers:
            observer.ended(ending.reason)

    def _notice_end(self, record: SandboxRecord) -> bool:
        """Whether it has ended. If that is news, it begins to clear it away."""
        if record.id in self._kills:
            return True
        hosted, now, ending = self._held.get(record.id), datetime.now(UTC), None
        if hosted and hosted.has_started and not hosted.is_ending and hosted.box.ending:
            if record.state == "paused" and record.size:  # it goes on from the disk
                hosted.is_ending = True
                self._spawn(self._let_go(hosted))
            else:
                ending = hosted.box.ending
        elif not hosted and (record.state == "running" or not record.size):
            ending = SandboxClosed(CloseReason.CRASHED, "the server stopped without saving it, so it was lost")
        elif record.deleted_at and record.deleted_at <= now and not self._is_changing(record):
            ending = SandboxClosed(CloseReason.CLOSED, "it was paused for longer than its retention", record.deleted_at)
        elif not hosted and record.state == "saved" and record.on_timeout == "kill" and record.ends_at <= now:
            ending = SandboxClosed(CloseReason.LIFETIME, closed_at=record.ends_at)
        if ending:
            self.begin_kill(record, ending, None if hosted else SERVER)
        return ending is not None

    def sweep(self, with_paused: bool) -> None:
        """Clears away those that have ended, and pauses those whose time has come."""
        for record in self._records if with_paused else [each.record for each in self._held.values()]:
            self._notice_end(record)
        now = datetime.now(UTC)
        for record in self.awake():
            if record.on_timeout != "kill" and record.ends_at <= now and not self._is_changing(record):
                self._spawn(self._time_out(record))

    async def stop(self, seconds: float) -> None:
        """Saves what it can in that time, and ends every instance."""
        self.draining = self._is_stopping = True
        if seconds and self._held:
            due = asyncio.get_running_loop().time() + seconds * _SHARE_FOR_MEMORY
            self._last_saves = [self._spawn(self._save_for_restart(each, due)) for each in self._held.values()]
            await asyncio.wait(self._last_saves, timeout=seconds)
            self.give_up_saving()
            await asyncio.wait(self._last_saves)
        why = "the server was stopped, and " + ("could not save it in time" if seconds else "saves no sandbox")
        for hosted in self.instances():
            self.begin_stop(hosted, why)
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.store.write_endings()

    def give_up_saving(self) -> None:
        for task in self._last_saves:
            if not task.cancelling():
                task.cancel()

    async def _save_for_restart(self, hosted: Hosted, due: float) -> None:
        record = hosted.record
        async with self._turn(record):
            if not self.get(record.id):
                return
            hosted.processes.refusal = SandboxClosed(CloseReason.SAVED, _STOPPING)
            await hosted.settle(1, "The server is restarting")
            hosted.processes.cut_off()
            try:
                await self._save_what_it_can(hosted, due)
            except (Problem, SnapshotError) as error:
                why = f"the server was stopped, and could not save it ({str(error).rstrip('.')})"
                self.begin_kill(record, SandboxClosed(CloseReason.CLOSED, why), SERVER)
                raise
            self._require_alive(record)
            record.state = "saved"
            await self._records.put_for_good(record)
            await self._let_go(hosted, CloseReason.SAVED, _STOPPING)

    async def _save_what_it_can(self, hosted: Hosted, due: float) -> None:
        try:
            async with asyncio.timeout_at(due):
                await self._save(hosted, with_memory=True, is_refusable=False)
        except (Problem, SnapshotError, TimeoutError) as error:
            _logger.warning("The variables of the sandbox %s are not saved. %s", hosted.id, str(error) or "Time is up.")
            await self._save(hosted, with_memory=False, is_refusable=False)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if error and not isinstance(error, SandboxClosed) and getattr(error, "status", None) != 502:
                _logger.error("%s", error, exc_info=None if isinstance(error, Problem | StockadeError) else error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(forget)
        return task


def _check(most: int, memory: int, held: Iterable[SandboxRecord], new: SandboxRecord, whose: str, reason: str) -> None:
    others = list(held)
    note = " A paused one counts while it has processes." if any(each.state == "paused" for each in others) else ""
    if not most:
        raise Problem(429, f"{whose} quota is 0 sandboxes, so it cannot make any.", reason=reason)
    if len(others) >= most:
        raise Problem(429, f"{whose} quota of {most} sandboxes is used up. Kill one first.{note}", reason=reason)
    if sum(each.limits.memory for each in others) + new.limits.memory > memory:
        message = (
            f"{whose} quota of {format_size(memory)} of memory has no room for {format_size(new.limits.memory)} more."
        )
        raise Problem(429, f"{message} Kill a sandbox first, or ask for less with memoryMB.{note}", reason=reason)
