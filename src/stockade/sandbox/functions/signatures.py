"""What a host function shows of itself, and the check of a guest's arguments against that."""

import builtins
import contextlib
import functools
import inspect
import json
import keyword
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import inspect as shapes

from stockade.errors import InvalidArgument
from stockade.sandbox.tools.config import function_name

_LONGEST_DEFAULT = 200
_OF_A_CELL = ("In", "Out", "display", "get_ipython", "exit", "quit", "help")
_SCALARS = (
    *(shapes.AnyType, shapes.NoneType, shapes.BoolType, shapes.IntType, shapes.FloatType),
    *(shapes.StrType, shapes.BytesType, shapes.LiteralType),
)


class HostFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.call, self.name = function, function_name(function)
        if not self.name.isidentifier() or keyword.iskeyword(self.name) or self.name.startswith("__"):
            raise InvalidArgument(f"functions: {self.name!r} is not a name that a cell could call. Define it with def.")
        if self.name in vars(builtins) or self.name in _OF_A_CELL:
            raise InvalidArgument(f"functions: {self.name} would hide the built-in of that name. Rename it.")
        described: Any = function.func if isinstance(function, functools.partial) else function
        described = described if inspect.isroutine(described) or inspect.isclass(described) else described.__call__
        self.is_async = inspect.iscoroutinefunction(described)
        self.doc = inspect.getdoc(described) or ""
        # What functools.partial has bound, such as a token, is not the guest's to see or to choose.
        self._bound = set(function.keywords) if isinstance(function, functools.partial) else set()
        try:
            whole = inspect.signature(function)
        except (TypeError, ValueError, NameError) as error:
            raise InvalidArgument(f"functions: {self.name}'s signature cannot be read ({error}). Wrap it.") from None
        self._signature = whole.replace(parameters=[p for p in whole.parameters.values() if p.name not in self._bound])
        described = inspect.unwrap(described)
        names = getattr(described, "__globals__", None) or getattr(
            sys.modules.get(described.__module__), "__dict__", {}
        )
        self._choices = {name: self._choices_for(each, names) for name, each in self._signature.parameters.items()}

    def listing(self) -> list[Any]:
        parameters = [
            [each.name, each.kind.value, _as_text(each.annotation), _shown(each.default)]
            for each in self._signature.parameters.values()
        ]
        return [self.name, self.doc, parameters, _as_text(self._signature.return_annotation)]

    def __str__(self) -> str:
        def as_listed(each: inspect.Parameter) -> inspect.Parameter:
            default = each.default if _shown(each.default) != [] else _Verbatim("...")
            return each.replace(default=default, annotation=_Verbatim.of(each.annotation))

        parameters = list(map(as_listed, self._signature.parameters.values()))
        returns = _Verbatim.of(self._signature.return_annotation)
        return f"{self.name}{self._signature.replace(parameters=parameters, return_annotation=returns)}"

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any]:
        """Raises TypeError for arguments that do not fit."""
        if taken := self._bound & kwargs.keys():
            raise TypeError(f"got an unexpected keyword argument {min(taken)!r}")
        bound = self._signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            kind = self._signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                bound.arguments[name] = tuple(self._checked(name, each) for each in value)
            elif kind is inspect.Parameter.VAR_KEYWORD:
                bound.arguments[name] = {key: self._checked(name, each) for key, each in value.items()}
            else:
                bound.arguments[name] = self._checked(name, value)
        return functools.partial(self.call, *bound.args, **bound.kwargs)

    def _checked(self, name: str, value: Any) -> Any:
        problems = []
        for hint in self._choices[name]:
            try:
                return msgspec.convert(value, hint, builtin_types=(bytes,))
            except (msgspec.ValidationError, OverflowError) as error:
                problems.append(str(error))
        raise TypeError(f"argument {name!r}: {'; or '.join(problems)}")

    def _choices_for(self, parameter: inspect.Parameter, names: dict[str, Any]) -> Sequence[Any]:
        """One type, or else a union's, since msgspec takes no union such as `str | bytes`."""
        if parameter.annotation is parameter.empty:
            return [Any]
        try:
            alone = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
            hint = typing.get_type_hints(alone, names, include_extras=True)["it"]
            choices = [Any if hint is object else hint]
            try:
                found = shapes.multi_type_info(choices)
            except TypeError:
                if typing.get_origin(hint) not in (typing.Union, types.UnionType):
                    raise
                found = shapes.multi_type_info(choices := list(typing.get_args(hint)))
            problem = "" if all(_is_plain(each, set()) for each in found) else "it is not safe to build for a guest"
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        if problem:
            raise InvalidArgument(
                f"functions: {self.name}'s `{parameter.name}: {_as_text(parameter.annotation)}` cannot be taken "
                f"({problem}). Use str, bytes, int, float, bool, None, Literal, list, tuple, dict, TypedDict or Any."
            )
        return choices


def _is_plain(shape: shapes.Type, seen: set[int]) -> bool:
    """Whether checking a value against it runs none of the caller's code, and builds none of its classes."""
    if id(shape) in seen:
        return True
    seen.add(id(shape))
    inner: Sequence[shapes.Type]
    match shape:
        case shapes.Metadata():
            inner = [shape.type]
        case shapes.UnionType():
            inner = shape.types
        case shapes.SetType() | shapes.FrozenSetType():  # a guest could choose numbers that all have one hash
            return isinstance(shape.item_type, shapes.StrType | shapes.BytesType | shapes.LiteralType)
        case shapes.CollectionType():
            inner = [shape.item_type]
        case shapes.TupleType():
            inner = shape.item_types
        case shapes.DictType():
            inner = [shape.key_type, shape.value_type]
        case shapes.TypedDictType():
            inner = [each.type for each in shape.fields]
        case _:
            return isinstance(shape, _SCALARS) or (isinstance(shape, shapes.CustomType) and shape.cls is object)
    return all(_is_plain(each, seen) for each in inner)


class _Verbatim(str):
    __repr__ = str.__str__

    @classmethod
    def of(cls, annotation: object) -> object:
        return annotation if (text := _as_text(annotation)) is None else cls(text)


def _as_text(annotation: object) -> str | None:
    if annotation is inspect.Parameter.empty:
        return None
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)


def _shown(default: object) -> list[Any] | None:
    """Empty for one that is kept from the guest, since an object's repr may hold anything."""
    if default is inspect.Parameter.empty:
        return None
    with contextlib.suppress(ValueError):
        if type(default) in (str, int, float, bool, type(None)) and len(json.dumps(default)) <= _LONGEST_DEFAULT:
            return [default]
    return []
