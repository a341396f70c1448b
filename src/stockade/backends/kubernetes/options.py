"""The arguments of KubernetesBackend, their checks, and which cluster they mean. Nothing here connects."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from stockade.backends.base import Backend
from stockade.backends.shared.arguments import is_text, require, unwrapped
from stockade.errors import BackendUnavailable, InvalidArgument

_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_LONGEST_WAIT = 86400
_HIGHEST_ID = (1 << 31) - 1


def _option(name: str, default: object, parse: Callable[[str], object] = str, **more: Any) -> Any:
    """A field whose default comes from the environment."""
    variable = f"STOCKADE_KUBERNETES_{name.upper()}"

    def read() -> Any:
        text = os.environ.get(variable)
        try:
            return parse(text) if text else default
        except ValueError as error:
            raise InvalidArgument(f"{variable} cannot be {text!r}: {error}.") from None

    return field(default_factory=read, **more)


def _words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(","))


def _pairs(text: str) -> dict[str, str]:
    if not all("=" in word for word in _words(text)):
        raise ValueError("expected KEY=VALUE,KEY=VALUE")
    return {key: value for key, _, value in (word.partition("=") for word in _words(text))}


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError("expected true or false")
    return text.lower() in ("true", "1")


@dataclass(frozen=True, kw_only=True)
class Options(Backend):
    """KubernetesBackend's fields, apart from its methods so that the modules which it calls can import them."""

    name: ClassVar[str] = "kubernetes"
    spares: int = 2
    kubeconfig: str | None = _option("kubeconfig", None)
    context: str | None = _option("context", None)
    namespace: str | None = _option("namespace", None)
    image: str = _option("image", "localhost/stockade:default")
    pull_secrets: Sequence[str] = _option("pull_secrets", (), _words)
    node_selector: Mapping[str, str] = _option("node_selector", {}, _pairs, hash=False)
    tolerations: Sequence[str] = _option("tolerations", (), _words)
    runtime_class: str | None = _option("runtime_class", None)
    seccomp_profile: str | None = _option("seccomp_profile", None)
    network_policy_enforced: bool = _option("network_policy_enforced", False, _truth)
    cpu_request: float = _option("cpu_request", 0.1, float)
    memory_request: float = _option("memory_request", 1.0, float)
    schedule_timeout: float = _option("schedule_timeout", 120.0, float)
    start_timeout: float = _option("start_timeout", 300.0, float)
    jobs_per_pod: int = _option("jobs_per_pod", 8, int)
    batch_backend: str = _option("batch_backend", "native")
    user_ids: Sequence[int] = (100_000_000, 2_000_000_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("kubeconfig", "context", "runtime_class", "seccomp_profile"):
            object.__setattr__(self, name, unwrapped(getattr(self, name)))
            self._check([name], "a string", lambda value: value is None or is_text(value))
        self._check(["pull_secrets", "tolerations"], "a list of strings", _is_names, tuple)
        self._check(["cpu_request", "memory_request"], "a share of the limit, above 0 and up to 1", _is_up_to(1))
        seconds = f"seconds, above 0 and up to {_LONGEST_WAIT}"
        self._check(["schedule_timeout", "start_timeout"], seconds, _is_up_to(_LONGEST_WAIT))
        check_namespace(self.namespace)
        self._check(["image"], "a string", is_text)
        self._check(["node_selector"], "a mapping of strings to strings", _is_labels, dict)
        self._check(["network_policy_enforced"], "True or False", lambda value: type(value) is bool)
        self._check(["jobs_per_pod"], "a whole number from 1 to 1000", _is_up_to(1000, kinds=(int,)))
        self._check(["batch_backend"], '"native" or "landlock"', lambda value: value in ("native", "landlock"))
        self._check(["user_ids"], "a first and a last user id above 0", _is_id_range, tuple)

    def _check(self, names: list[str], wanted: str, holds: Callable[[Any], bool], copy_as: type | None = None) -> None:
        for name in names:
            value = getattr(self, name)
            require(holds(value), name, wanted, value)
            if copy_as:
                object.__setattr__(self, name, copy_as(value))


def check_namespace(value: object) -> None:
    is_name = value is None or (isinstance(value, str) and _NAMESPACE.fullmatch(value))
    require(is_name, "namespace", "up to 63 lower-case letters, digits and hyphens", value)


def _is_names(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(is_text, value))


def _is_labels(value: Any) -> bool:
    return isinstance(value, Mapping) and all(is_text(key) and type(value[key]) is str for key in value)


def _is_up_to(most: int, kinds: tuple[type, ...] = (int, float)) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds and 0 < value <= most


def _is_id_range(value: Any) -> bool:
    is_pair = isinstance(value, list | tuple) and [type(each) for each in value] == [int, int]
    return is_pair and 0 < value[0] <= value[1] <= _HIGHEST_ID


def find_kubeconfig(kubeconfig: str | None, context: str | None) -> str | None:
    """The kubeconfig files to use, by the rules of `kubectl`, or None for the pod's own account."""
    named = kubeconfig or os.environ.get("KUBECONFIG")
    paths = named or os.path.expanduser("~/.kube/config")
    if any(os.path.exists(os.path.expanduser(path)) for path in paths.split(os.pathsep)):
        return paths
    if not named and not context and os.environ.get("KUBERNETES_SERVICE_HOST"):
        return None
    raise BackendUnavailable(
        f"There is no kubeconfig at {paths}. Name one with `kubeconfig` or KUBECONFIG, or run in a pod of the cluster."
    )


def is_chosen() -> bool:
    """Whether the user has pointed Stockade at a cluster. A kubeconfig alone may be there for anything."""
    has_option = any(name.startswith("STOCKADE_KUBERNETES_") and value for name, value in os.environ.items())
    return has_option or os.environ.get("STOCKADE_BACKEND") == "kubernetes"
