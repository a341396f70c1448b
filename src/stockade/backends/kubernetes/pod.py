"""One pod from its creation to its deletion: a byte stream to its process 1, and what its status means."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import Callable

import aiohttp

from stockade import runtime
from stockade.backends.kubernetes import handover, manifest
from stockade.backends.kubernetes.api import PROTOCOLS, ApiRefusal, plain
from stockade.backends.kubernetes.cluster import Cluster, is_finished
from stockade.backends.kubernetes.manifest import ApiObject
from stockade.backends.kubernetes.options import Options
from stockade.backends.shared import handshake, streams
from stockade.errors import BackendUnavailable, CloseReason, SandboxClosed
from stockade.linux import filters

_STDIN, _STDOUT, _STATUS, _CLOSE = b"\x00", b"\x01", b"\x03", b"\xff"
_CHUNK = 1 << 16
_EXIT_TIMEOUT = 5
_CAUSE_TIMEOUT = 20
_KILL_TIMEOUT = 20
_KILLED = 137
_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_NO_CONTAINER = ("CreateContainerError", "CreateContainerConfigError", "RunContainerError")
_OUT_OF_MEMORY = "The pod ran out of memory as it started. Raise `memory`."
_LOST = "the connection to its pod was lost"
_logger = logging.getLogger("stockade")


class Pod:
    def __init__(self, cluster: Cluster, options: Options, wanted: ApiObject) -> None:
        self.name: str = wanted["metadata"]["name"]
        self.latest: ApiObject = {**wanted, "status": {}}  # as the cluster last showed it
        self.ending: SandboxClosed | None = None  # set before the stream closes, unless we deleted the pod
        self._cluster = cluster
        self._options = options
        self._wanted = wanted
        self._changed = asyncio.Event()
        self._creating: asyncio.Task[ApiObject] | None = None
        self._pump: _ExecPump | None = None
        self._is_deleted = False

    async def open(self) -> socket.socket:
        """Call destroy() afterwards, even if this fails."""
        api = self._cluster.api
        await self._cluster.follow(self.name, self._on_change)
        self._cluster.sweep_if_due()
        self._creating = runtime.current().spawn(api.create_pod(self._wanted))
        manifest.check_kept(self._wanted, await asyncio.shield(self._creating))
        await self._wait_for_a_node(self._options.schedule_timeout)
        await self._wait_for_the_start(self._options.start_timeout)
        try:
            websocket = await api.exec(self.name, manifest.CONTAINER, handshake.COMMAND)
        except BackendUnavailable:
            self._raise_if_it_cannot_start()
            raise
        try:
            self._pump = _ExecPump(websocket, lambda: runtime.current().spawn(self._learn_the_cause()))
        except BackendUnavailable:
            await websocket.close()
            raise
        await asyncio.get_running_loop().sock_sendall(self._pump.stream, _handover_code())
        return self._pump.stream

    def explain(self, problem: BackendUnavailable) -> BackendUnavailable:
        """The best account of a start that failed after open()."""
        if self.ending and self.ending.reason == CloseReason.MEMORY:
            return BackendUnavailable(_OUT_OF_MEMORY)
        if self.ending and self.ending.reason != CloseReason.CRASHED:
            return _why_it_cannot_start(self.latest) or problem
        if self._pump and (said := plain(self._pump.stderr)):
            return BackendUnavailable(f"{problem} The pod said: {said}")
        return problem

    async def destroy(self) -> None:
        """Returns once its processes are gone. The cluster takes a moment longer to forget the pod."""
        self._is_deleted = True
        try:
            has_exited = self._pump is None or await self._pump.hang_up(_EXIT_TIMEOUT)
            if await self._may_exist():
                await self._cluster.api.delete_pod(self.name)
            if not has_exited:
                await self._until(lambda: is_finished(self.latest), _KILL_TIMEOUT)
        except BackendUnavailable as error:
            _logger.warning("The pod %s may be left. Run `stockade prune --backend kubernetes`. %s", self.name, error)
        finally:
            self._cluster.forget(self.name)
            if self._pump:
                await self._pump.stop()

    async def _may_exist(self) -> bool:
        if self._creating is None:
            return False
        await asyncio.wait([self._creating])
        error = self._creating.exception()
        return not (isinstance(error, ApiRefusal) and error.status < 500)

    async def _wait_for_a_node(self, timeout: float) -> None:
        def is_settled() -> bool:
            return "nodeName" in self.latest["spec"] or bool(_why_it_cannot_start(self.latest))

        def give_reason() -> str:
            scheduled = _condition(self.latest, "PodScheduled")
            return (
                scheduled.get("status") == "False" and plain(scheduled.get("message"))
            ) or "the scheduler has not looked at it"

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
            return "running" in container_of(self.latest).get("state", ())

        if not await self._until(is_running, timeout):
            raise BackendUnavailable(
                f"The pod did not start in {timeout:g} s. `kubectl events --namespace {self._cluster.api.namespace} "
                f"--for pod/{self.name}` says why; if its image is slow to arrive, raise `start_timeout`."
            )

    def _raise_if_it_cannot_start(self) -> None:
        if problem := _why_it_cannot_start(self.latest):
            raise problem

    async def _until(self, holds: Callable[[], object], timeout: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not holds():
                    await self._changed.wait()
        return bool(holds())

    def _on_change(self, latest: ApiObject) -> None:
        self.latest = latest
        self._changed.set()
        self._changed.clear()
        # The stream of a pod whose node has died never ends by itself.
        if ending := why_it_ended(latest):
            self._end(ending)

    async def _learn_the_cause(self) -> None:
        await self._until(lambda: self._is_deleted or why_it_ended(self.latest), _CAUSE_TIMEOUT)
        self._end(why_it_ended(self.latest) or SandboxClosed(CloseReason.CRASHED, _LOST))

    def _end(self, ending: SandboxClosed) -> None:
        if self._pump and not self._is_deleted:
            self.ending = self.ending or ending
            self._pump.finish()


class _ExecPump(streams.Pump):
    """Carries the channel over an `exec`. Each WebSocket message starts with the number of its stream."""

    def __init__(self, websocket: aiohttp.ClientWebSocketResponse, on_end: Callable[[], object]) -> None:
        super().__init__()
        self._websocket = websocket
        self._on_end = on_end
        self._has_exited = False
        self._sending = runtime.current().spawn(self._send())
        self._receiving = runtime.current().spawn(self._receive())

    async def hang_up(self, timeout: float) -> bool:
        """Closes the far end's stdin, and says whether that made it exit."""
        self.finish()
        if self._websocket.protocol == PROTOCOLS[0]:
            await asyncio.wait([self._receiving], timeout=timeout)
        return self._has_exited

    async def stop(self) -> None:
        for task in (self._sending, self._receiving):
            task.cancel()
        await asyncio.wait([self._sending, self._receiving])
        self.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._websocket.close()

    async def _send(self) -> None:
        with contextlib.suppress(OSError):
            await self.forward(lambda data: self._websocket.send_bytes(_STDIN + data), _CHUNK)
        if self._websocket.protocol == PROTOCOLS[0]:  # the older one cannot close a single stream
            with contextlib.suppress(OSError):
                await self._websocket.send_bytes(_CLOSE + _STDIN)

    async def _receive(self) -> None:
        async for message in self._websocket:
            if message.type != aiohttp.WSMsgType.BINARY:
                break
            number, data = message.data[:1], message.data[1:]
            if number == _STDOUT:
                with contextlib.suppress(OSError):
                    await self.deliver(data)
            else:
                self._has_exited |= number == _STATUS and b"NonZeroExitCode" in data
                self.keep_stderr(data)  # and the runtime's own report
        self._on_end()


@functools.cache
def _handover_code() -> bytes:
    order, main = handover.HandoverOrder(filters.for_containers(has_ip=False)), handover.__name__
    return handshake.bare_parcel(order, main, (main, "stockade.linux.syscalls_unsafe", "stockade.protocol.wire"))


def container_of(pod: ApiObject) -> ApiObject:
    return dict(next(iter(pod["status"].get("containerStatuses", ())), {}))


def _why_it_cannot_start(pod: ApiObject) -> BackendUnavailable | None:
    status, image = pod["status"], pod["spec"]["containers"][0]["image"]
    if interference := _interference(pod):
        return BackendUnavailable(f"The pod was {interference.reason} before it started: {interference.detail}.")
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        state = container["state"].get("waiting") or container["state"].get("terminated") or {}
        reason, said = state.get("reason"), plain(state.get("message") or state.get("reason"))
        if reason in _NO_IMAGE:
            return BackendUnavailable(
                f"image: the node cannot get {image}: {said}. `stockade image export` writes an image as a file to "
                "push to a registry; name that as `image`, with `pull_secrets` if it is private."
            )
        if reason in _NO_CONTAINER and "seccomp" in said:
            return BackendUnavailable(
                f"seccomp_profile: {said}. Copy deploy/kubernetes/node/stockade.json to /var/lib/kubelet/seccomp on "
                "each node, or leave the option out."
            )
        if reason in _NO_CONTAINER:
            return BackendUnavailable(f"The node could not make the container: {said}.")
        if reason == "OOMKilled":
            return BackendUnavailable(_OUT_OF_MEMORY)
        if state.get("exitCode") and not status.get("reason"):
            return BackendUnavailable(f"The pod's Python did not start: {said}. {handshake.NEEDS_PYTHON}")
    if is_finished(pod):
        return BackendUnavailable(f"The pod ended as it started: {plain(status.get('message') or status['phase'])}.")
    return None


def why_it_ended(pod: ApiObject) -> SandboxClosed | None:
    """None for as long as nothing has ended it."""
    if interference := _interference(pod):
        return interference
    if not is_finished(pod):
        return None
    state = container_of(pod).get("state", {}).get("terminated", {})
    # A runtime says OOMKilled after any memory kill, even one that process 1 survived.
    if state.get("exitCode") == _KILLED and state.get("reason") == "OOMKilled":
        return SandboxClosed(CloseReason.MEMORY, "the kernel killed its whole container")
    if state.get("exitCode") == _KILLED and state.get("reason") == "Error":
        return SandboxClosed(CloseReason.CRASHED, "something on its node killed it, perhaps for want of memory")
    if state.get("exitCode") == 0:
        return SandboxClosed(CloseReason.CRASHED, _LOST)
    said = pod["status"].get("message") or state.get("message") or f"exit code {state.get('exitCode')}"
    return SandboxClosed(CloseReason.CRASHED, f"its pod failed: {plain(said)}")


def _interference(pod: ApiObject) -> SandboxClosed | None:
    status, disruption = pod["status"], _condition(pod, "DisruptionTarget")
    is_deleted = "deletionTimestamp" in pod["metadata"]
    if status.get("reason") == "DeadlineExceeded":
        return SandboxClosed(CloseReason.TIME_LIMIT, "its pod's activeDeadlineSeconds have passed")
    if status.get("reason") == "Evicted":
        return SandboxClosed(CloseReason.EVICTED, plain(status.get("message") or "by its node"))
    # The condition alone is only an intention, which may be dropped.
    if disruption.get("status") == "True" and (is_deleted or is_finished(pod)):
        reason = CloseReason.PREEMPTED if disruption.get("reason") == "PreemptionByScheduler" else CloseReason.EVICTED
        return SandboxClosed(reason, plain(disruption.get("message") or disruption.get("reason")))
    return SandboxClosed(CloseReason.EVICTED, "someone deleted its pod") if is_deleted else None


def _condition(pod: ApiObject, kind: str) -> ApiObject:
    return next((each for each in pod["status"].get("conditions", ()) if each["type"] == kind), {})
