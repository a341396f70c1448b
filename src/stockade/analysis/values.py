"""What analysis knows about the value of a Python expression."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

from stockade.analysis import python_rules as rules
from stockade.analysis.report import UNKNOWN

_MOST_NAMES = 8
_LONGEST_BUILT_TEXT = 10_000


class Value(NamedTuple):
    names: tuple[str, ...] = ()  # the modules, functions or objects that it may be
    text: str = UNKNOWN  # as a string or a path
    items: tuple["Value", ...] | None = None  # as a list or a tuple
    number: int | None = None
    may_have_changed: bool = False  # a list that was kept in a variable

    @property
    def is_literal(self) -> bool:
        return UNKNOWN not in self.text


ANYTHING = Value()


def named(names: Iterable[str]) -> Value:
    """Keeps only the names that can lead to a rule."""
    followed = [each for name in names if _is_followed(each := rules.SYNONYMS.get(name, name))]
    if not followed:
        return ANYTHING
    return Value(tuple(dict.fromkeys(followed))[:_MOST_NAMES], "python" if "sys.executable" in followed else UNKNOWN)


def imported(dotted: str) -> Value:
    first, *rest = dotted.split(".")
    value = named([first])
    for part in rest:
        value = attribute(value, part)
    return value


def attribute(owner: Value, name: str) -> Value:
    if not owner.names:
        return ANYTHING
    if name in ("__dict__", "__call__"):
        return Value(owner.names)
    module = name.strip("_")
    if module in rules.REEXPORTED and module not in owner.names and owner.names[0] in sys.stdlib_module_names:
        return named([module])
    return named(f"{each}.{name}" for each in owner.names)


def either(first: Value, second: Value) -> Value:
    if first is second:
        return first
    names = tuple(dict.fromkeys(first.names + second.names))[:_MOST_NAMES]
    return Value(names, first.text if first.text == second.text else UNKNOWN)


def element(collection: Value) -> Value:
    """Any one item. The paths that a glob gives go by the name of one path."""
    names = [name for item in (collection.items or ())[:100] for name in item.names]
    return named([*names, *(name for name in collection.names if name == rules.PATH)])


def concatenated(parts: Iterable[str], separator: str = "") -> str:
    texts = list(parts)
    if sum(map(len, texts)) + len(separator) * len(texts) > _LONGEST_BUILT_TEXT or set(texts) == {UNKNOWN}:
        return UNKNOWN
    return separator.join(texts)


def _is_followed(name: str) -> bool:
    return name in rules.FOLLOWED or name in sys.stdlib_module_names
