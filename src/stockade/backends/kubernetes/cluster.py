"""What all of a process's sandboxes in one namespace share."""

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING

from stockade import runtime
from stockade.backends.kubernetes import credentials, discovery, leftovers, options
from stockade.backends.kubernetes.api import Api
from stockade.backends.kubernetes.watching import Watcher
from stockade.errors import BackendUnavailable

if TYPE_CHECKING:
    from stockade.backends.kubernetes.backend import KubernetesBackend

_SWEEP_EVERY = 60


class Cluster:
    def __init__(self, api: Api) -> None:
        self.api = api
        self.watcher = Watcher(api)
        self.cannot_mount: set[object] = set()  # kinds of pod that turned out to need a volume
        self._next_sweep = 0.0
        self._sweeping: asyncio.Task[None] | None = None

    def sweep_if_due(self) -> None:
        """Deletes the finished pods of owners that died, in the background."""
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_EVERY
            self._sweeping = runtime.current().spawn(self._sweep())

    async def close(self) -> None:
        if self._sweeping:
            self._sweeping.cancel()
        await self.watcher.stop()
        await self.api.close()

    async def _sweep(self) -> None:
        with contextlib.suppress(BackendUnavailable):  # the start that is under way reports it
            for pod in await leftovers.pods(self.api, fieldSelector="status.phase!=Running"):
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


async def connect(backend: "KubernetesBackend") -> Cluster:
    clusters = runtime.current().local(_Clusters)
    paths = discovery.find(backend.kubeconfig, backend.context)
    key = paths, backend.context, backend.namespace
    async with clusters.connecting:
        if key not in clusters.known:
            found = credentials.Credentials(paths, backend.context)
            await found.refresh()
            namespace = options.check_namespace("namespace", backend.namespace or found.namespace)
            clusters.known[key] = Cluster(Api(found, namespace))
    return clusters.known[key]
