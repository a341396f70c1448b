"""The operator's TOML file: backends, templates and quotas.

A template is the operator's name for a policy and a backend. A client can narrow it, and never widen it.
"""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from stockade import backends
from stockade.backends.base import Backend
from stockade.desktop.screen import with_desktop_limits
from stockade.errors import PolicyError, StockadeError
from stockade.gate.network import access, routes
from stockade.gate.screening import runs_code
from stockade.policy import Mount, Policy, domains, loading, values
from stockade.policy.model import KEYS
from stockade.policy.secrets import HeaderRule
from stockade.policy.values import format_size
from stockade.rules import variable_refusal
from stockade.server.problems import Problem, not_offered

_SDK_LIFETIME = 300  # what the SDKs expect where they ask for none
_EVERYTHING = "0.0.0.0/0"
T = TypeVar("T")
_VERSION = 1
_SECTIONS = ("version", "backend", "backends", "templates", "quota", "key_quota")
_TEMPLATE_KEYS = ("policy", "backend", "image", "desktop", "ports", "public_ports", "volumes")
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
# The names that the SDKs ask for when an application names none.
_USUAL_TEMPLATES: dict[str, Any] = {"base": {}, "code-interpreter-v1": {}}
# A client sets its own time limit for each call, and hangs up when that is over.
_SERVER_DEFAULTS = {"strict_limits": True, "timeout": 86400}


@dataclass(frozen=True, kw_only=True)
class Narrowing:
    """What a client asks of a new sandbox. None leaves it to the template."""

    lifetime: float | None = None
    cpus: float | None = None
    memory: int | None = None
    internet: bool | None = None
    allow_out: Sequence[str] | None = None
    deny_out: Sequence[str] = ()
    variables: Sequence[str] = ()  # the names in its `env`


@dataclass(frozen=True, kw_only=True)
class Template:
    name: str
    policy: Policy
    backend: Backend
    image: str | None = None
    desktop: bool = False
    # None for these two leaves it to where the server listens.
    ports: bool | tuple[int, ...] | None = None
    volumes: bool | None = None
    public_ports: bool = True  # whether a client may do without the traffic token

    @property
    def usual_lifetime(self) -> float:
        return min(_SDK_LIFETIME, self.policy.lifetime)

    def narrowed(self, asked: Narrowing) -> Policy:
        policy = self.policy
        keys: dict[str, Any] = {"lifetime": self.usual_lifetime}
        if asked.lifetime is not None:
            self._check("timeout", asked.lifetime, policy.max_lifetime, f"{policy.max_lifetime:g} s")
            keys["lifetime"] = asked.lifetime
        if asked.cpus is not None:
            self._check("cpuCount", asked.cpus, math.ceil(policy.cpus), f"{policy.cpus:g}")
            keys["cpus"] = min(asked.cpus, policy.cpus)
        if asked.memory is not None:
            self._check("memoryMB", asked.memory, policy.memory, format_size(policy.memory))
            keys["memory"] = asked.memory
        allowed = self._domains(asked)
        self._check_variables(asked.variables)
        return policy.replace(**keys).with_network(allowed)

    def fitted(self, asked: Narrowing) -> Narrowing:
        """What was asked of an earlier form of this template, less whatever this one does not allow."""
        policy = self.policy
        allowed = [
            each for each in asked.allow_out or () if domains_cover(policy.allowed_domains, domains.read_entry(each))
        ]
        return dataclasses.replace(
            asked,
            cpus=asked.cpus and min(asked.cpus, policy.cpus),
            memory=asked.memory and min(asked.memory, policy.memory),
            internet=False if asked.allow_out and not allowed else asked.internet,
            allow_out=allowed,
        )

    def with_rules(self, policy: Policy, rules: Sequence[HeaderRule]) -> Policy:
        """A rule allows no host, and stays clear of those that get the operator's own secrets."""
        own = [domains.parse_entry(host) for each in self.policy.secrets.values() for host in each.hosts]
        for asked in (domains.parse_entry(each.hosts[0]) for each in rules):
            if any(each.names(asked.host) or asked.names(each.host) for each in own):
                raise self._too_wide(f"network.rules cannot hold {asked.host}, which gets a secret of the template's")
        kept = {name: each for name, each in policy.secrets.items() if not isinstance(each, HeaderRule)}
        added = {f"_header_rule_{number}": each for number, each in enumerate(rules, 1)}
        return policy.replace(secrets=kept | added) if added or policy.secrets else policy

    def with_volumes(self, policy: Policy, mounts: Sequence[Mount]) -> Policy:
        taken = [each.guest for each in policy.mounts] + ["/workspace"] * (policy.paths is not None)
        for mount in mounts:
            if any(
                f"{a}/".startswith(f"{b}/") for each in taken for a, b in ((each, mount.guest), (mount.guest, each))
            ):
                raise self._too_wide(f"a volume at {mount.guest[:200]!r} would overlap a mount, or what `paths` rules")
            taken.append(mount.guest)
        return policy.replace(mounts=[*policy.mounts, *mounts]) if mounts else policy

    def _check_variables(self, names: Sequence[str]) -> None:
        """The gate judges a call's variables. It trusts the sandbox's own, which here come from the client too."""
        for name in filter(runs_code, names):
            message = f"envVars cannot hold {name[:60]!r}, which would run code that is neither reviewed nor recorded."
            raise Problem(400, f"{message} Give it in the `envs` of a call.", reason="policy")
        if self.policy.commands is not None and (refusal := variable_refusal(names, self.policy.commands)):
            raise Problem(400, f"envVars: {refusal[1]}", reason="policy")

    def _check(self, field: str, value: float, most: float, shown: str) -> None:
        if value > most:
            raise self._too_wide(f"{field} can be at most {shown}")

    def _domains(self, asked: Narrowing) -> Sequence[str]:
        """`internet=True` is the SDKs' default, so it means whatever the template allows."""
        if any(entry != _EVERYTHING for entry in asked.deny_out):
            instead = f"Deny {_EVERYTHING}, and list what the sandbox needs in allow_out."
            raise not_offered("denying single addresses", instead)
        try:
            entries = list(map(domains.read_entry, asked.allow_out or ()))
        except ValueError as error:
            raise Problem(400, f"network.allowOut: {str(error)[:400]}.") from None
        if asked.internet is False:
            return ()
        if not entries:
            return () if asked.deny_out else self.policy.allowed_domains
        return list(map(self._allowed, entries))

    def _allowed(self, entry: str) -> str:
        if not domains_cover(self.policy.allowed_domains, entry):
            allowed = ", ".join(self.policy.allowed_domains) or "no network"
            if routes.has_upstream() and any(map(domains.is_any_host, self.policy.allowed_domains)):
                allowed += " (behind this host's proxy, `*` covers no name: the operator has to list it)"
            raise self._too_wide(f"network.allowOut cannot hold {entry}, since the template allows {allowed}")
        return entry

    def _too_wide(self, what: str) -> Problem:
        message = f"A client can narrow the template {self.name!r} but not widen it: {what}."
        return Problem(400, message, reason="wider_than_template")


def domains_cover(allowed: Sequence[str], entry: str) -> bool:
    """Whether all that `entry` lets a sandbox reach could be reached under `allowed` too."""
    asked = domains.parse_entry(entry)
    host, address = asked.host, domains.address_of(asked.host)
    if (is_listed := entry in allowed) and asked.is_rule:
        return True
    # Without the rule beside it, the entry would allow all of that host. A shorthand may stand for any host.
    is_shorthand, rules = host.startswith("@"), [each for each in map(domains.parse_entry, allowed) if each.is_rule]
    if any(is_shorthand or each.names(host) or asked.names(each.host) for each in rules):
        return False
    if asked.is_tcp or is_shorthand:
        return is_listed
    for each in asked.ports:
        # Listing a private address, or the host's own, is what opens it, so a wildcard does not cover one.
        if address is not None and not routes.may_connect(allowed, address, each):
            return False
        # A wildcard is matched as a name, which only the same wildcard or a wider one covers.
        covering = domains.matching_entry(allowed, domains.Target(host, each))
        if covering is None:
            return False
        # A listed name that we cannot resolve goes to an upstream proxy unchecked, which `*` does not allow.
        if address is None and host != "*" and domains.is_any_host(covering) and routes.has_upstream():
            return False
    return True


@dataclass(frozen=True)
class Quota:
    sandboxes: int
    memory: int  # the sum of the sandboxes' limits, not of what they use
    stored: int  # paused sandboxes, snapshots, volumes and secrets
    disk: int  # what those take


@dataclass(frozen=True, kw_only=True)
class Config:
    templates: Mapping[str, Template]
    quota: Quota
    key_quota: Quota  # for a key that has none of its own


def load(path: str | None = None, backend: str | None = None) -> Config:
    """`backend` is for the templates that name none, and overrides the file's."""
    if path is None:
        return _read({}, os.curdir, backend)
    path = os.path.expanduser(path)
    try:
        return _read(loading.parse(path), os.path.dirname(os.path.abspath(path)), backend)
    except PolicyError as error:
        raise PolicyError(f"{path}: {error}") from None


def _read(table: dict[str, Any], folder: str, backend: str | None) -> Config:
    _check_keys(table, _SECTIONS)
    if (version := table.get("version", _VERSION)) != _VERSION or isinstance(version, bool):
        raise PolicyError(f"version: this Stockade reads version {_VERSION}, not {values.shown(version)}.")
    configured = _named("backends", table.get("backends", {}), _backend)
    default = backend or table.get("backend", "auto")

    def template(name: str, keys: dict[str, Any]) -> Template:
        return _template(name, keys, folder, _chosen(keys.get("backend", default), configured))

    return Config(
        templates=_named("templates", table.get("templates", {}), template)
        or _named("templates", _USUAL_TEMPLATES, template),
        quota=_within("quota", _quota, table.get("quota", {}), Quota(256, 256 << 30, 50_000, 100 << 30)),
        key_quota=_within("key_quota", _quota, table.get("key_quota", {}), Quota(64, 64 << 30, 10_000, 20 << 30)),
    )


def _named(section: str, tables: object, read: Callable[[str, dict[str, Any]], T]) -> dict[str, T]:
    if not isinstance(tables, dict) or not all(isinstance(each, dict) for each in tables.values()):
        raise PolicyError(f"{section}: expected tables, each headed [{section}.NAME].")
    for name in tables:
        if not _NAME.fullmatch(name):
            raise PolicyError(f"{section}: {name[:100]!r} is not a name of up to 64 letters, digits, '.', '_' or '-'.")
    return {name: _within(f"{section}.{name}", read, name, keys) for name, keys in tables.items()}


def _backend(name: str, options: dict[str, Any]) -> Backend:
    kind = type(_chosen(options.get("type", name), {}))
    _check_keys(options, ["type", *(field.name for field in dataclasses.fields(kind) if field.init)])
    # Spares are kept by backend, so it must be hashable.
    given: Any = {key: tuple(each) if isinstance(each, list) else each for key, each in options.items()}
    given.pop("type", None)
    return kind(**given)


def _chosen(name: object, configured: Mapping[str, Backend]) -> Backend:
    known = [*configured, *backends.NAMES]
    if not isinstance(name, str) or name not in known:
        raise PolicyError(f"there is no backend {values.shown(name)}. {values.suggestion(name, dict.fromkeys(known))}")
    if name == "auto" and name not in configured:
        name = os.environ.get("STOCKADE_BACKEND") or name
    if name == "auto" and name not in configured:
        return backends.AutoBackend(may_be_weaker=False)
    return configured.get(name) or backends.choose(name)


def _template(name: str, table: dict[str, Any], folder: str, backend: Backend) -> Template:
    _check_keys(table, [*_TEMPLATE_KEYS, *KEYS])
    overrides: Any = {key: value for key, value in table.items() if key not in _TEMPLATE_KEYS}
    if isinstance(overrides.get("mounts"), list):
        overrides["mounts"] = [loading.read_mount(each, folder) for each in overrides["mounts"]]
    source, image = table.get("policy"), table.get("image")
    if not isinstance(source, str | None):
        raise PolicyError("policy: expected a profile's name or a .toml file's path.")
    if image is not None and not (isinstance(image, str) and image and backend.takes_image):
        raise PolicyError(f"image: expected a name, and a backend that runs images (this one is {backend.name}).")
    policy = Policy() if source is None else Policy.load(loading.beside(source, folder))
    policy = policy.with_defaults(**_SERVER_DEFAULTS).replace(**overrides)
    _refuse_projects(policy)
    access.check(policy)
    if image is None:
        backend.require_tools(policy)
    desktop = _within("desktop", values.flag, table.get("desktop", False))
    if desktop:
        policy = with_desktop_limits(policy)
    readers: dict[str, Callable[[Any], Any]] = {"ports": _ports, "public_ports": values.flag, "volumes": values.flag}
    given = {key: _within(key, read, table[key]) for key, read in readers.items() if key in table}
    return Template(name=name, policy=policy, backend=backend, image=image, desktop=desktop, **given)


def _ports(value: object) -> bool | tuple[int, ...]:
    if not isinstance(value, bool | list):
        raise ValueError("expected true, false or a list of ports")
    return value if isinstance(value, bool) else tuple(values.whole_number(each, 1, 65535) for each in value)


def _refuse_projects(policy: Policy) -> None:
    """The SDKs have no call to review changes, which would pile up unseen, and they choose where a call starts."""
    for key in (each for each in ("project", "keep_changes") if getattr(policy, each)):
        raise PolicyError(f"{key}: a client cannot review changes. Use a read-only mount, or `stockade mcp --project`.")
    if any(mount.copy_on_write for mount in policy.mounts):
        raise PolicyError("mounts: a client cannot review changes, so none can be copy_on_write. Make it read-only.")
    if policy.workdir != Policy().workdir:
        raise PolicyError("workdir: the SDKs start at /home/user. Give `cwd` in the client's call instead.")


def _quota(table: object, default: Quota) -> Quota:
    if not isinstance(table, dict):
        raise PolicyError("expected a table with `sandboxes`, `memory`, `stored` and `disk`.")
    _check_keys(table, ("sandboxes", "memory", "stored", "disk"))
    return Quota(
        _within("sandboxes", values.whole_number, table.get("sandboxes", default.sandboxes), 1, 1_000_000),
        _within("memory", values.size, table.get("memory", default.memory), 32 << 20),
        _within("stored", values.whole_number, table.get("stored", default.stored), 0, 1_000_000),
        _within("disk", values.size, table.get("disk", default.disk)),
    )


def _check_keys(table: Mapping[str, Any], known: Iterable[str]) -> None:
    for key in sorted(table.keys() - set(known)):
        raise PolicyError(f"{key[:100]!r} is not a key here. {values.suggestion(key, known)}")


def _within(place: str, read: Callable[..., T], *arguments: Any) -> T:
    try:
        return read(*arguments)
    except (StockadeError, ValueError, TypeError) as error:
        raise PolicyError(f"{place}: {str(error).rstrip('.')}{'.' * (not str(error).endswith('?'))}") from None
