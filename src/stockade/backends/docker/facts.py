"""What an engine says about itself, and what follows for a policy."""

import os
from dataclasses import dataclass
from typing import Any

from stockade.backends.base import Spec
from stockade.backends.shared import engine
from stockade.backends.shared.engine import Endpoint, Kind
from stockade.errors import BackendUnavailable

_NEEDED = {
    "MemoryLimit": "`memory`",
    "SwapLimit": "`memory` (swap would not count)",
    "CpuCfsQuota": "`cpus`",
    "PidsLimit": "`processes`",
}
_WORDS_IN_WARNINGS = {"memory": "memory", "swap": "memory", "cpu": "cpus", "pid": "processes"}
_CGROUP_CURE = (
    "Turn on the memory, cpu and pids cgroup controllers and swap accounting on the engine's machine; a rootless "
    "engine needs cgroup v2 and `Delegate=cpu memory pids` for user@.service."
)
_SMALLEST_CPUS = 0.01


@dataclass(frozen=True, eq=False)
class Engine:
    client: Any  # a docker.APIClient
    endpoint: Endpoint
    kind: Kind  # what it is, whichever was asked for
    info: dict[str, Any]

    @property
    def title(self) -> str:
        return self.kind.title()

    @property
    def is_rootless(self) -> bool:
        return self.has_option("rootless")

    def has_option(self, name: str) -> bool:
        return any(f"name={name}" in option.split(",") for option in self.info.get("SecurityOptions") or ())

    def is_gvisor(self, runtime: str | None) -> bool:
        name = runtime or self.info.get("DefaultRuntime") or ""
        details = (self.info.get("Runtimes") or {}).get(name) or {}
        return "runsc" in f"{name} {os.path.basename(details.get('path') or '')} {details.get('runtimeType')}"

    def check(self, spec: Spec, runtime: str | None) -> None:
        if self.info.get("OSType") != "linux":
            raise BackendUnavailable(f"{self.title} at {self.endpoint} must be switched to Linux containers.")
        if lacking := [limit for key, limit in _NEEDED.items() if not self.info.get(key)]:
            raise BackendUnavailable(f"{self.title} cannot enforce {' or '.join(lacking)}. {_CGROUP_CURE}")
        if spec.cpus < _SMALLEST_CPUS:
            raise BackendUnavailable(f"{self.title} cannot enforce `cpus` below {_SMALLEST_CPUS}. Raise it.")
        runtimes = self.info.get("Runtimes") or {}
        if runtime and runtime not in runtimes:
            raise BackendUnavailable(
                f"{self.title} has no runtime {runtime!r}, only {', '.join(runtimes)}. Register it with the engine; "
                "for gVisor, run `runsc install -- --network=none` and restart Docker."
            )
        if runtime and self.kind == "podman" and runtime != self.info.get("DefaultRuntime"):
            raise BackendUnavailable(
                f"Podman's API ignores `runtime`. Start its service with `podman --runtime {runtime} system service`."
            )

    def check_warnings(self, warnings: list[str]) -> None:
        """An engine that drops a limit says so only here, and goes on."""
        for warning in warnings:
            for word, limit in _WORDS_IN_WARNINGS.items():
                if word in warning.lower():
                    raise BackendUnavailable(f"{self.title} cannot enforce `{limit}`: {warning} {_CGROUP_CURE}")


# By process, since a forked child must not share its parent's connections.
_known: dict[tuple[int, Kind, tuple[Endpoint, ...]], Engine] = {}


def look_up(kind: Kind, host: str | None) -> Engine:
    """Blocks. The answer is kept until `forget`."""
    key = os.getpid(), kind, tuple(engine.candidates(kind, host))
    if known := _known.get(key):
        return known
    client, endpoint = engine.find(kind, host)
    is_podman = any("Podman" in part["Name"] for part in client.version().get("Components") or ())
    return _known.setdefault(key, Engine(client, endpoint, "podman" if is_podman else "docker", client.info()))


def forget(stale: Engine) -> None:
    for key, known in list(_known.items()):
        if known is stale:
            _known.pop(key, None)
