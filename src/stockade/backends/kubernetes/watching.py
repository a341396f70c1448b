"""Follows all of this process's pods over one connection. Asking afterwards would miss why a deleted pod ended."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable

from stockade import runtime
from stockade.backends.kubernetes.api import Api
from stockade.backends.kubernetes.manifest import OWNER_LABEL
from stockade.backends.kubernetes.reasons import Record
from stockade.errors import BackendUnavailable

_PAUSE = 1


class Watcher:
    def __init__(self, api: Api) -> None:
        self.owner = secrets.token_hex(8)
        self._api = api
        self._followers: dict[str, Callable[[Record], None]] = {}
        self._last_seen: dict[str, Record] = {}
        self._task: asyncio.Task[None] | None = None
        self._is_watching = asyncio.Event()

    async def follow(self, name: str, on_change: Callable[[Record], None]) -> None:
        """Call it before the pod is made. Raises if we cannot watch."""
        self._followers[name] = on_change
        if self._task is None or self._task.done():
            self._is_watching.clear()
            self._task = runtime.current().spawn(self._run())
        task, watching = self._task, asyncio.ensure_future(self._is_watching.wait())
        try:
            await asyncio.wait([task, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
        if task.done():
            task.result()

    def forget(self, name: str) -> None:
        self._followers.pop(name, None)
        self._last_seen.pop(name, None)

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        while self._followers:
            with contextlib.suppress(BackendUnavailable) if self._is_watching.is_set() else contextlib.nullcontext():
                await self._list_and_watch()
            await asyncio.sleep(_PAUSE)

    async def _list_and_watch(self) -> None:
        ours = f"{OWNER_LABEL}={self.owner}"
        listing = await self._api.list("pods", labelSelector=ours)
        present = {pod["metadata"]["name"]: pod for pod in listing["items"]}
        for name, pod in (self._last_seen | present).items():
            self._tell(pod, is_gone=name not in present)
        version = listing["metadata"]["resourceVersion"]
        async with self._api.watch_pods(labelSelector=ours, resourceVersion=version) as events:
            self._is_watching.set()
            async for event in events:
                if event["type"] == "ERROR":
                    return
                self._tell(event["object"], is_gone=event["type"] == "DELETED")

    def _tell(self, pod: Record, is_gone: bool) -> None:
        name = pod["metadata"]["name"]
        if is_gone:
            pod["metadata"].setdefault("deletionTimestamp", "")
        if on_change := self._followers.get(name):
            self._last_seen[name] = pod
            on_change(pod)
