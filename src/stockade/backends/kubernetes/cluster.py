"""What all of a process's sandboxes in one namespace share: the connection, the watch, and the sweep of leftovers."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from stockade import runtime
from stockade.backends.kubernetes import manifest, options
from stockade.backends.kubernetes.api import Api, Credentials
from stockade.backends.kubernetes.manifest import OWNER_LABEL, ApiObject
from stockade.backends.kubernetes.options import Options
from stockade.backends.shared import owners
from stockade.backends.shared.owners import Listed
from stockade.errors import BackendUnavailable

_PAUSE = 1
# Allows for clocks that differ, and lets a living owner learn why its pod ended.
_MARGIN = 60
_SWEEP_EVERY = 60


class Cluster:
    def __init__(self, api: Api) -> None:
        self.api = api
        self.owner = secrets.token_hex(8)  # the label of our pods
        self.cannot_mount: set[object] = set()  # kinds of pod that turned out to need a volume
        self._followers: dict[str, Callable[[ApiObject], None]] = {}
        self._last_seen: dict[str, ApiObject] = {}
        self._watching: asyncio.Task[None] | None = None
        self._is_watching = asyncio.Event()
        self._next_sweep = 0.0
        self._sweeping: asyncio.Task[None] | None = None

    async def follow(self, name: str, on_change: Callable[[ApiObject], None]) -> None:
        """Call it before the pod is made. Raises if we cannot watch."""
        self._followers[name] = on_change
        if self._watching is None or self._watching.done():
            self._is_watching.clear()
            self._watching = runtime.current().spawn(self._watch())
        task, begun = self._watching, asyncio.ensure_future(self._is_watching.wait())
        try:
            await asyncio.wait([task, begun], return_when=asyncio.FIRST_COMPLETED)
        finally:
            begun.cancel()
        if task.done():
            task.result()

    def forget(self, name: str) -> None:
        self._followers.pop(name, None)
        self._last_seen.pop(name, None)

    def sweep_if_due(self) -> None:
        """Deletes the finished pods of owners that died, in the background."""
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_EVERY
            self._sweeping = runtime.current().spawn(self._sweep())

    async def close(self) -> None:
        if self._sweeping:
            self._sweeping.cancel()
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])
        await self.api.close()

    async def _watch(self) -> None:
        """All of our pods, over one connection. Asking afterwards would miss why a deleted pod ended."""
        while self._followers:
            with contextlib.suppress(BackendUnavailable) if self._is_watching.is_set() else contextlib.nullcontext():
                await self._list_and_watch()
            await asyncio.sleep(_PAUSE)

    async def _list_and_watch(self) -> None:
        ours = f"{OWNER_LABEL}={self.owner}"
        listing = await self.api.list("pods", labelSelector=ours)
        present = {pod["metadata"]["name"]: pod for pod in listing["items"]}
        for name, pod in (self._last_seen | present).items():
            self._tell(pod, is_gone=name not in present)
        version = listing["metadata"]["resourceVersion"]
        async with self.api.watch_pods(labelSelector=ours, resourceVersion=version) as events:
            self._is_watching.set()
            async for event in events:
                if event["type"] == "ERROR":
                    return
                self._tell(event["object"], is_gone=event["type"] == "DELETED")

    def _tell(self, pod: ApiObject, is_gone: bool) -> None:
        name = pod["metadata"]["name"]
        if is_gone:
            pod["metadata"].setdefault("deletionTimestamp", "")
        if on_change := self._followers.get(name):
            self._last_seen[name] = pod
            on_change(pod)

    async def _sweep(self) -> None:
        with contextlib.suppress(BackendUnavailable):  # the start that is under way reports it
            for pod in await pods(self.api, fieldSelector="status.phase!=Running"):
                if pod.is_leftover:
                    await self.api.delete_pod(pod.name)


class _Clusters:
    def __init__(self) -> None:
        self.known: dict[tuple[str | None, ...], Cluster] = {}
        self.connecting = asyncio.Lock()
        runtime.current().at_exit.insert(0, self._close)  # the last to run, once the pods are deleted

    async def _close(self) -> None:
        for cluster in self.known.values():
            await cluster.close()


async def connect(backend: Options) -> Cluster:
    clusters = runtime.current().local(_Clusters)
    paths = options.find_kubeconfig(backend.kubeconfig, backend.context)
    key = paths, backend.context, backend.namespace
    async with clusters.connecting:
        if key not in clusters.known:
            found = Credentials(paths, backend.context)
            await found.refresh()
            namespace = backend.namespace or found.namespace
            options.check_namespace(namespace)
            clusters.known[key] = Cluster(Api(found, namespace))
    return clusters.known[key]


@dataclass(frozen=True)
class ListedPod(Listed):
    is_useless: bool  # even to an owner that lives

    @property
    def is_leftover(self) -> bool:
        return self.is_useless or self.owner_is == "gone"


async def pods(api: Api, **query: str) -> list[ListedPod]:
    """Stockade's, whichever process made them."""
    listing = await api.list("pods", labelSelector=f"{manifest.NAME_LABEL}={manifest.NAME}", **query)
    ours = (pod for pod in listing["items"] if owners.PID in pod["metadata"].get("annotations", ()))
    return [describe(pod, time.time()) for pod in ours if "deletionTimestamp" not in pod["metadata"]]


def describe(pod: ApiObject, now: float) -> ListedPod:
    notes, phase = pod["metadata"]["annotations"], pod["status"]["phase"]
    age = now - _moment(pod["metadata"]["creationTimestamp"])
    if is_finished(pod):
        changes = (each.get("lastTransitionTime") for each in pod["status"].get("conditions", ()))
        is_useless = now - max(map(_moment, filter(None, changes)), default=now - age) > _MARGIN
    else:
        # No owner waits longer than that for a start.
        is_useless = phase == "Pending" and age > pod["spec"].get("activeDeadlineSeconds", age)
    return ListedPod(pod["metadata"]["name"], phase.lower(), max(0, age), *owners.identify(notes), is_useless)


def is_finished(pod: ApiObject) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def _moment(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()
