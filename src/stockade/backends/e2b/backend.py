"""The E2B backend's entry point. It imports without the SDK."""

import importlib
import os
from dataclasses import dataclass, field
from typing import ClassVar

from stockade import runtime
from stockade.backends.base import Backend, Instance, Spec
from stockade.backends.shared.arguments import is_text, require
from stockade.errors import BackendUnavailable, InvalidArgument, require_extra

_INSTANCE = "stockade.backends.e2b.instance"
_CONNECTION = ("api_key", "api_url", "sandbox_url", "domain")
_first_user: list[int] = []  # the process that first used the SDK


@dataclass(frozen=True, kw_only=True)
class E2BBackend(Backend):
    """A sandbox of an E2B-compatible service. Where a setting is None, the SDK reads its own variable, such as
    E2B_API_KEY. The service ends a sandbox `lease` seconds after we last renewed it."""

    name: ClassVar[str] = "e2b"
    spares: int = 0  # a service charges for them
    template: str = "code-interpreter-v1"
    api_key: str | None = field(default=None, repr=False)
    api_url: str | None = None
    sandbox_url: str | None = None
    domain: str | None = None
    lease: int = 60

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("template", *_CONNECTION):
            value = getattr(self, name)
            if not (is_text(value) and value.strip()) and (value is not None or name == "template"):
                raise InvalidArgument(f"{name} must be a line of text.")  # without the value, which may be the key
        is_lease = type(self.lease) is int and 3 <= self.lease <= 3600
        require(is_lease, "lease", "a whole number of seconds from 3 to 3600", self.lease)

    async def start(self, spec: Spec) -> Instance:
        _check_possible(spec)
        require_extra("e2b", "e2b")
        if not _first_user:  # the SDK takes a second to import, which would hold up every other sandbox
            await runtime.in_thread(lambda: importlib.import_module(_INSTANCE))
            _first_user.append(os.getpid())
        if _first_user[0] != os.getpid():  # the threads of its HTTP client are gone, so each request would hang
            raise BackendUnavailable(
                "The E2B SDK cannot be used after a fork, once the parent has used it. Start processes with "
                'multiprocessing\'s "spawn" method, or fork before the first hosted sandbox.'
            )
        from stockade.backends.e2b.instance import start

        connection = {name: getattr(self, name) for name in _CONNECTION}
        return await start(spec, spec.image or self.template, self.lease, connection)


def _check_possible(spec: Spec) -> None:
    """Before the service is asked for anything."""
    cures = {
        "`mounts`, since it is on another machine. Use files.upload() and files.download()": spec.mounts,
        "`paths`, since it may mount nothing. Set `paths` to None": spec.paths is not None,
        "`packages`. Install them in a template of the service's, and name it as `image`": spec.packages is not None,
        "`cpus` as a fraction, since the service takes whole cores. Round it": spec.cpus % 1,
        "a desktop. Use another backend": spec.desktop,
    }
    for cure, is_asked in cures.items():
        if is_asked:
            raise BackendUnavailable(f"A hosted sandbox cannot give {cure}.")
