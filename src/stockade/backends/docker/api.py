"""An engine and its containers, as its API shows them. Everything here blocks."""

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from docker.errors import APIError, DockerException, NotFound

from stockade.backends.base import Spec
from stockade.backends.docker import attachment
from stockade.backends.shared import engine, owners
from stockade.backends.shared.engine import Endpoint, Kind
from stockade.backends.shared.owners import Listed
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
_REMOVAL_TIMEOUT = 20
_EVENT_TIMEOUT = 5
_KILLED = "137"
# What the engine's own account of a container must show as requested, and the part of the policy that each holds.
_KEPT = {
    "Memory": "`memory`",
    "MemorySwap": "`memory` without swap",
    "CpuQuota": "`cpus`",
    "PidsLimit": "`processes`",
    "NetworkMode": "`allowed_domains`",
    "ReadonlyRootfs": "a read-only root",
}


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
    """The answer is kept until `forget`."""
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


class Container:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        # Ours, so that the container can be removed even if the answer to its creation is lost.
        self.name = f"stockade-{secrets.token_hex(8)}"
        self.id = self.name
        self._created = 0

    def run(self, request: Mapping[str, Any]) -> socket.socket:
        """Creates and starts it, and gives its attachment."""
        client = self.engine.client
        created = client.create_container_from_config(request, self.name)
        self.id = created["Id"]
        self.engine.check_warnings(created.get("Warnings") or [])
        made = client.inspect_container(self.id)
        self._created = int(datetime.fromisoformat(made["Created"]).timestamp())
        for key, protection in _KEPT.items():
            if made["HostConfig"].get(key) != request["HostConfig"][key]:
                raise BackendUnavailable(
                    f"{self.engine.title} cannot enforce {protection}: it dropped {key} from the container. "
                    f"`{self.engine.kind} info` shows what it lacks."
                )
        connection = attachment.attach(client, self.id, self.engine.kind == "podman")
        try:
            client.start(self.id)
        except BaseException:
            connection.close()
            raise
        return connection

    def died_for_memory(self, any_kill_is_fatal: bool) -> bool:
        """By the engine's events, since it removes the container at once. Podman has no event for a memory kill."""
        client, actions = self.engine.client, set()
        with contextlib.suppress(Exception):  # whatever goes wrong, the cause stays unknown
            query = {"since": self._created - 1, "filters": f'{{"container": ["{self.id}"]}}'}
            with client.get(client._url("/events"), params=query, stream=True, timeout=_EVENT_TIMEOUT) as response:
                for event in client._stream_helper(response, decode=True):
                    actions.add(event["Action"])
                    if event["Action"] in ("die", "died"):
                        details = event["Actor"]["Attributes"]
                        code = details.get("exitCode") or details.get("containerExitCode")
                        followed_a_kill = any_kill_is_fatal and "oom" in actions and code != "0"
                        return "kill" not in actions and (code == _KILLED or followed_a_kill)
        return False


def remove(engine: Engine, container: str) -> None:
    """Returns once it is gone. The engine may be removing it already, and then refuses to do so twice."""
    deadline = time.monotonic() + _REMOVAL_TIMEOUT
    with contextlib.suppress(DockerException):
        if engine.kind == "podman":
            engine.client.kill(container)  # its forced removal sends SIGTERM first, and waits
    while True:
        try:
            engine.client.remove_container(container, v=True, force=True)
            return
        except NotFound:
            return
        except APIError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def containers(engine: Engine) -> list[Listed]:
    """Stockade's, whichever process made them."""
    return [
        Listed(
            each["Names"][0].lstrip("/"),
            each["State"],
            max(0, time.time() - each["Created"]),
            *owners.identify(each["Labels"]),
        )
        for each in engine.client.containers(all=True, filters={"label": owners.PID})
    ]
