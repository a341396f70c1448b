"""A sandbox's watches on folders."""

import secrets
from dataclasses import dataclass

from stockade.protocol.messages import Change
from stockade.sandbox.served import FolderWatch, ServedFiles
from stockade.server.problems import Problem

_MOST_WATCHERS = 32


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

    async def start(self, path: str, *, recursive: bool, with_entries: bool) -> Watcher:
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
