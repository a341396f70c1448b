"""What analysis knows about a Python value, and which value a name has, within a cell and from one cell to the next."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from stockade.analysis import rules
from stockade.analysis.notebook import LINE_MAGICS
from stockade.analysis.report import UNKNOWN

_MOST_NAMES = 8
_LONGEST_BUILT_TEXT = 10_000
_MOST_ALIASES = 256
_LONGEST_ALIAS = 100
_STARS = "*"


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
    usual = (rules.SYNONYMS.get(name, name) for name in names)
    followed = [name for name in usual if name in rules.FOLLOWED or name in sys.stdlib_module_names]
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


class Scope:
    def __init__(self, parent: "Scope | None" = None, aliases: Mapping[str, str] | None = None) -> None:
        self.parent = parent
        self.module: Scope = parent.module if parent else self
        self.is_class = False
        self.is_finished = False  # from then on only functions look in, and they may be called at any point
        self.shared: set[str] = set()  # declared global
        self._aliases = aliases or {}
        self._now: dict[str, Value] = {}
        self._ever: dict[str, Value] = {}
        self._before_branch: dict[str, Value | None] | None = None

    def look_up(self, name: str) -> Value:
        value = (self._ever if self.is_finished else self._now).get(name)
        return self._inherited(name) if value is None else value

    def binds(self, name: str) -> bool:
        return name in self._now or name in self._aliases

    def bind(self, name: str, value: Value) -> None:
        if name in self.shared and self.parent:
            self.module.bind(name, either(self.module.look_up(name), value))
        if value.items is not None:
            value = value._replace(may_have_changed=True)
        if self._before_branch is not None:
            self._before_branch.setdefault(name, self._now.get(name))
        self._now[name] = value
        self._ever[name] = either(self._ever.get(name, value), value)

    def unbind(self, name: str) -> None:
        self.bind(name, _unbound(name))

    def import_all(self, module: Value) -> None:
        self.bind(_STARS, either(module, self.look_up(_STARS)))

    @contextlib.contextmanager
    def branch(self) -> Iterator[None]:
        """Code that may not run: afterwards its names have the old value or the new."""
        changed: dict[str, Value | None] = {}
        outer, self._before_branch = self._before_branch, changed
        yield
        self._before_branch = outer
        for name, before in changed.items():
            if outer is not None:
                outer.setdefault(name, before)
            if before is None and (name in rules.BUILTINS or name in self._aliases):
                before = self._inherited(name)
            if before is not None:
                self._now[name] = either(self._now[name], before)

    def aliases(self) -> Mapping[str, str]:
        """The names whose meaning the next cell could not guess. An empty value hides a builtin, module or magic."""
        if not self._now:
            return self._aliases
        aliases = dict(self._aliases)
        for name, value in self._now.items():
            aliases.pop(name, None)
            is_news = value.names != _unbound(name).names or name in LINE_MAGICS
            if is_news and len(name) <= _LONGEST_ALIAS:
                aliases[name] = " ".join(value.names)
        return dict(list(aliases.items())[-_MOST_ALIASES:])

    def _inherited(self, name: str) -> Value:
        if self.parent:
            return self.parent.look_up(name)
        if name in self._aliases:
            return named(self._aliases[name].split())
        if name != _STARS and self.binds(_STARS):
            return either(attribute(self.look_up(_STARS), name), _unbound(name))
        return _unbound(name)


def _unbound(name: str) -> Value:
    """An earlier cell may have imported it."""
    if name in rules.BUILTINS:
        return named([f"builtins.{name}"])
    if name == "Path":
        return named(["pathlib.Path"])
    return named([name]) if name in rules.FOLLOWED else ANYTHING
