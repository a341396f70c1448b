"""The default: the native backend, or Docker or Podman on a host that cannot isolate by itself."""

import functools
import logging
from dataclasses import dataclass, replace
from typing import ClassVar

from stockade import backends
from stockade.backends.base import Backend, Instance, Spec
from stockade.errors import BackendUnavailable, CannotIsolate

_logger = logging.getLogger("stockade")
# Filled once the native backend has turned this host down, which will not change while we run.
_native_refusal: list[str] = []
_used: set[Backend] = set()


@dataclass(frozen=True)
class AutoBackend(Backend):
    name: ClassVar[str] = "auto"

    async def start(self, spec: Spec) -> Instance:
        if spec.image is None and not _native_refusal:
            try:
                return await _start(backends.choose("native"), spec)
            except CannotIsolate as refusal:
                _native_refusal.append(str(refusal))
        if spec.desktop and spec.image is None:
            spec = replace(spec, image="desktop")
        engine = backends.choose("docker")
        try:
            instance = await _start(engine, spec)
        except BackendUnavailable as error:
            why = "`image` needs Docker or Podman"
            if _native_refusal:
                why = f"{_native_refusal[0]}\nDocker or Podman cannot be used either"
            raise BackendUnavailable(f"{why}: {error}") from error
        if _native_refusal:
            _announce(instance.backend)
        return instance

    async def shut_down(self) -> None:
        for backend in _used:
            await backend.shut_down()


@functools.cache
def _announce(name: str) -> None:
    _logger.warning("Stockade is using %s, since this host cannot run the native backend.", name)


async def _start(backend: Backend, spec: Spec) -> Instance:
    _used.add(backend)
    return await backend.start(spec)
