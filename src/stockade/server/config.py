"""The operator's TOML file: backends, templates and quotas."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from stockade import backends
from stockade.backends.base import Backend
from stockade.errors import PolicyError, StockadeError
from stockade.policy import Policy, loading, values
from stockade.policy.model import KEYS
from stockade.server.templates import Template

T = TypeVar("T")

_VERSION = 1
_SECTIONS = ("version", "backend", "backends", "templates", "quota", "key_quota")
_TEMPLATE_KEYS = ("policy", "backend", "image", "desktop")
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
# The names that the SDKs ask for when an application names none.
_USUAL_TEMPLATES: dict[str, Any] = {"base": {}, "code-interpreter-v1": {}}
# A client sets its own time limit for each call, and hangs up when that is over.
_SERVER_DEFAULTS = {"strict_limits": True, "timeout": 86400}


@dataclass(frozen=True)
class Quota:
    sandboxes: int
    memory: int  # the sum of the sandboxes' limits, not of what they use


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
        templates=_named(
            "templates", _USUAL_TEMPLATES if (given := table.get("templates", {})) == {} else given, template
        ),
        quota=_within("quota", _quota, table.get("quota", {}), Quota(256, 256 << 30)),
        key_quota=_within("key_quota", _quota, table.get("key_quota", {}), Quota(64, 64 << 30)),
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
    given: Any = {
        key: tuple(each) if isinstance(each, list) else each for key, each in options.items() if key != "type"
    }
    return kind(**given)


def _chosen(name: object, configured: Mapping[str, Backend]) -> Backend:
    known = [*configured, *backends.NAMES]
    if not isinstance(name, str) or name not in known:
        raise PolicyError(f"there is no backend {values.shown(name)}. {values.suggestion(name, dict.fromkeys(known))}")
    if name == "auto" and name not in configured:
        name = os.environ.get("STOCKADE_BACKEND") or name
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
    policy.require_tools()
    desktop = _within("desktop", values.flag, table.get("desktop", False))
    if desktop:
        from stockade.desktop.session import with_desktop_limits

        policy = with_desktop_limits(policy)
    return Template(name=name, policy=policy, backend=backend, image=image, desktop=desktop)


def _quota(table: object, default: Quota) -> Quota:
    if not isinstance(table, dict):
        raise PolicyError("expected a table with `sandboxes` and `memory`.")
    _check_keys(table, ("sandboxes", "memory"))
    return Quota(
        _within("sandboxes", values.whole_number, table.get("sandboxes", default.sandboxes), 1, 1_000_000),
        _within("memory", values.size, table.get("memory", default.memory), 32 << 20),
    )


def _check_keys(table: Mapping[str, Any], known: Iterable[str]) -> None:
    for key in sorted(table.keys() - set(known)):
        raise PolicyError(f"{key[:100]!r} is not a key here. {values.suggestion(key, known)}")


def _within(place: str, read: Callable[..., T], *arguments: Any) -> T:
    try:
        return read(*arguments)
    except (StockadeError, ValueError, TypeError) as error:
        raise PolicyError(f"{place}: {str(error).rstrip('.')}{'.' * (not str(error).endswith('?'))}") from None
