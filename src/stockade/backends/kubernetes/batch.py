"""A batch in a few pods, each of which forks sandboxes. Where a node forbids that, a pod for each job."""

import asyncio
import contextlib
import dataclasses
import logging
import math

from stockade import runtime
from stockade.backends.base import Instance, Spec
from stockade.backends.images.definition import SITE_PACKAGES
from stockade.backends.kubernetes import cluster, instance, manifest
from stockade.backends.kubernetes.options import Options
from stockade.backends.kubernetes.pod import Pod
from stockade.backends.shared.node_agent import caller
from stockade.backends.shared.node_agent.caller import NodeAgent
from stockade.backends.shared.node_agent.fleet import Allocation, Fleet
from stockade.errors import BackendUnavailable, CloseReason, SandboxClosed

_logger = logging.getLogger("stockade")
_FOR_THE_FORK_SERVER = 256 << 20
# Only a backstop: the pod ends when its owner falls silent, and a batch that lasts longer takes new ones.
_LONGEST_USE = 7 * 86400
# The native backend shows a sandbox only the usual folders of packages, so ours takes the place of the user's.
_OWN_PACKAGES = f"import site; site.ENABLE_USER_SITE, site.USER_SITE = True, {SITE_PACKAGES!r}"
_COMMAND = (*caller.COMMAND[:-1], _OWN_PACKAGES + caller.COMMAND[-1])
_NEEDS = {
    "native": "`seccomp_profile`, a runtime that leaves /proc unmasked, and `strict_limits` off, or else the weaker "
    'walls of `batch_backend="landlock"`',
    "landlock": "Linux 6.2 or later with Landlock on, a runtime that allows it, and `strict_limits` off",
}


class _CannotFork(BackendUnavailable):
    """The pod runs, but a sandbox does not start in it."""


class Batch:
    def __init__(self, backend: Options, concurrency: int) -> None:
        self._backend = backend
        self._pod_count = math.ceil(concurrency / backend.jobs_per_pod)
        self._share = math.ceil(concurrency / self._pod_count)
        self._fleet = Fleet(self._take)
        self._can_fork = True

    async def start(self, spec: Spec) -> Instance:
        instance.check_possible(spec)
        if self._can_fork:
            with contextlib.suppress(_CannotFork):
                return await self._fleet.start(spec)
        return await instance.start(self._backend, spec)

    async def close(self) -> None:
        await self._fleet.close()

    async def _take(self, spec: Spec) -> Allocation:
        shared = await cluster.connect(self._backend)
        whole = dataclasses.replace(
            spec,
            memory=spec.memory * self._share + _FOR_THE_FORK_SERVER,
            cpus=spec.cpus * self._share,
            max_lifetime=max(spec.max_lifetime, _LONGEST_USE),
        )
        wanted = [manifest.for_pod(self._backend, whole, shared.owner, _COMMAND) for _ in range(self._pod_count)]
        if self._backend.batch_backend == "landlock":
            for each in wanted:
                manifest.add_room_for_landlock(each, spec, self._share)
        pods = [Pod(shared, self._backend, each) for each in wanted]
        opening: list[asyncio.Task[NodeAgent]] = []

        async def release() -> None:
            await asyncio.gather(*(pod.destroy() for pod in pods))

        try:
            # The first shows whether the others are of any use.
            for group in (pods[:1], pods[1:]):
                opening += [runtime.current().spawn(self._open(pod, spec)) for pod in group]
                agents = await asyncio.gather(*opening)
        except BaseException as error:
            for task in opening:
                task.cancel()
            opened = await asyncio.gather(*opening, return_exceptions=True)
            await asyncio.gather(*(each.close() for each in opened if isinstance(each, NodeAgent)))
            await release()
            if isinstance(error, _CannotFork):
                self._can_fork = False
                _logger.warning("Each job gets a pod of its own, which is slower: %s", error)
            raise
        return Allocation(dict.fromkeys(agents, self._share), release)

    async def _open(self, pod: Pod, spec: Spec) -> NodeAgent:
        async def explain() -> SandboxClosed | None:
            return pod.ending

        reader, writer = await asyncio.open_connection(sock=await pod.open())
        agent, runs = None, self._backend.batch_backend
        try:
            agent = await NodeAgent.over(reader, writer, backend=self._backend.name, explain=explain, runs=runs)
            trial = await agent.start(spec)
            trial.stream.close()
            await trial.destroy()
        except BaseException as error:
            if agent:
                await agent.close()
            if not isinstance(error, BackendUnavailable):
                raise
            if pod.ending and pod.ending.reason != CloseReason.CRASHED:
                raise pod.explain(error) from error
            cause = str(error).partition(". ")[0].removesuffix(".")  # the cure that follows is for a host
            raise _CannotFork(f"{cause}. Sharing a pod takes {_NEEDS[runs]}; `jobs_per_pod=1` does not try.") from error
        return agent
