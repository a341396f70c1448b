"""The entry point for Kubernetes. It imports without kubernetes-asyncio."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from stockade import runtime
from stockade.backends.base import Backend, Instance, Spec
from stockade.backends.kubernetes import options
from stockade.backends.kubernetes.options import from_environment
from stockade.errors import require_extra

if TYPE_CHECKING:
    from stockade.backends.kubernetes.batch import Batch


@dataclass(frozen=True, kw_only=True)
class KubernetesBackend(Backend):
    """Each argument but `spares` and `user_ids` defaults to STOCKADE_KUBERNETES_ and its name in capitals."""

    name: ClassVar[str] = "kubernetes"
    spares: int = 2
    kubeconfig: str | None = field(default_factory=from_environment("kubeconfig", str, None))
    context: str | None = field(default_factory=from_environment("context", str, None))
    namespace: str | None = field(default_factory=from_environment("namespace", str, None))
    image: str = field(default_factory=from_environment("image", str, "localhost/stockade:default"))
    pull_secrets: Sequence[str] = field(default_factory=from_environment("pull_secrets", options.words, ()))
    node_selector: Mapping[str, str] = field(
        default_factory=from_environment("node_selector", options.pairs, {}), hash=False
    )
    tolerations: Sequence[str] = field(default_factory=from_environment("tolerations", options.words, ()))
    runtime_class: str | None = field(default_factory=from_environment("runtime_class", str, None))
    seccomp_profile: str | None = field(default_factory=from_environment("seccomp_profile", str, None))
    network_policy_enforced: bool = field(
        default_factory=from_environment("network_policy_enforced", options.truth, False)
    )
    cpu_request: float = field(default_factory=from_environment("cpu_request", float, 0.1))
    memory_request: float = field(default_factory=from_environment("memory_request", float, 1.0))
    schedule_timeout: float = field(default_factory=from_environment("schedule_timeout", float, 120.0))
    start_timeout: float = field(default_factory=from_environment("start_timeout", float, 300.0))
    jobs_per_pod: int = field(default_factory=from_environment("jobs_per_pod", int, 8))
    user_ids: Sequence[int] = (100_000_000, 2_000_000_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, check in options.CHECKS.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))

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
        await load_library()
        from stockade.backends.kubernetes.batch import Batch

        if spec not in self._batches:
            self._batches[spec] = Batch(self.backend, self.concurrency)
        return await self._batches[spec].start(spec)

    async def shut_down(self) -> None:
        while self._batches:
            await self._batches.popitem()[1].close()


async def load_library() -> None:
    require_extra("kubernetes_asyncio", "kubernetes")
    if not _import_library.cache_info().currsize:
        await runtime.in_thread(_import_library)


@functools.cache
def _import_library() -> None:
    """It takes most of a second, for which the runtime's loop must not stand still."""
    importlib.import_module("kubernetes_asyncio")
