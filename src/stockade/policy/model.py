"""The policy: frozen, and validated as it is made. Each key is declared here once, for the API, TOML and flags."""

import dataclasses
import functools
import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from stockade.errors import PolicyError
from stockade.policy import domains, loading, profile_packages, values
from stockade.policy.mounts import Mount, parse_mount
from stockade.policy.secrets import Secret, parse_secret, read_secrets

Review = Literal["auto", "log", "ask", "block", "always"]
_MOST_MOUNTS = 64


class Flag(NamedTuple):
    """How the command line sets a key."""

    metavar: str | None
    help: str
    type: Any = str  # list[str] for one that may be repeated
    name: str | None = None  # where it is not the key's
    split: Callable[[str], Sequence[object]] = lambda text: [text]  # the items in one use of a repeated flag


def _key(default: object, read: Callable[[Any], object], flag: Flag | None = None, is_hashed: bool = True) -> Any:
    """Giving None for a key always means its default."""
    return dataclasses.field(
        hash=None if is_hashed else False, metadata={"default": default, "read": read, "flag": flag}
    )


def _each(read: Callable[[object], object]) -> Callable[[object], object]:
    return lambda value: values.items(value, read)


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


def _project(value: object) -> str:
    real = os.path.realpath(os.path.expanduser(values.path(value)))
    if real == os.path.realpath(os.path.expanduser("~")):
        raise ValueError("it is your home, which holds far more than a project; name a folder in it")
    try:
        Mount(real, real)
    except PolicyError:
        raise ValueError('its path is part of the system; use Mount(path, "/workspace", copy_on_write=True)') from None
    return real


@dataclass(frozen=True, init=False)
class Policy:
    """What a sandbox may have and do. Sizes are given as "512m" or in bytes, and read back in bytes."""

    memory: int = _key(
        1 << 30,
        lambda value: values.size(value, least=32 << 20),
        Flag("SIZE", "Memory for all processes together (1g)."),
    )
    cpus: float = _key(
        1,
        lambda value: values.number(value, 0.01, 1024),
        Flag("NUMBER", "Processor cores; may be a fraction (1).", float),
    )
    processes: int = _key(
        256, lambda value: values.whole_number(value, 4, 100_000), Flag("NUMBER", "Processes and threads (256).", int)
    )
    disk: int = _key(
        512 << 20, lambda value: values.size(value, least=64 << 10), Flag("SIZE", "Space for files (512m).")
    )
    max_file_size: int = _key(None, values.size, Flag("SIZE", "Size of one file (as --disk)."))
    max_output: int = _key(
        10 << 20, lambda value: values.size(value, least=100), Flag("SIZE", "Output printed on each stream (10m).")
    )
    timeout: float = _key(30, values.seconds, Flag("SECONDS", "Time for a script or a cell (30).", float))
    lifetime: float = _key(None, values.seconds)
    max_lifetime: float = _key(86400, values.seconds)
    idle_pause: float | None = _key(None, values.seconds, Flag("SECONDS", "Pause after this long with no call.", float))
    idle_timeout: float | None = _key(
        None, values.seconds, Flag("SECONDS", "Close after this long with no call.", float)
    )
    strict_limits: bool = _key(
        False, values.flag, Flag(None, "Refuse a host where a limit could only be watched.", bool)
    )
    project: str | None = _key(
        None, _project, Flag("DIR", "Work on a copy of this folder, at its own path. Nothing in it changes unasked.")
    )
    workdir: str = _key(None, values.path, Flag("DIR", "Where commands start (the project, or /workspace)."))
    hide: tuple[str, ...] = _key(
        (), values.globs, Flag("GLOB", "Hide more of the project; !GLOB shows a default one again.", list[str])
    )
    keep_changes: bool = _key(
        False, values.flag, Flag(None, "Keep the project's changes for `stockade changes`.", bool)
    )
    programs: tuple[str, ...] = _key(
        (), _each(values.path), Flag("COMMAND", "Show a command from your home, read-only.", list[str], "program")
    )
    mounts: tuple[Mount, ...] = _key(
        (),
        _mounts,
        Flag(
            "HOST:GUEST[:rw]",
            "Show a host path, read-only unless :rw, or :cow for copy-on-write.",
            list[str],
            "mount",
            lambda text: [parse_mount(text)],
        ),
    )
    paths: tuple[str, ...] | None = _key(None, _each(values.workspace_folder))
    preload: tuple[str, ...] = _key(
        (),
        _each(values.module_name),
        Flag("MODULE", "Import a module before the sandbox starts.", list[str], split=lambda text: text.split(",")),
    )
    learn_preload: bool = _key(True, values.flag)
    packages: tuple[str, ...] | None = _key(
        None,
        _each(values.requirement),
        Flag("REQUIREMENT", "Use this package instead of the host's set.", list[str], "package"),
    )
    extra_packages: tuple[str, ...] = _key(
        (),
        _each(values.requirement),
        Flag("REQUIREMENT", "Add this package to the profile's.", list[str], "extra_package"),
    )
    modules: tuple[str, ...] | None = _key(None, _each(values.module_name))
    commands: tuple[str, ...] | None = _key(None, _each(values.program_name))
    allowed_domains: tuple[str, ...] = _key(
        (),
        _each(domains.read_entry),
        Flag(
            "DOMAIN",
            "Allow NAME, *.NAME, NAME:PORT, 'GET NAME/PATH/*', tcp://NAME:PORT, @pip, @npm or @ask.",
            list[str],
            "allow_domain",
        ),
    )
    secrets: Mapping[str, Secret] = _key(
        {},
        read_secrets,
        Flag(
            "NAME=HOST[,HOST]",
            "Let it use your variable NAME at these hosts, and never see it.",
            list[str],
            "secret",
            lambda text: [parse_secret(text)],
        ),
        is_hashed=False,
    )
    max_calls: int = _key(100_000, lambda value: values.whole_number(value, 1, 10**9))
    max_connections: int = _key(10_000, lambda value: values.whole_number(value, 1, 10**9))
    max_transfer: int = _key(1 << 30, values.size)
    review: Review = _key(  # noqa: RUF009
        "auto",
        lambda value: values.choice(value, get_args(Review)),
        Flag("MODE", "For flagged code: auto, log, ask or block. always asks about all code."),
    )
    approval_timeout: float = _key(300, values.seconds)
    profile: str | None = dataclasses.field(default=None, compare=False)  # the built-in profile that it started from
    _project_mounts: Sequence[Mount] = dataclasses.field(default=(), compare=False, repr=False)
    _given: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __init__(self, **keys: Any) -> None:
        given = {key: _read(key, value) for key, value in keys.items() if value is not None or key not in KEYS}
        settled: dict[str, Any] = _DEFAULTS | given
        settled["max_file_size"] = settled["max_file_size"] or settled["disk"]
        settled["lifetime"] = settled["lifetime"] or min(3600, settled["max_lifetime"])
        for_secrets = (host for each in settled["secrets"].values() if each.allows_hosts for host in each.hosts)
        settled["allowed_domains"] = tuple(dict.fromkeys((*settled["allowed_domains"], *for_secrets)))
        if settled["modules"] is not None:
            added = profile_packages.modules_of(settled["extra_packages"])
            settled["modules"] = tuple(dict.fromkeys((*settled["modules"], *added)))
        top = settled["project"] or "/workspace"
        workdir = settled["workdir"] and re.sub("^~(?=/|$)", "/home/user", settled["workdir"])
        settled["workdir"] = posixpath.normpath(posixpath.join(top, workdir)) if workdir else top
        project_mounts = [Mount(top, top, copy_on_write=True)] if settled["project"] else []
        self.__dict__.update(settled, _project_mounts=project_mounts, _given=given, profile=None)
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

    def replace(self, **keys: Any) -> "Policy":
        """A copy with these keys changed. A `max_file_size` that was never set still follows `disk`."""
        return Policy(**{**self._given, **keys})._from_profile(self.profile)

    def with_defaults(self, **keys: Any) -> "Policy":
        """A copy in which these values stand for the keys that were never set."""
        return Policy(**{**keys, **self._given})._from_profile(self.profile)

    def sets(self, key: str) -> bool:
        """Whether the key was given, and is not only at its default."""
        return key in self._given

    @property
    def all_mounts(self) -> tuple[Mount, ...]:
        """`mounts`, after the one that `project` stands for."""
        return *self._project_mounts, *self.mounts

    @property
    def layered_mounts(self) -> list[Mount]:
        """Those that are copy-on-write, or hide something."""
        return [mount for mount in self.all_mounts if mount.is_layered]

    @property
    def package_set(self) -> tuple[str, ...] | None:
        """What is installed in place of the host's packages or the image's, if anything."""
        if not self.extra_packages:
            return self.packages
        base = profile_packages.of(self.profile) if self.packages is None else self.packages
        return tuple(dict.fromkeys((*base, *self.extra_packages)))

    def with_network(self, allowed_domains: Sequence[str]) -> "Policy":
        """A copy that allows only these, where replace() would go on allowing the secrets' hosts."""
        secrets = {name: each.without_hosts_allowed() for name, each in self.secrets.items()}
        return self.replace(allowed_domains=allowed_domains, secrets=secrets or None)

    def given(self) -> dict[str, Any]:
        """The keys that were set, as replace() takes them."""
        return dict(self._given)

    def to_dict(self) -> dict[str, Any]:
        """Every key's value, fit for JSON."""
        keys = {key: getattr(self, key) for key in KEYS}
        keys["mounts"] = [mount.to_dict() for mount in self.mounts]
        keys["secrets"] = {name: each.to_dict() for name, each in self.secrets.items()}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in keys.items()}

    def require_tools(self) -> None:
        """Raises PolicyError, with the install command, if the host lacks a tool of the policy's profile."""
        if self.profile and self.package_set is None:
            wanted = {*(self.modules or ()), *(self.commands or ()), *self.preload}
            profile_packages.require_on_host(self.profile, wanted)

    def _from_profile(self, profile: str | None) -> "Policy":
        self.__dict__["profile"] = profile
        return self

    def _check_keys_agree(self) -> None:
        if self.lifetime > self.max_lifetime:
            raise PolicyError(
                f"lifetime: {self.lifetime:g} is over max_lifetime ({self.max_lifetime:g}). Raise that too."
            )
        if any(mount.guest == self.project for mount in self.mounts):
            raise PolicyError(f"mounts: {self.project} is where the project appears. Choose another guest path.")
        if self.paths is not None and any(mount.guest == "/workspace" for mount in self.all_mounts):
            raise PolicyError("paths: a mount over all of /workspace would undo it. Mount each folder instead.")


KEYS = {field.name: field.metadata for field in dataclasses.fields(Policy) if field.metadata}
_DEFAULTS = {key: declared["default"] for key, declared in KEYS.items()}
FLAGS: dict[str, Flag] = {key: declared["flag"] for key, declared in KEYS.items() if declared["flag"]}


def restored(profile: str | None, mounts: list[dict[str, Any]], **keys: Any) -> Policy:
    """The policy whose to_dict() gave these keys."""
    rebuilt = [Mount(**each) for each in mounts]
    for mount, stored in zip(rebuilt, mounts, strict=True):
        if mount.host != stored["host"]:
            raise PolicyError(f"mounts: {stored['host']} has become a link since the policy was made.")
    policy = Policy(mounts=rebuilt, **keys)._from_profile(profile)
    if policy.project != keys.get("project"):
        raise PolicyError(f"project: {keys['project']} has become a link since the policy was made.")
    return policy


def _read(key: str, value: object, also_valid: Sequence[str] = ()) -> object:
    if key not in KEYS:
        raise PolicyError(f"{key[:100]!r} is not a policy key. {values.suggestion(key, [*KEYS, *also_valid])}")
    try:
        return KEYS[key]["read"](value)
    except ValueError as error:
        if key == "secrets":  # its own errors never quote what was given
            raise
        reason = str(error)[:500]
        raise PolicyError(
            f"{key}: cannot use {values.shown(value)}: {reason}{'.' * (reason[-1] not in '.?')}"
        ) from None
