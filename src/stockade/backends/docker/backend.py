"""The entry points for Docker and Podman. They import without docker-py."""

from dataclasses import dataclass, field
from typing import ClassVar

from stockade import runtime as stockade_runtime
from stockade.backends.base import Backend, Instance, Spec
from stockade.backends.shared.arguments import is_text, require
from stockade.backends.shared.engine import Kind, require_library


@dataclass(frozen=True)
class DockerBackend(Backend):
    """`host` is the engine's address, found as the `docker` command finds it if None. `runtime` is an OCI runtime."""

    name: ClassVar[Kind] = "docker"
    host: str | None = None
    runtime: str | None = None
    spares: int = field(default=2, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (("host", self.host), ("runtime", self.runtime)):
            require(value is None or is_text(value), name, "a string or None", value)

    async def start(self, spec: Spec) -> Instance:
        await stockade_runtime.in_thread(require_library)  # the first import is slow
        from stockade.backends.docker import instance

        return await instance.start(self.name, self.host, self.runtime, spec)


@dataclass(frozen=True)
class PodmanBackend(DockerBackend):
    """The same through Podman's service, which CONTAINER_HOST names if `host` does not."""

    name: ClassVar[Kind] = "podman"
