"""One container, as the engine's API sees it. Everything here blocks."""

import contextlib
import secrets
import socket
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from docker.errors import APIError, DockerException, NotFound

from stockade.backends.docker import attachment
from stockade.backends.docker.facts import Engine
from stockade.errors import BackendUnavailable

_REMOVAL_TIMEOUT = 20
_EVENT_TIMEOUT = 5
_KILLED = "137"
# What the engine's own record must show as it was asked for, and the part of the policy that each holds.
_KEPT = {
    "Memory": "`memory`",
    "MemorySwap": "`memory` without swap",
    "CpuQuota": "`cpus`",
    "PidsLimit": "`processes`",
    "NetworkMode": "`allowed_domains`",
    "ReadonlyRootfs": "a read-only root",
}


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
        record = client.inspect_container(self.id)
        self._created = int(datetime.fromisoformat(record["Created"]).timestamp())
        for key, protection in _KEPT.items():
            if record["HostConfig"].get(key) != request["HostConfig"][key]:
                raise BackendUnavailable(
                    f"{self.engine.title} cannot enforce {protection}: it dropped {key} from the container. "
                    f"`{self.engine.kind} info` shows what it lacks."
                )
        connection = attachment.attach(self.engine, self.id)
        try:
            client.start(self.id)
        except BaseException:
            connection.close()
            raise
        return connection

    def died_for_memory(self) -> bool:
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
                        return "kill" not in actions and (code == _KILLED or ("oom" in actions and code != "0"))
        return False

    def remove(self) -> None:
        remove(self.engine, self.id)


def remove(engine: Engine, container: str) -> None:
    """Returns once it is gone. The engine may be removing it already, and then refuses to do so twice."""
    deadline = time.monotonic() + _REMOVAL_TIMEOUT
    with contextlib.suppress(DockerException):
        if engine.kind == "podman":
            engine.client.kill(container)  # its forced removal is polite first, and waits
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
