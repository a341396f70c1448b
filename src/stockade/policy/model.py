"""The policy: frozen, and validated as it is made."""

import dataclasses
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from stockade.errors import PolicyError
from stockade.policy import values
from stockade.policy.mounts import Mount

Size = int | str
_MOST_MOUNTS = 64


class PolicyKeys(TypedDict, total=False):
    memory: Size
    cpus: float
    processes: int
    disk: Size
    max_file_size: Size | None
    max_output: Size
    timeout: float
    lifetime: float | None
    max_lifetime: float
    strict_limits: bool
    mounts: Sequence[Mount] | None
    paths: Sequence[str] | None
    preload: Sequence[str] | None


def _mounts(value: object) -> tuple[Mount, ...]:
    def one(item: object) -> Mount:
        if not isinstance(item, Mount):
            raise ValueError("expected a list of Mount(host, guest)")
        return item

    mounts = values.items(value, one)
    if len(mounts) > _MOST_MOUNTS:
        raise ValueError(f"expected at most {_MOST_MOUNTS} mounts")
    if len({mount.guest for mount in mounts}) < len(mounts):
        raise ValueError("two mounts have the same guest path")
    return mounts


# Each key's default and reader. None for a key always means its default.
_KEYS: dict[str, tuple[object, Callable[[Any], object]]] = {
    "memory": (1 << 30, lambda value: values.size(value, least=32 << 20)),
    "cpus": (1, lambda value: values.number(value, 0.01, 1024)),
    "processes": (256, lambda value: values.whole_number(value, 4, 100_000)),
    "disk": (512 << 20, lambda value: values.size(value, least=64 << 10)),
    "max_file_size": (None, values.size),
    "max_output": (10 << 20, lambda value: values.size(value, least=100)),
    "timeout": (30, values.seconds),
    "lifetime": (None, values.seconds),
    "max_lifetime": (86400, values.seconds),
    "strict_limits": (False, values.flag),
    "mounts": ((), _mounts),
    "paths": (None, lambda value: values.items(value, values.workspace_folder)),
    "preload": ((), lambda value: values.items(value, values.module_name)),
}


@dataclass(frozen=True, init=False)
class Policy:
    """What a sandbox may have and do. Sizes are given as "512m" or in bytes, and read back in bytes."""

    memory: int
    cpus: float
    processes: int
    disk: int
    max_file_size: int
    max_output: int
    timeout: float
    lifetime: float
    max_lifetime: float
    strict_limits: bool
    mounts: tuple[Mount, ...]
    paths: tuple[str, ...] | None
    preload: tuple[str, ...]
    _given: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)

    def __init__(self, **keys: Unpack[PolicyKeys]) -> None:
        given = {key: _read(key, value) for key, value in keys.items() if _known(key) and value is not None}
        settled: dict[str, Any] = {key: default for key, (default, _) in _KEYS.items()} | given
        settled["max_file_size"] = settled["max_file_size"] or settled["disk"]
        settled["lifetime"] = settled["lifetime"] or min(3600, settled["max_lifetime"])
        self.__dict__.update(settled, _given=given)
        self._check_keys_agree()

    def replace(self, **keys: Unpack[PolicyKeys]) -> "Policy":
        """A copy with these keys changed. A `max_file_size` that was never set still follows `disk`."""
        return Policy(**{**self._given, **keys})

    def to_dict(self) -> dict[str, Any]:
        """Every key's value, fit for JSON."""
        keys = {key: getattr(self, key) for key in _KEYS}
        keys["mounts"] = [dataclasses.asdict(mount) for mount in self.mounts]
        return {key: list(value) if isinstance(value, tuple) else value for key, value in keys.items()}

    def _check_keys_agree(self) -> None:
        if self.lifetime > self.max_lifetime:
            raise PolicyError(
                f"lifetime: {self.lifetime:g} is over max_lifetime ({self.max_lifetime:g}). Raise that too."
            )
        if self.paths is not None and any(mount.guest == "/workspace" for mount in self.mounts):
            raise PolicyError("paths: a mount over all of /workspace would undo it. Mount each folder instead.")


def _known(key: str) -> bool:
    if key not in _KEYS:
        raise PolicyError(f"{reprlib.repr(key)} is not a policy key. {values.suggestion(key, _KEYS)}")
    return True


def _read(key: str, value: object) -> object:
    try:
        return _KEYS[key][1](value)
    except ValueError as error:
        raise PolicyError(f"{key}: cannot use {values.shown(value)}: {str(error).rstrip('.')[:500]}.") from None
