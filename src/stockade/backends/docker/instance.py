"""One sandbox in a container.

The channel runs: our socket pair, the pump, the engine's attachment, and then the stdin and stdout of process 1.
"""

import asyncio
import contextlib
import functools
import logging
import secrets
import socket
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from docker.errors import DockerException, NotFound

from stockade import open_files, runtime
from stockade.backends import images
from stockade.backends.base import Instance, Spec
from stockade.backends.docker import api, request
from stockade.backends.docker.api import Container, Engine
from stockade.backends.docker.attachment import Frames
from stockade.backends.docker.inside import ContainerOrder, ContainerReport
from stockade.backends.images import store
from stockade.backends.shared import handshake, statx_shim, streams
from stockade.backends.shared.arguments import one_line
from stockade.backends.shared.engine import Kind, describe
from stockade.errors import BackendUnavailable
from stockade.jail.orders import Standalone

T = TypeVar("T")

_logger = logging.getLogger("stockade")
_NO_CTRL_C = (
    "Ctrl-C does nothing on a terminal under the engine's release of runsc. Send the signal to the process instead, "
    "or upgrade runsc to 20230227 or later."
)


async def start(kind: Kind, host: str | None, oci_runtime: str | None, spec: Spec) -> Instance:
    engine = None
    open_files.make_room(0)
    try:
        engine = await runtime.in_thread(lambda: api.look_up(kind, host))
        creation = await runtime.in_thread(functools.partial(_prepare, kind, host, engine, oci_runtime, spec))
        instance = ContainerInstance(engine, spec, engine.is_gvisor(oci_runtime))
        try:
            await instance.build(creation)
        except BaseException:
            instance.stream.close()
            await instance.destroy()
            raise
    except (BackendUnavailable, DockerException, OSError) as error:
        if engine:
            api.forget(engine)  # it may be repaired or restarted before the next try
            # Raises if the engine has stopped, which is then the cause.
            await runtime.in_thread(lambda: api.look_up(kind, host))
        if isinstance(error, BackendUnavailable):
            raise
        problem, title = describe(error), engine.title if engine else kind.title()
        if spec.mounts and "bind source path does not exist" in problem:
            raise BackendUnavailable(
                f"mounts: {title} does not share our files ({problem}). Copy them with files.upload() instead."
            ) from error
        raise BackendUnavailable(f"{title} could not start the sandbox: {problem}. Run `stockade doctor`.") from error
    return instance


def _prepare(kind: Kind, host: str | None, engine: Engine, oci_runtime: str | None, spec: Spec) -> dict[str, Any]:
    engine.check(spec, oci_runtime)
    request.check_mounts(engine, spec)
    if spec.image in (None, store.DEFAULT):
        images.ensure_default(kind, host, engine.client)
    reference = images.in_engine(engine.client, spec.image, spec.packages)
    try:
        image = engine.client.inspect_image(reference)
    except NotFound:
        raise BackendUnavailable(
            f"image: {engine.title} does not have {reference}. Run `{engine.kind} pull {reference}`, or pick a name "
            "from `stockade image list`."
        ) from None
    return request.for_container(engine, spec, oci_runtime, image)


class ContainerInstance(Instance):
    def __init__(self, engine: Engine, spec: Spec, is_gvisor: bool) -> None:
        self.backend = engine.kind
        self._engine = engine
        self._spec = spec
        self._is_gvisor = is_gvisor
        self._container = Container(engine)
        self._pump = streams.Pump()
        self.stream = self._pump.stream
        self._running: asyncio.Future[socket.socket] | None = None  # until the pump has the attachment
        self._is_built = self._is_destroyed = self._died_for_memory = False
        in_cgroup = f"cgroup v{engine.info.get('CgroupVersion') or 1}"
        self.limits = {
            "memory": in_cgroup,
            "cpus": in_cgroup,
            "processes": "rlimit" if is_gvisor else in_cgroup,
            "disk": "tmpfs for each folder, not in all" + ", bytes only" * (is_gvisor or engine.kind == "podman"),
            "max_file_size": "rlimit",
        }

    async def build(self, creation: Mapping[str, Any]) -> None:
        spec, pump = self._spec, self._pump
        self._running = runtime.in_thread(lambda: self._container.run(creation))
        await pump.splice(await asyncio.shield(self._running), Frames(pump.keep_stderr).stdout_in, self._on_end)
        self._running = None
        probe = f".stockade-{secrets.token_hex(8)}"
        before = await self._off_the_loop(lambda: request.stat_mounts(spec.mounts))

        async def judge(report: ContainerReport) -> Standalone:
            try:
                guest = self._order_for(report)
                await self._off_the_loop(
                    lambda: request.check_seen_mounts(self._engine, spec.mounts, before, report, probe)
                )
            except BackendUnavailable:
                await handshake.exchange(self.stream, handshake.REFUSAL)  # so that it removes its probes
                raise
            self.no_ctrl_c = _NO_CTRL_C if report.is_old_gvisor else None
            return guest

        def no_report(line: bytes) -> str:
            return f"The container's Python did not start: {one_line(pump.stderr or line) or 'it said nothing'}"

        order = ContainerOrder(
            mounts=[mount.guest for mount in spec.mounts],
            probes=[f"{mount.guest}/{probe}" for mount in spec.mounts if mount.writable],
            shim=statx_shim.library() if self._is_gvisor else None,
        )
        await handshake.shake_hands(self.stream, order, ContainerReport, judge, no_report, self._explain)
        self._is_built = True

    @property
    def container_id(self) -> str:
        return self._container.id

    def memory_kills(self) -> int:
        return int(self._died_for_memory)

    async def destroy(self) -> None:
        self._is_destroyed = True
        self._pump.close()
        if self._running:
            with contextlib.suppress(Exception):
                (await self._running).close()
        try:
            await runtime.in_thread(lambda: api.remove(self._engine, self._container.id))
        except (DockerException, OSError) as error:
            if self._is_built:
                _logger.warning("%s may be left (%s). Run `stockade prune`.", self._container.name, describe(error))

    async def _off_the_loop(self, look_at_mounts: Callable[[], T]) -> T:
        return await runtime.in_thread(look_at_mounts) if self._spec.mounts else look_at_mounts()

    def _order_for(self, report: ContainerReport) -> Standalone:
        """An engine's configuration can add to a request without saying so."""
        title = self._engine.title
        if report.has_routes:
            raise BackendUnavailable(
                f"{title} gave the container a network, so `allowed_domains` cannot hold. Check its configuration."
            )
        if report.has_capabilities:
            raise BackendUnavailable(f"{title} left the container some capabilities. Check its configuration.")
        # Linux counts RLIMIT_NPROC over all the containers of one uid. gVisor has a kernel to itself.
        rlimits = {"RLIMIT_NPROC": self._spec.processes} if self._is_gvisor else {}
        return handshake.container_order(self._spec, title, report.machine, rlimits, self._is_gvisor)

    def _explain(self, problem: BackendUnavailable) -> BackendUnavailable:
        if self._died_for_memory:
            return BackendUnavailable("The container ran out of memory as it started. Raise `memory`.")
        return problem

    def _on_end(self) -> None:
        if not self._is_destroyed:
            runtime.current().spawn(self._learn_the_cause())

    async def _learn_the_cause(self) -> None:
        try:
            is_fragile = self._is_gvisor or not self._is_built  # otherwise it outlives a memory kill
            self._died_for_memory = await runtime.in_thread(lambda: self._container.died_for_memory(is_fragile))
        finally:
            self._pump.finish()
