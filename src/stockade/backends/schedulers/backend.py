"""What Slurm and PBS have in common: a job for each sandbox, or one for a whole batch."""

import dataclasses
from abc import abstractmethod
from dataclasses import dataclass, field

from stockade.backends.base import Backend, Instance, Spec
from stockade.backends.schedulers.job import Job
from stockade.backends.schedulers.options import Options
from stockade.backends.shared import packages
from stockade.backends.shared.node_agent.fleet import Allocation, Fleet


@dataclass(frozen=True)
class SchedulerBackend(Options):
    _fleet: Fleet | None = field(default=None, init=False, repr=False)

    @abstractmethod
    def job(self, spec: Spec, count: int) -> Job: ...

    async def start(self, spec: Spec) -> Instance:
        if self._fleet:
            return await self._fleet.start(spec)
        (agent,), release = await self._take(spec, 1)
        try:
            instance = await agent.start(spec)
        except BaseException:
            await release()
            raise
        instance.after_destroy = release
        return instance

    def for_many(self, concurrency: int) -> Backend:
        if self._fleet:
            return self
        shared = dataclasses.replace(self)
        object.__setattr__(shared, "_fleet", Fleet(lambda spec: self._take(spec, concurrency)))
        return shared

    async def shut_down(self) -> None:
        if self._fleet:
            await self._fleet.close()

    async def _take(self, spec: Spec, count: int) -> Allocation:
        if spec.packages is not None:  # first, so that no job is charged for the wait
            await packages.ensure(spec.packages)
        return await self.job(spec, count).open()
