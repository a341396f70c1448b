"""Converts plain flags without Typer, which would load pydantic for them. That takes as long as five Python starts."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


class PlainFlags:
    """For a Typer command or group whose flags have no range, choice or parser of their own."""

    def get_params(self, ctx: Any) -> list[Any]:
        params: list[Any] = super().get_params(ctx)  # type: ignore[misc]
        for param in params:
            typers_own = getattr(type(param), "get_runtime_param", None)
            if typers_own and hasattr(param, "type_descriptor"):  # another Typer converts them in its own way
                param.get_runtime_param = functools.partial(_Conversion, typers_own)
        return params


class _Conversion:
    def __init__(self, typers_own: Callable[[Any], Any]) -> None:
        self._typers_own = typers_own

    def coerce(self, value: Any, param: Any, ctx: Any) -> Any:
        kind = param.type_descriptor.annotation
        if kind == list[str]:
            return list(value or ())
        if value is None or kind is str:
            return value
        if kind in (int, float):
            with contextlib.suppress(ValueError):  # Typer words the refusal
                return kind(value)
        return self._typers_own(param).coerce(value, param=param, ctx=ctx)
