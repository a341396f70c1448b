"""All that one server keeps, and how much of it each key may have."""

import asyncio
import contextlib
import os
import time
from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec

from stockade.policy.values import format_size
from stockade.server import shelves
from stockade.server.config import Config, Quota
from stockade.server.problems import Problem
from stockade.server.shelves import Owned, Shelf
from stockade.server.stores import volumes
from stockade.server.stores.records import SandboxRecord, SnapshotRecord, with_tag
from stockade.server.stores.vault import Vault
from stockade.server.stores.volumes import VolumeRecord

_ENDINGS_REMEMBERED = 2000
# A key may be missing only by mistake, as when STOCKADE_API_KEY is not set for one start.
_KEPT_WITHOUT_A_KEY = 7 * 86400


class Ending(NamedTuple):
    key_id: str
    token: str
    words: str


class _Endings(msgspec.Struct):
    version: int
    all: dict[str, Ending]


class _Absence(Owned):
    """Of its key, since `place`."""


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.sandboxes = Shelf(os.path.join(folder, "sandboxes"), SandboxRecord)
        self.snapshots = Shelf(os.path.join(folder, "snapshots"), SnapshotRecord)
        self.volumes = Shelf(os.path.join(folder, "volumes"), VolumeRecord)
        self.vault = Vault(folder)
        self._absences = Shelf(os.path.join(folder, "missing-keys"), _Absence)
        self._shelves: list[Shelf[Any]] = [self.sandboxes, self.snapshots, self.volumes, self.vault.shelf]
        self._promised: list[Owned] = []
        self._endings_file = os.path.join(folder, "endings.json")
        self.endings: OrderedDict[str, Ending] = OrderedDict()
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), open(self._endings_file, "rb") as file:
            self.endings.update(msgspec.json.decode(file.read(), type=_Endings).all)

    def remember_ending(self, record: SandboxRecord, words: str) -> None:
        self.endings[record.id] = Ending(record.key_id, record.access_token, words)
        if len(self.endings) > _ENDINGS_REMEMBERED:
            self.endings.popitem(last=False)

    def write_endings(self) -> None:
        shelves.replace_file(self._endings_file, msgspec.json.encode(_Endings(shelves.VERSION, self.endings)))

    def snapshot_named(self, key_id: str, name: str) -> SnapshotRecord | None:
        wanted = with_tag(name)
        return next((each for each in self.snapshots.of(key_id) if wanted in (each.reference, with_tag(each.id))), None)

    def room_for(self, key_id: str, config: Config) -> int:
        """Bytes. Below 0 where the key or the server is over its quota."""
        return min(quota.disk - sum(each.size for each in kept) for quota, kept, _, _ in self._uses(key_id, config))

    def require_room(self, key_id: str, config: Config, size: int = 0, things: int = 1) -> None:
        for quota, kept, whose, reason in self._uses(key_id, config):
            cure = "Delete some paused sandboxes, snapshots, volumes or secrets first."
            if things and len(kept) + things > quota.stored:
                raise Problem(429, f"{whose} quota of {quota.stored:,} stored things is used up. {cure}", reason=reason)
            if sum(each.size for each in kept) + size > quota.disk:
                raise Problem(
                    429, f"{whose} quota of {format_size(quota.disk)} of disk is used up. {cure}", reason=reason
                )

    @contextlib.contextmanager
    def promising(self, key_id: str, config: Config, size: int) -> Iterator[None]:
        """Keeps room for one thing while it is written, so that many at once cannot pass the quota."""
        self.require_room(key_id, config, size)
        self._promised.append(promise := Owned(key_id=key_id, size=size))
        try:
            yield
        finally:
            self._promised.remove(promise)

    def _uses(self, key_id: str, config: Config) -> list[tuple[Quota, list[Owned], str, str]]:
        kept: list[Owned] = [each for each in self.sandboxes if each.state == "paused"]
        kept += [*self._promised, *self.snapshots, *self.volumes, *self.vault.shelf]
        own = [each for each in kept if each.key_id == key_id]
        return [
            (config.key_quota, own, "This key's", "key_quota"),
            (config.quota, kept, "The server's", "server_quota"),
        ]

    async def forget_missing_keys(self, known: Collection[str]) -> None:
        """Deletes all that a key had, a week after it was first missed."""
        for key_id in {each.key_id for shelf in self._shelves for each in shelf} - set(known):
            if not self._absences.of(key_id):
                self._absences.put(_Absence(key_id=key_id))
        for absence in self._absences:
            is_due = time.time() - absence.place / 1e6 > _KEPT_WITHOUT_A_KEY
            if is_due and absence.key_id not in known:
                for volume in self.volumes.of(absence.key_id):
                    await asyncio.to_thread(volumes.destroy, volume)
                for shelf in self._shelves:
                    for record in shelf.of(absence.key_id):
                        shelf.remove(record)
            if is_due or absence.key_id in known:
                self._absences.remove(absence)
