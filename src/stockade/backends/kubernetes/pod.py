"""One pod from its creation to its deletion, with a byte stream to the bootstrap in its process 1."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from stockade import runtime
from stockade.backends.kubernetes import manifest, reasons
from stockade.backends.kubernetes.cluster import Cluster
from stockade.backends.kubernetes.inside import commands
from stockade.backends.kubernetes.reasons import Record
from stockade.backends.kubernetes.tunnel import Tunnel
from stockade.backends.shared import filters, handshake
from stockade.errors import BackendUnavailable, CloseReason, SandboxClosed

if TYPE_CHECKING:
    from stockade.backends.kubernetes.backend import KubernetesBackend

_logger = logging.getLogger("stockade")
_COURIER = "stockade.backends.kubernetes.inside.courier"
_EXIT_TIMEOUT = 5
_CAUSE_TIMEOUT = 20
_KILL_TIMEOUT = 20


class Pod:
    def __init__(self, cluster: Cluster, wanted: Record) -> None:
        self.name: str = wanted["metadata"]["name"]
        self.record: Record = {**wanted, "status": {}}  # as the cluster last showed it
        self.ending: SandboxClosed | None = None  # set before the stream closes, unless we deleted the pod
        self._cluster = cluster
        self._wanted = wanted
        self._changed = asyncio.Event()
        self._creating: asyncio.Task[Record] | None = None
        self._tunnel: Tunnel | None = None
        self._is_deleted = False

    async def open(self, backend: "KubernetesBackend") -> socket.socket:
        """Call delete() afterwards, even if this fails."""
        api = self._cluster.api
        await self._cluster.watcher.follow(self.name, self._on_change)
        self._cluster.sweep_if_due()
        self._creating = runtime.current().spawn(api.create_pod(self._wanted))
        manifest.check_kept(self._wanted, await asyncio.shield(self._creating))
        await self._wait_for_a_node(backend.schedule_timeout)
        await self._wait_for_the_start(backend.start_timeout)
        try:
            websocket = await api.exec(self.name, manifest.CONTAINER, handshake.COMMAND)
        except BackendUnavailable:
            self._raise_if_it_cannot_start()
            raise
        try:
            self._tunnel = Tunnel(websocket, lambda: runtime.current().spawn(self._learn_the_cause()))
        except BackendUnavailable:
            await websocket.close()
            raise
        await asyncio.get_running_loop().sock_sendall(self._tunnel.stream, _courier())
        return self._tunnel.stream

    def explain(self, problem: BackendUnavailable) -> BackendUnavailable:
        """The best account of a start that failed after open()."""
        if self.ending and self.ending.reason == CloseReason.MEMORY:
            return BackendUnavailable("The pod ran out of memory as it started. Raise `memory`.")
        if self.ending and self.ending.reason != CloseReason.CRASHED:
            return reasons.why_it_cannot_start(self.record) or problem
        if self._tunnel and (said := reasons.plain(self._tunnel.said)):
            return BackendUnavailable(f"{problem} The pod said: {said}")
        return problem

    async def delete(self) -> None:
        """Returns once its processes are gone. The cluster takes a moment longer to drop the record."""
        self._is_deleted = True
        try:
            has_exited = self._tunnel is None or await self._tunnel.hang_up(_EXIT_TIMEOUT)
            if await self._may_exist():
                await self._cluster.api.delete_pod(self.name)
            if not has_exited:
                await self._until(lambda: reasons.is_finished(self.record), _KILL_TIMEOUT)
        except BackendUnavailable as error:
            _logger.warning("The pod %s may be left. Run `stockade prune --backend kubernetes`. %s", self.name, error)
        finally:
            self._cluster.watcher.forget(self.name)
            if self._tunnel:
                await self._tunnel.close()

    async def _may_exist(self) -> bool:
        if self._creating is None:
            return False
        await asyncio.wait([self._creating])
        error = self._creating.exception()
        return not (isinstance(error, reasons.Refused) and error.status < 500)

    async def _wait_for_a_node(self, timeout: float) -> None:
        def is_settled() -> bool:
            return "nodeName" in self.record["spec"] or bool(reasons.why_it_cannot_start(self.record))

        def give_reason() -> str:
            return reasons.why_unscheduled(self.record) or "the scheduler has not looked at it"

        # An autoscaler adds a node only for a pod that waits.
        if not await self._until(is_settled, timeout / 10):
            _logger.warning("The pod %s is waiting for a node: %s.", self.name, give_reason())
        if not await self._until(is_settled, timeout * 9 / 10):
            raise BackendUnavailable(
                f"The pod could not be scheduled in {timeout:g} s: {give_reason()}. Ask for less `memory` or `cpus`, "
                "check `node_selector` and `tolerations`, or raise `schedule_timeout`."
            )

    async def _wait_for_the_start(self, timeout: float) -> None:
        def is_running() -> bool:
            self._raise_if_it_cannot_start()
            return "running" in reasons.container_of(self.record).get("state", ())

        if not await self._until(is_running, timeout):
            raise BackendUnavailable(
                f"The pod did not start in {timeout:g} s. `kubectl events --namespace {self._cluster.api.namespace} "
                f"--for pod/{self.name}` says why; if its image is slow to arrive, raise `start_timeout`."
            )

    def _raise_if_it_cannot_start(self) -> None:
        if problem := reasons.why_it_cannot_start(self.record):
            raise problem

    async def _until(self, holds: Callable[[], object], timeout: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not holds():
                    await self._changed.wait()
        return bool(holds())

    def _on_change(self, record: Record) -> None:
        self.record = record
        self._changed.set()
        self._changed.clear()
        # The stream of a pod whose node has died never ends by itself.
        if ending := reasons.ending(record):
            self._end(ending)

    async def _learn_the_cause(self) -> None:
        await self._until(lambda: self._is_deleted or reasons.ending(self.record), _CAUSE_TIMEOUT)
        self._end(
            reasons.ending(self.record) or SandboxClosed(CloseReason.CRASHED, "the connection to its pod was lost")
        )

    def _end(self, ending: SandboxClosed) -> None:
        if self._tunnel and not self._is_deleted:
            self.ending = self.ending or ending
            self._tunnel.finish()


@functools.cache
def _courier() -> bytes:
    settings = {"door": commands.DOOR, "programs": filters.programs(has_ip=False)}
    return handshake.bare_parcel(settings, _COURIER, (_COURIER, "stockade.linux.syscalls_unsafe"))
