"""Reads and checks the arguments of KubernetesBackend."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from stockade.backends.shared.arguments import is_text, require, unwrapped
from stockade.errors import InvalidArgument

_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_LONGEST_WAIT = 86400
_HIGHEST_ID = (1 << 31) - 1


def from_environment(name: str, parse: Callable[[str], object], default: object) -> Callable[[], Any]:
    variable = f"STOCKADE_KUBERNETES_{name.upper()}"

    def read() -> Any:
        text = os.environ.get(variable)
        try:
            return parse(text) if text else default
        except ValueError as error:
            raise InvalidArgument(f"{variable} cannot be {text!r}: {error}.") from None

    return read


def words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(","))


def pairs(text: str) -> dict[str, str]:
    if not all("=" in word for word in words(text)):
        raise ValueError("expected KEY=VALUE,KEY=VALUE")
    return {key: value for key, _, value in (word.partition("=") for word in words(text))}


def truth(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError("expected true or false")
    return text.lower() in ("true", "1")


def _text(name: str, value: Any) -> Any:
    require(is_text(value), name, "a string", value)
    return value


def _optional_text(name: str, value: Any) -> Any:
    return None if value is None else _text(name, unwrapped(value))


def check_namespace(name: str, value: Any) -> Any:
    is_name = value is None or (isinstance(value, str) and _NAMESPACE.fullmatch(value))
    require(is_name, name, "up to 63 lower-case letters, digits and hyphens", value)
    return value


def _names(name: str, value: Any) -> Any:
    require(isinstance(value, list | tuple) and all(map(is_text, value)), name, "a list of strings", value)
    return tuple(value)


def _labels(name: str, value: Any) -> Any:
    is_labels = isinstance(value, Mapping) and all(is_text(key) and type(value[key]) is str for key in value)
    require(is_labels, name, "a mapping of strings to strings", value)
    return dict(value)


def _flag(name: str, value: Any) -> Any:
    require(type(value) is bool, name, "True or False", value)
    return value


def _share(name: str, value: Any) -> Any:
    require(type(value) in (int, float) and 0 < value <= 1, name, "a share of the limit, above 0 and up to 1", value)
    return value


def _seconds(name: str, value: Any) -> Any:
    is_wait = type(value) in (int, float) and 0 < value <= _LONGEST_WAIT
    require(is_wait, name, f"seconds, above 0 and up to {_LONGEST_WAIT}", value)
    return value


def _count(name: str, value: Any) -> Any:
    require(type(value) is int and 1 <= value <= 1000, name, "a whole number from 1 to 1000", value)
    return value


def _ids(name: str, value: Any) -> Any:
    is_pair = isinstance(value, list | tuple) and [type(each) for each in value] == [int, int]
    require(is_pair and 0 < value[0] <= value[1] <= _HIGHEST_ID, name, "a first and a last user id above 0", value)
    return tuple(value)


CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("kubeconfig", "context", "runtime_class", "seccomp_profile"), _optional_text),
    **dict.fromkeys(("pull_secrets", "tolerations"), _names),
    **dict.fromkeys(("cpu_request", "memory_request"), _share),
    **dict.fromkeys(("schedule_timeout", "start_timeout"), _seconds),
    "namespace": check_namespace,
    "image": _text,
    "node_selector": _labels,
    "network_policy_enforced": _flag,
    "jobs_per_pod": _count,
    "user_ids": _ids,
}
