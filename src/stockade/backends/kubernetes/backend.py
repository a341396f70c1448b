"""The entry point for Kubernetes. It imports without kubernetes-asyncio."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from stockade import extras, runtime
from stockade.backends.base import Backend, Instance, Spec
from stockade.backends.kubernetes import options
from stockade.backends.kubernetes.options import from_environment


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
    user_ids: Sequence[int] = (100_000_000, 2_000_000_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, check in options.CHECKS.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))

    async def start(self, spec: Spec) -> Instance:
        await load_library()
        from stockade.backends.kubernetes import instance

        return await instance.start(self, spec)


async def load_library() -> None:
    extras.require("kubernetes_asyncio", "kubernetes")
    await runtime.in_thread(lambda: importlib.import_module("kubernetes_asyncio"))  # the first import is slow
