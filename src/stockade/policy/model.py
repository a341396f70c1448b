"""The policy: frozen, and validated as it is made."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, Unpack, get_args

from stockade.errors import PolicyError
from stockade.policy import domains, loading, profiles, values
from stockade.policy.mounts import Mount

Size = int | str
Review = Literal["auto", "log", "ask", "block", "always"]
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
    packages: Sequence[str] | None
    modules: Sequence[str] | None
    commands: Sequence[str] | None
    allowed_domains: Sequence[str] | None
    max_connections: int
    max_transfer: Size
    review: Review
    approval_timeout: float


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
    "packages": (None, lambda value: values.items(value, values.requirement)),
    "modules": (None, lambda value: values.items(value, values.module_name)),
    "commands": (None, lambda value: values.items(value, values.program_name)),
    "allowed_domains": ((), lambda value: values.items(value, domains.read_entry)),
    "max_connections": (10_000, lambda value: values.whole_number(value, 1, 10**9)),
    "max_transfer": (1 << 30, values.size),
    "review": ("auto", lambda value: values.choice(value, get_args(Review))),
    "approval_timeout": (300, values.seconds),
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
    packages: tuple[str, ...] | None
    modules: tuple[str, ...] | None
    commands: tuple[str, ...] | None
    allowed_domains: tuple[str, ...]
    max_connections: int
    max_transfer: int
    review: Review
    approval_timeout: float
    profile: str | None = dataclasses.field(compare=False)  # the built-in profile that it started from
    _given: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)

    def __init__(self, **keys: Unpack[PolicyKeys]) -> None:
        given = {key: _read(key, value) for key, value in keys.items() if value is not None or key not in _KEYS}
        settled: dict[str, Any] = {key: default for key, (default, _) in _KEYS.items()} | given
        settled["max_file_size"] = settled["max_file_size"] or settled["disk"]
        settled["lifetime"] = settled["lifetime"] or min(3600, settled["max_lifetime"])
        self.__dict__.update(settled, _given=given, profile=None)
        self._check_keys_agree()

    @classmethod
    def load(cls, name_or_path: str | os.PathLike[str]) -> "Policy":
        """A path, or a string that ends in .toml, is a file. Any other string names a built-in profile."""
        if not isinstance(name_or_path, str | os.PathLike):
            raise PolicyError(f"name_or_path must be a profile's name or a path, not {values.shown(name_or_path)}.")
        keys, profile = loading.read_keys(name_or_path, functools.partial(_read, also_valid=["extends"]))
        try:
            return cls(**keys)._from_profile(profile)
        except PolicyError as error:
            raise PolicyError(f"{os.fspath(name_or_path)}: {error}") from None

    def replace(self, **keys: Unpack[PolicyKeys]) -> "Policy":
        """A copy with these keys changed. A `max_file_size` that was never set still follows `disk`."""
        return Policy(**{**self._given, **keys})._from_profile(self.profile)

    def with_defaults(self, **keys: Unpack[PolicyKeys]) -> "Policy":
        """A copy in which these values stand for the keys that were never set."""
        return Policy(**{**keys, **self._given})._from_profile(self.profile)

    def to_dict(self) -> dict[str, Any]:
        """Every key's value, fit for JSON."""
        keys = {key: getattr(self, key) for key in _KEYS}
        keys["mounts"] = [dataclasses.asdict(mount) for mount in self.mounts]
        return {key: list(value) if isinstance(value, tuple) else value for key, value in keys.items()}

    def require_tools(self) -> None:
        """Raises PolicyError, with the install command, if the host lacks a tool of the policy's profile."""
        if self.profile and self.packages is None:
            profiles.require_tools(self.profile, {*(self.modules or ()), *(self.commands or ()), *self.preload})

    def _from_profile(self, profile: str | None) -> "Policy":
        self.__dict__["profile"] = profile
        return self

    def _check_keys_agree(self) -> None:
        if self.lifetime > self.max_lifetime:
            raise PolicyError(
                f"lifetime: {self.lifetime:g} is over max_lifetime ({self.max_lifetime:g}). Raise that too."
            )
        if self.paths is not None and any(mount.guest == "/workspace" for mount in self.mounts):
            raise PolicyError("paths: a mount over all of /workspace would undo it. Mount each folder instead.")


def _read(key: str, value: object, also_valid: Sequence[str] = ()) -> object:
    if key not in _KEYS:
        raise PolicyError(f"{key[:100]!r} is not a policy key. {values.suggestion(key, [*_KEYS, *also_valid])}")
    try:
        return _KEYS[key][1](value)
    except ValueError as error:
        reason = str(error)[:500]
        raise PolicyError(
            f"{key}: cannot use {values.shown(value)}: {reason}{'.' * (reason[-1] not in '.?')}"
        ) from None
