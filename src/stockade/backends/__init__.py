"""Where a guest can run."""

import os

from stockade.backends.base import Backend
from stockade.backends.native.backend import NativeBackend
from stockade.errors import BackendUnavailable, InvalidArgument

_BY_NAME: dict[str, Backend] = {"native": NativeBackend()}


def choose(backend: str | Backend) -> Backend:
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str):
        raise InvalidArgument(f"backend must be a name or a Backend, not {type(backend).__name__}.")
    name = (os.environ.get("STOCKADE_BACKEND") or backend) if backend == "auto" else backend
    if name == "auto":
        name = "native"
    if name not in _BY_NAME:
        origin = " (from STOCKADE_BACKEND)" if backend == "auto" else ""
        raise BackendUnavailable(f"There is no backend {name!r}{origin}. Choose from: auto, {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]
