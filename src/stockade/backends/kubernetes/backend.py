"""The entry point for Kubernetes. It imports without kubernetes-asyncio."""

import importlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from stockade import runtime
from stockade.backends.base import Backend, Instance, Spec
from stockade.backends.kubernetes.options import Options
from stockade.errors import require_extra

if TYPE_CHECKING:
    from stockade.backends.kubernetes.batch import Batch


@dataclass(frozen=True, kw_only=True)
class KubernetesBackend(Options):
    """Each argument but `spares` and `user_ids` defaults to STOCKADE_KUBERNETES_ and its name in capitals."""

    async def start(self, spec: Spec) -> Instance:
        await load_library()
        from stockade.backends.kubernetes import instance

        return await instance.start(self, spec)

    def for_many(self, concurrency: int) -> Backend:
        return _ForMany(self.spares, backend=self, concurrency=concurrency) if self.jobs_per_pod > 1 else self


@dataclass(frozen=True, kw_only=True)
class _ForMany(Backend):
    name: ClassVar[str] = KubernetesBackend.name
    backend: KubernetesBackend
    concurrency: int
    _batches: "dict[Spec, Batch]" = field(default_factory=dict, compare=False, repr=False)
    _identity: object = field(default_factory=object, repr=False)  # two batches must not share spares

    async def start(self, spec: Spec) -> Instance:
        if spec not in self._batches:
            await load_library()
            from stockade.backends.kubernetes.batch import Batch

            self._batches.setdefault(spec, Batch(self.backend, self.concurrency))
        return await self._batches[spec].start(spec)

    async def shut_down(self) -> None:
        while self._batches:
            await self._batches.popitem()[1].close()


async def load_library() -> None:
    require_extra("kubernetes_asyncio", "kubernetes")
    await runtime.in_thread(lambda: importlib.import_module("kubernetes_asyncio"))  # the first import is slow
